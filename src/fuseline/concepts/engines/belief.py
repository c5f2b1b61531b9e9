"""Loopy belief propagation."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.concepts.answer import Answer
from fuseline.concepts.checks import as_count, require_positive
from fuseline.concepts.engines.base import BaseInference, require_network, require_possible
from fuseline.concepts.engines.factors import BYTES, Factor, Factorization, align
from fuseline.concepts.engines.memory import MEMORY_LIMIT, require_memory
from fuseline.concepts.evidence import Values
from fuseline.concepts.logarithms import log_sum, normalize
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question
from fuseline.concepts.tracing import untraced
from fuseline.warning import warn

Messages = dict[str, list[Tensor]]
"""For each variable, log-probabilities [states, rows] to or from each of its factors, in the factors' order."""


class BeliefPropagationInference(BaseInference):
    """Passes messages between variables and factors, until no message's logarithm moves by `tolerance`.

    Answers are differentiable, and exact on a network without undirected cycles. On others they can be far off even
    when they converge, and impossible evidence can go unnoticed. A row that has not settled after `iterations` gets a
    warning and False in `answer.converged`. `damping` is the share of the old message that each update keeps.
    """

    def __init__(
        self,
        network: Network,
        *,
        iterations: int = 100,
        tolerance: float = 1e-6,
        damping: float = 0.0,
        memory_limit: float = MEMORY_LIMIT,
    ) -> None:
        super().__init__(require_network(network))
        require_positive(tolerance=tolerance, memory_limit=memory_limit)
        if not 0 <= damping < 1:
            raise ValueError(f"damping is at least 0 and below 1, not {damping!r}")
        self.iterations = as_count("iterations", iterations)
        self.tolerance, self.damping, self.memory_limit = tolerance, damping, memory_limit

    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        layout = Factorization(question)
        for name in question.variables:
            if len(layout.needs(name)) > 1:
                raise ValueError(f"the mean of {name!r} needs a joint posterior of its parents; use ExactInference")
        scopes = layout.scopes
        # Backward keeps the work of every round.
        rounds = self.iterations if torch.is_grad_enabled() else 1
        working = rounds * BYTES * sum(2 * len(scope) * layout.cells(scope) for scope in scopes)
        require_memory(layout, layout.bytes_per_row() + working, self.memory_limit, scopes)

        factors = layout.factors()
        zero = self.network.empty.new_zeros(question.rows, dtype=torch.float64)
        messages, converged = self._propagate(factors, layout.sizes, zero)
        beliefs = {name: normalize(torch.stack(arrived).sum(0), 0) for name, arrived in messages.items()}
        totals = [total for _, total in beliefs.values()] + [factor.logs for factor in factors if not factor.scope]
        require_possible(question, sum(totals, zero))
        if not converged.all():
            warn(
                f"belief propagation has not converged in rows {listing((~converged).nonzero().flatten().tolist())} "
                f"after {self.iterations} iterations; allow more, add damping, or use ExactInference"
            )
        marginals = {}
        for name in question.variables:
            needed = layout.needs(name)
            marginals[name] = layout.marginal(name, beliefs[needed[0]][0] if needed else zero.new_ones(1))
        return question.answer(marginals, converged=converged)

    @untraced
    def _propagate(self, factors: list[Factor], sizes: dict[str, int], zero: Tensor) -> tuple[Messages, Tensor]:
        messages: Messages = {name: [] for name in sizes}
        for factor in factors:
            for name in factor.scope:
                messages[name].append((zero - math.log(sizes[name])).expand(sizes[name], len(zero)))
        for _ in range(self.iterations):
            fresh, change = _update(factors, messages), zero
            for name, arrived in fresh.items():
                old, new = torch.stack(messages[name]), torch.stack(arrived)
                # In logarithms, since later evidence can magnify a tiny probability. Two zeros differ by NaN.
                change = torch.maximum(change, (new - old).detach().nan_to_num(0, 1, -1).abs().amax((0, 1)))
                # Mixing logarithms keeps a state that has been ruled out at zero.
                messages[name] = list(self.damping * old + (1 - self.damping) * new) if self.damping else arrived
            if (change < self.tolerance).all():
                break
        return messages, change < self.tolerance


def _update(factors: list[Factor], messages: Messages) -> Messages:
    outgoing = {name: iter(_all_but_each(torch.stack(arrived))) for name, arrived in messages.items()}
    fresh: Messages = {name: [] for name in messages}
    for factor in factors:
        heard = [align(next(outgoing[name]), (name,), factor.scope) for name in factor.scope]
        for axis, name in enumerate(factor.scope):
            logs = functools.reduce(torch.add, heard[:axis] + heard[axis + 1 :], factor.logs)
            message = log_sum(logs.movedim(axis, 0).unsqueeze(1).flatten(1, -2), 1)
            total = log_sum(message, 0).clamp(min=torch.finfo(message.dtype).min)
            fresh[name].append((message - total).expand_as(messages[name][0]))
    return fresh


def _all_but_each(terms: Tensor) -> Tensor:
    """For each term, the sum of the others. Subtracting it from the total would fail on minus infinity."""
    padded = functional.pad(terms, (0, 0, 0, 0, 1, 1))
    return padded.cumsum(0)[:-2] + padded.flip(0).cumsum(0).flip(0)[2:]
