"""Engines that draw worlds at random and average them. They follow `torch.manual_seed`."""

import copy
import math
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.concepts.answer import Answer
from fuseline.concepts.engines.base import BaseInference, as_count, require_network, require_positive, require_possible
from fuseline.concepts.engines.sweep import require_downstream, sweep
from fuseline.concepts.evidence import UNSEEN, Values
from fuseline.concepts.logarithms import log, normalize
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Continuous, Discrete, Embedding, Normal, Variable

WORLDS_AT_ONCE = 2**15
"""Draws times rows in one sweep, which bounds the memory."""
FEW_SAMPLES = 30
"""Below this, a probability's standard error can be 0.1."""

Draws = Iterator[tuple[dict[str, Tensor], Tensor]]
"""Batches of values [draws, rows, ...] with their log-weights [draws, rows]."""


class Sampler(BaseInference):
    def __init__(self, network: Network, samples: int = 10_000) -> None:
        super().__init__(require_network(network))
        self.samples = as_count("samples", samples)

    def extra_repr(self) -> str:
        return f"samples={self.samples}"

    def _draw(self, question: Question, temperature: float | None = None) -> Draws:
        start: dict[str, Tensor] = {}
        for name, sources in question.sources().items():
            if not sources and isinstance(self.network.variables[name], Embedding):
                start[name] = question.predict(name, start)
        at_once = max(1, WORLDS_AT_ONCE // max(1, question.rows))
        for done in range(0, self.samples, at_once):
            shape = min(at_once, self.samples - done), question.rows
            values, log_weight = sweep(question, partial(_draw_value, shape, temperature), start)
            yield values, log_weight.expand(shape)

    @untraced
    def _average(self, question: Question, draws: Draws, advice: str = "") -> Answer:
        means: dict[str, list[Tensor]] = {name: [] for name in question.variables}
        log_totals, squares = [], []
        for values, log_weight in draws:
            weights, log_total = normalize(log_weight.double(), 0)
            log_totals.append(log_total)
            squares.append(weights.square().sum(0))
            for name, parts in means.items():
                parts.append(_weighted_sum(weights, values[name]))
        shares, log_total = normalize(torch.stack(log_totals), 0)
        require_possible(question, log_total, advice)
        effective = 1 / (shares.square() * torch.stack(squares)).sum(0).detach()
        poor = (effective < min(FEW_SAMPLES, self.samples / 2)).nonzero().flatten().tolist()
        if poor:
            warnings.warn(
                f"the answers in rows {listing(poor)} rest on as few as {effective.min():.1f} effective samples; "
                f"draw more than {self.samples}, or use ExactInference",
                stacklevel=3,
            )
        like = self.network.empty
        marginals = {
            name: question.expand(name, _weighted_sum(shares, torch.stack(parts)).to(like))
            for name, parts in means.items()
        }
        log_evidence = (log_total - math.log(self.samples)).to(like)
        return question.answer(marginals, log_evidence, effective_samples=effective.to(like))

    @property
    def _too_rare(self) -> str:
        return f". It may also be too rare for {self.samples} samples, which ExactInference can tell"


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("wr,wr...->r...", weights, values.double())


def _draw_value(shape: tuple[int, int], temperature: float | None, variable: Variable, prediction: Tensor) -> Tensor:
    if isinstance(variable, Normal):
        noise = torch.randn(*shape, variable.width, dtype=prediction.dtype, device=prediction.device)
        return variable.from_noise(prediction, noise)
    assert isinstance(variable, Discrete)
    # Half precision would make the noise too coarse for rare states.
    uniform = torch.rand(*shape, len(variable.states), device=prediction.device, dtype=torch.float64)
    scores = prediction - (-uniform.clamp(min=1e-300).log()).log()
    value = functional.one_hot(scores.argmax(-1), len(variable.states)).to(prediction)
    # NaN from a module must reach the answer, and not pass as a draw of the first state.
    value = value.masked_fill(prediction.isnan(), math.nan)
    if temperature is None:
        return value
    relaxed = normalize(scores / temperature, -1)[0].to(prediction)
    return value + (relaxed - relaxed.detach())


class AncestralInference(Sampler):
    """Draws each variable given its parents. Evidence is refused unless the seen variable's parents are certain.

    With a `temperature`, draws are still whole states, but carry the (biased) gradient of a Gumbel softmax. Without
    one, answers have no gradient.
    """

    def __init__(self, network: Network, samples: int = 10_000, temperature: float | None = None) -> None:
        super().__init__(network, samples)
        if temperature is not None:
            require_positive(temperature=temperature)
        self.temperature = temperature

    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        require_downstream(question, "AncestralInference")
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.temperature is not None):
            return self._average(question, self._draw(question, self.temperature))

    @torch.no_grad()
    def sample(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None
    ) -> dict[str, Tensor]:
        """The draws themselves, as states' positions or numbers of shape [samples, rows]."""
        question = Question(self.network, variables, evidence, do)
        require_downstream(question, "AncestralInference")
        parts: dict[str, list[Tensor]] = {name: [] for name in question.variables}
        for values, log_weight in self._draw(question):
            require_possible(question, log_weight[0])
            for name, drawn in parts.items():
                variable, value = self.network.variables[name], values[name]
                if isinstance(variable, Embedding):
                    drawn.append(value.expand(*log_weight.shape, *value.shape[2:]))
                elif isinstance(variable, Discrete):
                    drawn.append(value.argmax(-1).masked_fill(value[..., 0].isnan(), UNSEEN))
                else:
                    drawn.append(value[..., 0] if isinstance(variable, Continuous) else value)
        return {name: torch.cat(drawn) for name, drawn in parts.items()}


class ImportanceInference(Sampler):
    """Likelihood weighting, which takes any evidence. Answers have no gradient.

    Draws are whole states, so `log_evidence.exp()` is unbiased, and a posterior is the ratio of two unbiased estimates.
    """

    @torch.no_grad()
    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        return self._average(question, self._draw(question), self._too_rare)


class RejectionInference(Sampler):
    """Draws without looking at the evidence, and keeps the draws that agree with it. Answers have no gradient."""

    @torch.no_grad()
    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        for name in question.evidence:
            if not isinstance(self.network.variables[name], Discrete):
                raise ValueError(f"no draw will equal the evidence on the continuous {name!r}; use ImportanceInference")
        return self._average(question, self._accepted(question), self._too_rare)

    def _accepted(self, question: Question) -> Draws:
        blind = copy.copy(question)
        blind.evidence = {}
        for values, log_weight in self._draw(blind):
            chance = torch.ones_like(log_weight, dtype=torch.float64)
            for name, seen in question.evidence.items():
                chance = chance * (values[name] * seen.value).sum(-1)
            yield values, log((torch.rand_like(chance) < chance).double())
