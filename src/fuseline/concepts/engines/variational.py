"""Variational inference: a guide stands in for the posterior, and a bound on the evidence says how well."""

import math

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.engines.base import require_possible
from fuseline.concepts.engines.guides import Guide, GuidedSweep, Worlds, as_guide, log_chance
from fuseline.concepts.engines.sampling import TemperedSampler
from fuseline.concepts.engines.sweep import drawing, mean
from fuseline.concepts.engines.temperature import Temperature
from fuseline.concepts.evidence import Values
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Discrete


class VariationalInference(TemperedSampler):
    """Answers with the marginals under a guide, and with `answer.bound`, by which guide and network train.

    The `guide` is a list of nodes, or a network, that predicts unseen variables from seen ones and from each other.
    A variable without a node there is drawn from its own conditional. The bound is the mean over `samples` draws of
    ln P(draw, evidence) − ln Q(draw). On average it is below ln P(evidence), by the guide's divergence from the
    posterior.

    Gradients are unbiased, and far less noisy with two samples than with one. With a `temperature`, those through
    discrete draws are instead the biased ones of a Gumbel softmax. Draws are whole states in either case.
    """

    def __init__(self, network: Network, guide: Guide, *, samples: int = 100, temperature: Temperature = None) -> None:
        super().__init__(network, samples, temperature)
        self.guide = as_guide(network, guide)
        # So what was trained with a schedule loads into an engine, or a model, that was built without one.
        self._keep_step()

    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        """The answer's `log_likelihoods` are the bound's terms for the seen variables."""
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        sweep, temperature = GuidedSweep(question, self.guide), self._take_step()
        start, bound = self._start(sweep.question), self.network.empty.new_zeros(question.rows)
        marginals: dict[str, Tensor] = {}
        log_likelihoods: dict[str, Tensor] = {}
        # Autograd would keep all batches anyway, and draws in one batch are each other's baseline.
        shapes = [(self.samples, question.rows)] if torch.is_grad_enabled() else self._shapes(question, self.samples)
        for shape in shapes:
            worlds, share = sweep(drawing(shape, temperature), start), shape[0] / self.samples
            zero = bound.new_zeros(shape)
            terms = sum(worlds.log_likelihoods.values(), zero) - sum(worlds.log_ratios.values(), zero)
            _require_finite(question, worlds, terms)
            scores = self._scores(worlds) if temperature is None and torch.is_grad_enabled() else {}
            # Draws that are only asked about would add noise to the gradient, and nothing else.
            weighed = sum((scores[name] for name in sweep.weighed if name in scores), zero)
            bound, score = bound + share * _expectation(terms, weighed), sum(scores.values(), zero)
            for name, term in worlds.log_likelihoods.items():
                log_likelihoods[name] = log_likelihoods.get(name, 0) + share * _expectation(term, weighed)
            for name in question.variables:
                # A prediction varies less than a draw from it.
                source = worlds.sources.get(name)
                value = worlds.values[name] if source is None else mean(self.network.variables[name], source)
                part = question.expand(name, _expectation(value.to(zero), score))
                marginals[name] = marginals.get(name, 0) + share * part
        return question.answer(marginals, bound=bound, log_likelihoods=log_likelihoods)

    def _scores(self, worlds: Worlds) -> dict[str, Tensor]:
        """The log-probability of each discrete draw. A normal draw carries its gradient itself."""
        return {
            name: log_chance(source, worlds.values[name])
            for name, source in worlds.sources.items()
            if isinstance(self.network.variables[name], Discrete)
        }


def _expectation(values: Tensor, score: Tensor) -> Tensor:
    """The mean over worlds, with the gradient of the chance `score` of drawing each of them added to its own."""
    values = values.expand(*score.shape, *values.shape[2:])
    average, count = values.mean(0), len(score)
    if not score.requires_grad:
        return average
    # Each world is compared with the mean of the others, which is independent of it and so adds no bias.
    lead = (values - average) * (count / (count - 1)) if count > 1 else values
    return average + torch.einsum("wr,wr...->r...", score - score.detach(), lead.detach().to(score)) / count


@untraced
def _require_finite(question: Question, worlds: Worlds, terms: Tensor) -> None:
    """A bound of minus infinity would be true, but it has no gradient and its draws are no answer."""
    if terms.isfinite().all():
        return
    parts = [*worlds.log_likelihoods.items(), *((name, -ratio) for name, ratio in worlds.log_ratios.items())]
    for name, part in parts:
        if (ruled_out := (part == -math.inf).expand_as(terms)).any():
            advice = f". Or the guide draws only worlds that the conditional of {name!r} rules out"
            require_possible(question, part.amax(0), advice)
            raise ValueError(
                f"the bound is minus infinity in rows {listing(ruled_out.any(0).nonzero().flatten().tolist())}, where "
                f"the conditional of {name!r} rules out some draws. Give the guide nodes with zeros for those, or use "
                "ImportanceInference"
            )
