"""What a query returns."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, distributions

from fuseline.concepts.names import listing, require_distinct, unknown
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Continuous, Discrete, MultivariateNormal, Normal, Variable

SHOWN_ROWS = 3


@dataclass(eq=False, repr=False)
class Answer(Mapping[str, Tensor]):
    """Maps each variable asked for to its probabilities [rows, states], or else to its mean, rows first.

    A plate's name gives those of its members, along an axis after the rows.
    """

    marginals: dict[str, Tensor]
    variables: Mapping[str, Variable]
    """The network's variables by name."""
    log_evidence: Tensor | None = None
    """ln P(evidence | do, inputs) for each row, or a sampler's estimate. Belief propagation has none."""
    effective_samples: Tensor | None = None
    """From samplers: how many independent draws each row's answer is worth."""
    converged: Tensor | None = None
    """From belief propagation: whether each row's messages settled."""
    log_likelihoods: dict[str, Tensor] = field(default_factory=dict)
    """From `ForwardInference`: that of each label in each row, and zero where there is none."""
    loss: Tensor | None = None
    """From a model that was given labels."""
    predictions: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    """From `ForwardInference`: what `distribution` is made from, for each normal variable."""
    batch_axes: int = field(default=1, kw_only=True)
    """How many axes stand for the rows."""
    bound: Tensor | None = field(default=None, kw_only=True)
    """From `VariationalInference`: for each row, an estimate of a lower bound on the log of the evidence."""

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(plate := self.variables.get(name), Plate):
            return torch.stack([self[member] for member in plate.names], self.batch_axes)
        if name not in self.marginals:
            raise unknown("variable that was asked for", name, self.marginals)
        return self.marginals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.marginals)

    def __len__(self) -> int:
        return len(self.marginals)

    def probability(self, name: str, state: str) -> Tensor:
        """The probability of one state in each row."""
        return self[name][..., self._discrete(name).index(state)]

    def likeliest(self, name: str) -> list[Any]:
        """The name of the most probable state in each row, or None where the row is NaN."""
        chances, positions = self[name].max(-1)
        states = numpy.array([*self._discrete(name).states, None], dtype=object)
        names: list[Any] = states[positions.masked_fill(chances.isnan(), -1).cpu().numpy()].tolist()
        return names

    def distribution(self, name: str) -> distributions.Distribution:
        """Of a normal variable given what its parents passed on, as a model and `ForwardInference` predict it."""
        if name not in self.predictions or not isinstance(variable := self.variables[name], Normal):
            raise unknown("normal variable that forward inference has predicted", name, self.predictions)
        prediction, mean = self.predictions[name], self.predictions[name][..., : variable.width]
        # A value that was set has no spread, which the checks would refuse.
        if isinstance(variable, Continuous):
            return distributions.Normal(mean[..., 0], prediction[..., 1].exp(), validate_args=False)
        if isinstance(variable, MultivariateNormal) and variable.independent:
            deviations = prediction[..., variable.width :].exp()
            return distributions.Independent(distributions.Normal(mean, deviations, validate_args=False), 1)
        return distributions.MultivariateNormal(mean, scale_tril=variable.cholesky(prediction), validate_args=False)

    def to(self, device: torch.device | str) -> "Answer":
        """With all its tensors on this device. Lightning's `predict` moves each batch's answer so."""

        def moved(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: moved(each) for name, each in value.items()}
            return value.to(device) if isinstance(value, Tensor) else value

        answer = copy.copy(self)
        vars(answer).update(moved(vars(self)))
        return answer

    def to_columns(self) -> dict[str, Any]:
        """NumPy arrays and lists with an entry for each row, which `pandas.DataFrame` and `polars.DataFrame` take.

        A variable's own column holds its likeliest state or its mean, `name=state` the probability of a state, and
        `name[0]` an entry of a vector.
        """
        columns: list[tuple[str, Any]] = []
        for name, value in self.marginals.items():
            variable, rows = self.variables[name], value.detach().flatten(0, self.batch_axes - 1).cpu()
            numbers = rows.unsqueeze(-1).flatten(1).to(torch.promote_types(rows.dtype, torch.float32)).numpy().T.copy()
            if isinstance(variable, Discrete):
                columns.append((name, numpy.array(self.likeliest(name), dtype=object).ravel().tolist()))
                titles = [f"{name}={state}" for state in variable.states]
            else:
                titles = [name] if isinstance(variable, Continuous) else [f"{name}[{i}]" for i in range(len(numbers))]
            columns += zip(titles, numbers, strict=True)
        require_distinct((title for title, _ in columns), "the names of an answer's columns")
        return dict(columns)

    def _discrete(self, name: str) -> Discrete:
        variable = plate.kind if isinstance(plate := self.variables[name], Plate) else plate
        if not isinstance(variable, Discrete):
            raise ValueError(f"{name!r} has no states; its mean is answer[{name!r}]")
        return variable

    def __repr__(self) -> str:
        lines = []
        for name, batch in self.marginals.items():
            value = batch.flatten(0, self.batch_axes - 1)
            rows = [_describe(self.variables[name], row) for row in value[:SHOWN_ROWS].detach()]
            lines.append(f"{name}: {' | '.join(rows)}{f' | ... ({len(value)} rows)' * (len(value) > SHOWN_ROWS)}")
        return "\n".join(lines) or "no variables"


def _describe(variable: Variable, row: Tensor) -> str:
    if isinstance(variable, Discrete):
        return ", ".join(f"{state} {chance:.4g}" for state, chance in zip(variable.states, row.tolist(), strict=True))
    return f"{row:.4g}" if isinstance(variable, Continuous) else f"a tensor of shape {list(row.shape)}"


class ImpossibleEvidenceError(ValueError):
    """Evidence with a probability of zero, given which nothing can be said. `rows` lists the rows that hold it."""

    def __init__(self, rows: list[int], advice: str) -> None:
        super().__init__(rows, advice)
        self.rows = rows

    def __str__(self) -> str:
        return f"the evidence is impossible in row{'s' * (len(self.rows) > 1)} {listing(self.rows)}: {self.args[1]}"
