"""What a query returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fuseline.concepts.names import listing, unknown
from fuseline.concepts.variables import Continuous, Discrete, Variable

SHOWN_ROWS = 3


@dataclass(eq=False, repr=False)
class Answer(Mapping[str, Tensor]):
    """Maps each variable asked for to its probabilities [rows, states], or else to its mean, rows first."""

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

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.marginals:
            raise unknown("variable that was asked for", name, self.marginals)
        return self.marginals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.marginals)

    def __len__(self) -> int:
        return len(self.marginals)

    def probability(self, name: str, state: str) -> Tensor:
        """The probability of one state in each row."""
        return self[name][:, self._discrete(name).index(state)]

    def likeliest(self, name: str) -> list[str | None]:
        """The name of the most probable state in each row, or None where the row is NaN."""
        chances, positions = self[name].max(-1)
        states = [*self._discrete(name).states, None]
        return [states[position] for position in positions.masked_fill(chances.isnan(), -1).tolist()]

    def _discrete(self, name: str) -> Discrete:
        variable = self.variables[name]
        if not isinstance(variable, Discrete):
            raise ValueError(f"{name!r} has no states; its mean is answer[{name!r}]")
        return variable

    def __repr__(self) -> str:
        lines = []
        for name, value in self.marginals.items():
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
