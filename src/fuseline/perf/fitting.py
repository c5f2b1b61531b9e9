"""Fits a profile to timings, which someone else has taken."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from fuseline.perf.built_in import BUILT_IN, FAMILIES, Ceilings, Profile, Scores
from fuseline.perf.cost import slowest_thread
from fuseline.perf.work import Demand, Work

Array = NDArray[numpy.float64]

# Terms that rise and fall together cannot be told apart, so each is held this lightly to its built-in proportion.
STIFFNESS = 0.15
# Errors beyond this count linearly, so that a timing which something disturbed cannot pull the fit far.
OUTLIER = 0.15
FOLDS = 4


@dataclass(frozen=True)
class Timing:
    family: str
    shape: str
    """Timings of one shape are held out together."""
    demands: tuple[Demand, ...]
    seconds: float


def fit_profile(timings: Sequence[Timing], ceilings: Ceilings, threads: int) -> Profile:
    terms = numpy.array([numpy.sum([slowest_thread(d.work, threads) for d in t.demands], axis=0) for t in timings])
    terms /= numpy.array([[timing.seconds] for timing in timings])
    shapes = list(dict.fromkeys(timing.shape for timing in timings))
    folds = numpy.array([shapes.index(timing.shape) % FOLDS for timing in timings])
    errors = numpy.empty(len(timings))
    for fold in range(FOLDS):
        errors[folds == fold] = abs(terms[folds == fold] @ _solve(terms[folds != fold]) - 1)

    def scores(family: str) -> Scores:
        members = [(timing, error) for timing, error in zip(timings, errors, strict=True) if timing.family == family]
        shares = [utilization(timing.demands, timing.seconds, ceilings, threads) for timing, _ in members]
        accuracy = max(0.0, 1 - statistics.median(float(error) for _, error in members))
        return Scores(statistics.median(s[0] for s in shares), statistics.median(s[1] for s in shares), accuracy)

    return Profile(Work(*map(float, _solve(terms))), ceilings, tuple(map(scores, FAMILIES)))


def utilization(demands: Sequence[Demand], seconds: float, ceilings: Ceilings, threads: int) -> tuple[float, float]:
    """The shares of the bandwidth and of the arithmetic. Data that stay in cache can take the first above one."""
    moved, flops = sum(demand.moved_bytes for demand in demands), sum(demand.flops for demand in demands)
    busy = seconds * threads
    return moved / (busy * ceilings.bytes_per_second), flops / (busy * ceilings.flops_per_second)


def _solve(terms: Array) -> Array:
    """Unit times that bring each row's sum near one. Solving for their logarithms keeps them positive."""
    prior = numpy.array(BUILT_IN.unit_seconds)
    # A machine that is faster in everything should not have to pull against the prior.
    prior /= numpy.median(terms @ prior)
    change = numpy.zeros(len(prior))
    for _ in range(50):
        parts = terms * prior * numpy.exp(change)
        totals = parts.sum(axis=1)
        residuals = numpy.log(totals)
        weights = numpy.sqrt(OUTLIER / numpy.maximum(abs(residuals), OUTLIER))
        system = numpy.vstack([parts * (weights / totals)[:, None], STIFFNESS * numpy.eye(len(prior))])
        wanted = -numpy.concatenate([residuals * weights, STIFFNESS * change])
        change += numpy.linalg.lstsq(system, wanted, rcond=None)[0].clip(-1, 1) / 2
    return numpy.asarray(prior * numpy.exp(change))
