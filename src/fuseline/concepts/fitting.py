"""Fits a network's tables to rows with gaps, by expectation maximization (EM).

The slope of the rows' log-likelihood along the logarithm of a table's cell is the expected count of that cell. So one
backward pass through the exact engine is the whole expectation step.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuseline.concepts.answer import ImpossibleEvidenceError
from fuseline.concepts.checks import as_count
from fuseline.concepts.conditionals import Table
from fuseline.concepts.distinct_rows import DistinctRows, distinct_rows
from fuseline.concepts.engines.exact import ExactInference
from fuseline.concepts.evidence import Values
from fuseline.concepts.members import member_values
from fuseline.concepts.names import unknown
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Discrete
from fuseline.warning import warn

Prior = float | Mapping[str, float | Tensor | Sequence[Any]]

PRIOR = 1.0
SMALLEST = 1e-300
"""What is left of a probability whose count is zero. Its logit stays finite, so it can still be trained."""
NEGLIGIBLE = 1e-200
"""A count that comes only from such probabilities."""


@dataclass(frozen=True)
class TableFit:
    """How `fit_tables` went."""

    log_likelihoods: list[float]
    """ln P(all rows) at the start and after each iteration."""
    converged: bool
    unseen: tuple[str, ...]
    """The variables that no row gives. The data does not say which of their states is which."""

    @property
    def log_likelihood(self) -> float:
        """That of the fitted tables."""
        return self.log_likelihoods[-1]

    @property
    def iterations(self) -> int:
        return len(self.log_likelihoods) - 1

    def __repr__(self) -> str:
        shown = ("log_likelihood", "iterations", "converged", "unseen")
        return f"TableFit({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"


def fit_tables(
    network: Network,
    rows: Values,
    *,
    prior: Prior = PRIOR,
    iterations: int = 1000,
    tolerance: float = 1e-8,
    seed: int = 0,
    memory_limit: float = 2**28,
) -> TableFit:
    """Fits the network's tables, in place, to a frame or a dict of columns whose gaps are missing at random.

    `prior` is a count that is added to each cell, or a dict with a number or a table of counts for some variables.
    Zeros stay zero, and a table that needs no gradient stays as it is. EM starts from the present tables, but for one
    of equal probabilities from the rows' plain counts and some noise, which `seed` draws. It has converged once an
    iteration gains less than `tolerance` nats a row. Rows are taken in parts of about `memory_limit` bytes.
    """
    iterations = as_count("iterations", iterations)
    if not tolerance >= 0:
        raise ValueError(f"tolerance is a number from zero up, not {tolerance!r}")
    # The caller may have switched gradients off, and the counts are gradients.
    with torch.inference_mode(False), torch.enable_grad():
        working = _working_network(network)
        distinct = distinct_rows(working, member_values(rows, network.variables, "rows"))
        estimates = _estimates(network, working, distinct, prior)
        generator = torch.Generator().manual_seed(seed)
        for estimate in estimates:
            estimate.start(distinct, generator)
        engine = ExactInference(working, memory_limit=memory_limit, impossible="nan")
        parts = _parts(engine, distinct)
        log_likelihoods, objective = list[float](), -math.inf
        while True:
            log_likelihoods.append(_count(engine, distinct, parts))
            before, objective = objective, log_likelihoods[-1] + sum(estimate.log_prior() for estimate in estimates)
            converged = abs(objective - before) < tolerance * len(distinct.places)
            if converged or len(log_likelihoods) > iterations:
                break
            for estimate in estimates:
                estimate.maximize()
    with torch.no_grad():
        for estimate in estimates:
            estimate.original.logits.copy_(estimate.table.logits)
    if tolerance and not converged:
        warn(f"EM has not converged after {iterations} iterations; allow more, or call fit_tables again to go on")
    return TableFit(log_likelihoods, converged, tuple(name for name in working.names if name not in distinct.columns))


class _Counting(Table):
    """A float64 copy of a table. Its logits are not normalised on the way, so their gradient holds the counts."""

    def __init__(self, original: Table) -> None:
        logs = original.logits.detach().double().masked_fill(original.forbidden, -math.inf).log_softmax(-1)
        super().__init__(logs.exp())
        self.forbidden = original.forbidden.clone()
        self.logits.requires_grad_(False).copy_(logs.masked_fill(self.forbidden, 0))

    @property
    def log_probabilities(self) -> Tensor:
        return self.logits.masked_fill(self.forbidden, -math.inf)


class _Estimate:
    """A table that is being fitted. Where several nodes share it, it has a family for each."""

    def __init__(self, original: Table, table: Table) -> None:
        self.original, self.table, self.given = original, table, table.probabilities
        self.prior, self.families = torch.zeros_like(self.given), list[tuple[str, ...]]()
        table.requires_grad_()

    def start(self, rows: DistinctRows, generator: torch.Generator) -> None:
        """Equal probabilities are a saddle point wherever a variable is never seen, and a slow start elsewhere."""
        if ((self.given == self.given.amax(-1, keepdim=True)) | self.table.forbidden).all():
            noise = 0.1 + torch.rand(self.given.shape, generator=generator, device="cpu").to(self.given)
            self._take(sum((rows.count(family, self.given.shape) for family in self.families), noise))

    def log_prior(self) -> float:
        return float((self.prior * self.table.logits.detach()).sum())

    def maximize(self) -> None:
        counts, self.table.logits.grad = self.table.logits.grad, None
        self._take(self.prior if counts is None else counts + self.prior)

    @torch.no_grad()
    def _take(self, counts: Tensor) -> None:
        counts = counts.masked_fill(self.table.forbidden, 0)
        totals = counts.sum(-1, keepdim=True)
        # Parents' states that never occur keep the probabilities that they came with.
        chances = torch.where(totals > NEGLIGIBLE, counts / totals, self.given)
        self.table.logits.copy_(chances.clamp(min=SMALLEST).log().masked_fill(self.table.forbidden, 0))


def _working_network(network: Network) -> Network:
    """The user's own is left as it is until the fit has succeeded."""
    if not isinstance(network, Network):
        raise TypeError(f"fit_tables takes a Network, not a {type(network).__name__}")
    network.require_directed("EM")
    copies: dict[Table, _Counting] = {}
    nodes = []
    for name, variable in network.variables.items():
        table = network.node(name).conditional
        if isinstance(table, Table):
            nodes.append(Node(variable, network.parents(name), copies.setdefault(table, _Counting(table))))
        elif isinstance(variable, Discrete) and table is None:
            nodes.append(Node(variable))
        elif not isinstance(variable, Plate):
            raise ValueError(
                f"EM fits only tables, and {name!r} has none; give it Lazy(Table), or train this network with an "
                "optimizer on an engine's log_evidence"
            )
    return Network(nodes)


def _estimates(network: Network, working: Network, rows: DistinctRows, prior: Prior) -> list[_Estimate]:
    """For the tables that may change and on which some row bears."""
    priors = prior if isinstance(prior, Mapping) else dict.fromkeys(working.names, prior)
    for name in priors:
        if name not in working.variables:
            raise unknown("variable with a table, so it can have no prior", name, working.names)
    informed = set(rows.columns)
    estimates: dict[Table, _Estimate] = {}
    for name in working.order[::-1]:
        original, table = network.node(name).conditional, working.node(name).conditional
        if name in informed and isinstance(original, Table) and isinstance(table, Table):
            informed.update(working.parents(name))
            if original.logits.requires_grad:
                if table not in estimates:
                    estimates[table] = _Estimate(original, table)
                estimate = estimates[table]
                if name in priors or not estimate.families:
                    estimate.prior = _prior_counts(name, priors.get(name, PRIOR), estimate.given)
                estimate.families.append((*working.parents(name), name))
    if not estimates:
        raise ValueError("no table on which the rows bear requires a gradient; call requires_grad_() on those to fit")
    return list(estimates.values())


def _prior_counts(name: str, prior: float | Tensor | Sequence[Any], like: Tensor) -> Tensor:
    advice = f"the prior of {name!r} is a count from zero up, or a table of them in the shape {list(like.shape)}"
    try:
        counts = torch.as_tensor(prior, dtype=like.dtype, device=like.device).detach().expand_as(like)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{advice}, not {prior!r}") from None
    if not (counts.isfinite() & (counts >= 0)).all():
        raise ValueError(f"{advice}, not {prior!r}")
    return counts


def _parts(engine: ExactInference, rows: DistinctRows) -> list[slice]:
    # A row costs most where it has every gap that any row has.
    worst = {name: column.min().view(1) for name, column in rows.columns.items()}
    size = max(1, int(min(engine.memory_limit / engine.predict_memory([], worst), len(rows.repeats))))
    return [slice(start, start + size) for start in range(0, len(rows.repeats), size)]


def _count(engine: ExactInference, rows: DistinctRows, parts: Sequence[slice]) -> float:
    """The log-likelihood. The expected counts are left in the tables' gradients."""
    found = []
    for part in parts:
        log_evidence = engine.query([], {name: column[part] for name, column in rows.columns.items()}).log_evidence
        assert log_evidence is not None
        if log_evidence.requires_grad:
            log_evidence.backward(rows.repeats[part])
        found.append(log_evidence.detach())
    log_likelihoods = torch.cat(found)
    if (impossible := log_likelihoods == -math.inf).any():
        raise ImpossibleEvidenceError(
            impossible[rows.places].nonzero().flatten().tolist(),
            "the tables' zeros rule them out, and stay zero; mend those rows, or start from tables without such zeros",
        )
    return float(log_likelihoods @ rows.repeats)
