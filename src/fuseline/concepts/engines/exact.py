"""Exact answers, in batches and with gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.checks import require_positive
from fuseline.concepts.engines.base import BaseInference, require_network, require_possible
from fuseline.concepts.engines.elimination import Buckets, max_product, plan_buckets, sum_product
from fuseline.concepts.engines.factors import BYTES, Factorization, Scope, align
from fuseline.concepts.engines.flat_tree import answer_by_tree
from fuseline.concepts.engines.memory import MEMORY_LIMIT, require_memory
from fuseline.concepts.evidence import UNSEEN, Values
from fuseline.concepts.names import require_distinct, require_order
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question
from fuseline.concepts.variables import Discrete

Result = TypeVar("Result")

KEPT_COPIES = 2
"""Of every bucket: its conditional and its posterior. Recording gradients doubles that."""
PASSING_COPIES = 3
"""Of the largest bucket, while it is worked on."""


@dataclass(frozen=True)
class Explanation:
    """The most probable state of all discrete variables together."""

    states: dict[str, list[str | None]]
    """A state's name for each row, or None in an impossible row. It can be given as evidence."""
    log_probability: Tensor
    """ln P(states, evidence | do) for each row. Subtract `log_evidence` for the posterior."""


class ExactInference(BaseInference):
    """Exact and differentiable answers by variable elimination, for tables and modules alike.

    A module is evaluated for each combination of the states that it depends on. A continuous variable must be given in
    every row if anything asked for or seen depends on it.

    A question predicted to take more than `memory_limit` bytes raises a `MemoryError` before any work is done.
    Impossible evidence raises `ImpossibleEvidenceError`; with `impossible="nan"`, its rows get NaN and a `log_evidence`
    of minus infinity.
    """

    def __init__(
        self, network: Network, *, memory_limit: float = MEMORY_LIMIT, impossible: Literal["raise", "nan"] = "raise"
    ) -> None:
        super().__init__(require_network(network))
        require_positive(memory_limit=memory_limit)
        if impossible not in ("raise", "nan"):
            raise ValueError(f"impossible is 'raise' or 'nan', not {impossible!r}")
        self.memory_limit, self.impossible = memory_limit, impossible

    def query(
        self, variables: Names = None, evidence: Values | None = None, do: Values | None = None, *, batch_axes: int = 1
    ) -> Answer:
        question = Question(self.network, variables, evidence, do, batch_axes=batch_axes)
        if quick := answer_by_tree(question, self.memory_limit):
            return question.answer(*quick)
        layout = Factorization(question)
        wanted = [layout.needs(name) for name in question.variables]
        posteriors, log_evidence = self._run(layout, partial(sum_product, wanted=wanted))
        impossible = self._impossible_rows(question, log_evidence)
        marginals = {
            name: _blank(layout.marginal(name, posterior), impossible)
            for name, posterior in zip(question.variables, posteriors, strict=True)
        }
        return question.answer(marginals, log_evidence.to(self.network.empty.dtype))

    def joint(self, variables: Names, evidence: Values | None = None, do: Values | None = None) -> Tensor:
        """The posterior of discrete variables together, with an axis for the rows and then one for each variable."""
        require_order(variables, "the variables of a joint")
        question = Question(self.network, variables, evidence, do)
        names = question.variables
        require_distinct(names, "the variables of a joint")
        cells = math.prod(len(self.network.states(name)) for name in names)
        layout = Factorization(question)
        free = tuple(name for name in names if name in layout.sizes)
        run = partial(sum_product, wanted=[free])
        (posterior,), log_evidence = self._run(layout, run, free, PASSING_COPIES * BYTES * cells)
        posterior = align(posterior, free, names)
        for name in names:
            if name in layout.known:
                posterior = posterior * align(layout.known[name].T, (name,), names)
        posterior = posterior.movedim(-1, 0).expand(question.rows, *posterior.shape[:-1])
        return _blank(posterior.to(self.network.empty.dtype), self._impossible_rows(question, log_evidence))

    def most_probable(self, evidence: Values | None = None, do: Values | None = None) -> Explanation:
        """The most probable explanation, which need not hold each variable's own most probable state."""
        names = [name for name, variable in self.network.variables.items() if isinstance(variable, Discrete)]
        question = Question(self.network, names, evidence, do)
        layout = Factorization(question)
        best, log_best = self._run(layout, max_product)
        impossible = self._impossible_rows(question, log_best)
        if log_best.isnan().any():
            raise ValueError(f"a conditional returned NaN in row {int(log_best.isnan().nonzero()[0])}; check its input")
        states = {}
        for name in names:
            positions = best[name] if name in best else layout.known[name].argmax(-1).expand(question.rows)
            labels = [*self.network.states(name), None]
            states[name] = [labels[position] for position in _blank(positions, impossible, UNSEEN).tolist()]
        return Explanation(states, log_best.to(self.network.empty.dtype))

    def predict_memory(self, variables: Names = None, evidence: Values | None = None, do: Values | None = None) -> int:
        """About how many bytes `query` would take, with gradients unless they are switched off. Runs no module."""
        question = Question(self.network, variables, evidence, do)
        layouts = [
            Factorization(question),
            *([Factorization(question.before_evidence())] if self.network.potentials else []),
        ]
        return question.rows * sum(_bytes_per_row(layout, _buckets(layout, ())) for layout in layouts)

    def _run(
        self,
        layout: Factorization,
        eliminate: Callable[..., tuple[Result, Tensor]],
        together: Scope = (),
        result_bytes: int = 0,
    ) -> tuple[Result, Tensor]:
        """What the elimination finds, and the logarithm of its total as a probability."""
        question, buckets = layout.question, self._plan(layout, together, result_bytes)
        zero = self.network.empty.new_zeros(question.rows, dtype=torch.float64)
        if not self.network.potentials:
            return eliminate(buckets, layout.factors(), zero=zero)
        prior = Factorization(question.before_evidence(), beside=layout)
        prior_buckets = self._plan(prior)
        found, log_total = eliminate(buckets, layout.factors(), zero=zero)
        _, log_all = sum_product(prior_buckets, prior.factors(), [], zero)
        return found, log_total - log_all.masked_fill(log_all == -math.inf, 0)

    def _plan(self, layout: Factorization, together: Scope = (), result_bytes: int = 0) -> Buckets:
        buckets = _buckets(layout, together)
        per_row = _bytes_per_row(layout, buckets) + result_bytes
        require_memory(layout, per_row, self.memory_limit, buckets.values())
        return buckets

    def _impossible_rows(self, question: Question, log_evidence: Tensor) -> Tensor | None:
        if self.impossible == "nan":
            return log_evidence == -math.inf
        require_possible(question, log_evidence, ", or build the engine with impossible='nan'")
        return None


def _buckets(layout: Factorization, together: Scope) -> Buckets:
    averaged = [layout.needs(name) for name in layout.question.variables if name not in layout.sizes]
    return plan_buckets((*layout.scopes, *averaged, together), tuple(layout.sizes.items()))


def _bytes_per_row(layout: Factorization, buckets: Buckets) -> int:
    cells = [layout.cells(scope) for scope in buckets.values()]
    kept = KEPT_COPIES * (2 if torch.is_grad_enabled() else 1)
    return layout.bytes_per_row() + BYTES * (kept * sum(cells) + PASSING_COPIES * max([0, *cells]))


def _blank(value: Tensor, rows: Tensor | None, filler: float = math.nan) -> Tensor:
    return value if rows is None else value.masked_fill(rows.view(len(rows), *[1] * (value.ndim - 1)), filler)
