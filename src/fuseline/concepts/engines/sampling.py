"""Engines that draw worlds at random and average them. They follow `torch.manual_seed`."""

import copy
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.checks import as_count, require_positive
from fuseline.concepts.engines.base import BaseInference, require_network, require_possible
from fuseline.concepts.engines.guides import Guide, GuidedSweep, as_guide
from fuseline.concepts.engines.sweep import drawing, require_downstream, sweep
from fuseline.concepts.engines.temperature import Temperature
from fuseline.concepts.evidence import UNSEEN, Values
from fuseline.concepts.logarithms import log, normalize
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Continuous, Discrete, Embedding
from fuseline.warning import warn

WORLDS_AT_ONCE = 2**15
"""Draws times rows in one sweep, which bounds the memory."""
FEW_SAMPLES = 30
"""Below this, a probability's standard error can be 0.1."""
UNGUIDED = 0.1
"""The share of draws that ignore a proposal. No weight is then above ten times what it would be without one."""
SPREAD = 0.05
"""The share of a proposal's draws in which a state is picked blindly, to find those that are rare on both sides."""

Draws = Iterator[tuple[dict[str, Tensor], Tensor]]
"""Batches of values [draws, rows, ...] with their log-weights [draws, rows]."""


class Sampler(BaseInference):
    def __init__(self, network: Network, samples: int = 10_000) -> None:
        super().__init__(require_network(network))
        self.samples = as_count("samples", samples)

    def extra_repr(self) -> str:
        return f"samples={self.samples}"

    def _draw(self, question: Question, temperature: float | None = None) -> Draws:
        start = self._start(question)
        for shape in self._shapes(question, self.samples):
            values, log_weight = sweep(question, drawing(shape, temperature), start)
            yield values, log_weight.expand(shape)

    def _start(self, question: Question) -> dict[str, Tensor]:
        """The embeddings that are the same in all draws."""
        start: dict[str, Tensor] = {}
        for name, sources in question.sources().items():
            if not sources and isinstance(self.network.variables[name], Embedding):
                start[name] = question.predict(name, start)
        return start

    def _shapes(self, question: Question, samples: int) -> list[tuple[int, int]]:
        at_once = max(1, WORLDS_AT_ONCE // max(1, question.rows))
        return [(min(at_once, samples - done), question.rows) for done in range(0, samples, at_once)]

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
            warn(
                f"the answers in rows {listing(poor)} rest on as few as {effective.min():.1f} effective samples; "
                f"draw more than {self.samples}, or use ExactInference"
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


class TemperedSampler(Sampler):
    """A sampler whose `temperature` may be a function of `step`, the number of queries that it has trained with."""

    step: Tensor

    def __init__(self, network: Network, samples: int = 10_000, temperature: Temperature = None) -> None:
        super().__init__(network, samples)
        self.temperature = temperature

    def __setattr__(self, name: str, value: Any) -> None:
        # A schedule may be given at any time. Without one, state dicts that have no step must still load.
        if name == "temperature" and callable(value):
            self._keep_step()
        elif name == "temperature" and value is not None:
            require_positive(temperature=value)
        super().__setattr__(name, value)

    def _keep_step(self) -> None:
        if not hasattr(self, "step"):
            self.register_buffer("step", self.network.empty.new_zeros((), dtype=torch.long))

    @property
    def current_temperature(self) -> float | None:
        """That of the next query."""
        if not callable(self.temperature):
            return self.temperature
        temperature = self.temperature(int(self.step))
        if not isinstance(temperature, numbers.Real | Tensor) or not 0 < temperature < math.inf:
            raise ValueError(
                f"the schedule gives {temperature!r} at step {int(self.step)}; it must give a number above zero"
            )
        return temperature

    @untraced
    def _take_step(self) -> float | None:
        temperature = self.current_temperature
        if callable(self.temperature) and self.training and torch.is_grad_enabled():
            self.step.add_(1)
        return temperature


class AncestralInference(TemperedSampler):
    """Draws each variable given its parents. Evidence is refused unless the seen variable's parents are certain.

    With a `temperature`, draws are still whole states, but carry the (biased) gradient of a Gumbel softmax. Without
    one, answers have no gradient. It may be a function of the step, such as `Annealing`.
    """

    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        require_downstream(question, "AncestralInference")
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.temperature is not None):
            return self._average(question, self._draw(question, self._take_step()))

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

    A `proposal` is a guide, as `VariationalInference` takes and trains it. Some draws ignore it, so that answers
    converge even where it rules out what is possible.
    """

    def __init__(self, network: Network, samples: int = 10_000, *, proposal: Guide | None = None) -> None:
        super().__init__(network, samples)
        self.proposal = None if proposal is None else as_guide(network, proposal)

    @torch.no_grad()
    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        # An engine that was pickled whole before there were proposals lacks the attribute.
        proposal = getattr(self, "proposal", None)
        draws = self._draw(question) if proposal is None else self._proposed(GuidedSweep(question, proposal, SPREAD))
        return self._average(question, draws, self._too_rare)

    def _proposed(self, guided: GuidedSweep) -> Draws:
        """Each draw is weighed against the mixture of both sources, whichever it came from (Hesterberg, 1995)."""
        question, start = guided.question, self._start(guided.question)
        unguided = math.ceil(self.samples * UNGUIDED)
        log_shares = (self.network.empty.new_tensor([unguided, self.samples - unguided], dtype=torch.float64)).log()
        log_shares -= math.log(self.samples)
        for samples, ignores in ((unguided, True), (self.samples - unguided, False)):
            for shape in self._shapes(question, samples):
                worlds = guided(drawing(shape), sweep(question, drawing(shape), start)[0] if ignores else start)
                zero = log_shares.new_zeros(shape)
                log_weight = sum(worlds.log_likelihoods.values(), zero)
                log_mixture = torch.logaddexp(log_shares[0], log_shares[1] + sum(worlds.log_ratios.values(), zero))
                # The ratio of a world that the evidence rules out may be 0 / 0.
                yield worlds.values, torch.where(log_weight == -math.inf, log_weight, log_weight - log_mixture)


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
