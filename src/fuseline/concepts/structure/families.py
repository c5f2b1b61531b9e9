"""Fits one variable to its parents. A table serves where all have states, and otherwise a linear model does.

A search fits thousands of small families, where NumPy's cost for a call is a fraction of PyTorch's.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

Array = NDArray[Any]

PRIOR_ROWS = 0.01
"""Added to every count, and as a ridge to every weight, so that nothing is impossible or infinite."""
LEAST_VARIANCE = 1e-10
"""Of a standardised number, so that an exact copy of another has a finite likelihood."""
NEWTON_STEPS, NEWTON_TOLERANCE = 50, 1e-3


@dataclass(frozen=True)
class Column:
    """One variable in every row: positions among its `states` [rows], or numbers [rows, width] if it has none."""

    values: Array
    labelled: Array
    """A mask of the rows whose value was given, and not filled in."""
    states: int = 0

    @property
    def width(self) -> int:
        return self.states - 1 if self.states else int(self.values.shape[1])

    def encode(self) -> Array:
        return numpy.eye(self.states)[self.values, 1:] if self.states else self.values

    def take(self, rows: Array) -> "Column":
        return Column(self.values[rows], self.labelled[rows], self.states)


class Family(ABC):
    """The distribution of a child given its parents, fitted to the columns that it was built from."""

    log_likelihood: float

    @abstractmethod
    def log_density(self, child: Column, parents: Sequence[Column]) -> Array:
        """Of each row, up to a constant."""

    @abstractmethod
    def draw(self, rows: int, parents: Sequence[Column], random: numpy.random.Generator) -> Array:
        """A value of the child for each row."""


class _Choice(Family):
    @abstractmethod
    def log_chances(self, rows: int, parents: Sequence[Column]) -> Array:
        """[rows, states]"""

    def log_density(self, child: Column, parents: Sequence[Column]) -> Array:
        rows = len(child.values)
        return self.log_chances(rows, parents)[numpy.arange(rows), child.values]

    def draw(self, rows: int, parents: Sequence[Column], random: numpy.random.Generator) -> Array:
        return draw_states(numpy.exp(self.log_chances(rows, parents)), random)


class _Counts(_Choice):
    def __init__(self, child: Column, parents: Sequence[Column]) -> None:
        cells = math.prod(parent.states for parent in parents) * child.states
        places = _cells(len(child.values), [*parents, child])
        counts = numpy.bincount(places, minlength=cells).reshape(-1, child.states)
        smoothed = counts + PRIOR_ROWS
        self.table: Array = numpy.log(smoothed / smoothed.sum(1, keepdims=True))
        self.log_likelihood = float(numpy.vdot(counts, self.table))

    def log_chances(self, rows: int, parents: Sequence[Column]) -> Array:
        return self.table.take(_cells(rows, parents), 0)


class _Logistic(_Choice):
    """Fitted by Newton's method, with the first state's logit held at zero."""

    def __init__(self, child: Column, parents: Sequence[Column]) -> None:
        inputs, targets = _design(len(child.values), parents), child.encode()
        self.weights = numpy.zeros((inputs.shape[1], child.width))
        step, best = numpy.zeros_like(self.weights), -math.inf
        for _ in range(NEWTON_STEPS):
            trial = self.weights + step
            log_chances = _log_softmax(inputs @ trial)
            log_likelihood = float(numpy.take_along_axis(log_chances, child.values[:, None], 1).sum())
            if (reached := log_likelihood - PRIOR_ROWS * numpy.square(trial).sum() / 2) < best:
                step = step / 2
                continue
            self.weights, self.log_likelihood, best = trial, log_likelihood, reached
            chances = numpy.exp(log_chances[:, 1:])
            slope = inputs.T @ (targets - chances) - PRIOR_ROWS * trial
            step = numpy.linalg.solve(_curvature(inputs, chances), slope.ravel()).reshape(slope.shape)
            if numpy.vdot(step, slope) < NEWTON_TOLERANCE:
                break

    def log_chances(self, rows: int, parents: Sequence[Column]) -> Array:
        return _log_softmax(_design(rows, parents) @ self.weights)


class _Linear(Family):
    def __init__(self, child: Column, parents: Sequence[Column]) -> None:
        rows, inputs = len(child.values), _design(len(child.values), parents)
        self.weights = numpy.linalg.lstsq(inputs.T @ inputs, inputs.T @ child.values, rcond=None)[0]
        errors = child.values - inputs @ self.weights
        self.cholesky = numpy.linalg.cholesky(errors.T @ errors / rows + LEAST_VARIANCE * numpy.eye(child.width))
        self.log_likelihood = -rows * float(numpy.log(self.cholesky.diagonal()).sum())

    def log_density(self, child: Column, parents: Sequence[Column]) -> Array:
        errors = child.values - _design(len(child.values), parents) @ self.weights
        squares: Array = numpy.square(errors @ numpy.linalg.inv(self.cholesky).T).sum(1)
        return -squares / 2

    def draw(self, rows: int, parents: Sequence[Column], random: numpy.random.Generator) -> Array:
        noise = random.standard_normal((rows, len(self.cholesky)))
        values: Array = _design(rows, parents) @ self.weights + noise @ self.cholesky.T
        return values


def fit_family(child: Column, parents: Sequence[Column]) -> Family:
    if is_table(child, parents):
        return _Counts(child, parents)
    return _Logistic(child, parents) if child.states else _Linear(child, parents)


def without_gaps(columns: Sequence[Column]) -> list[Column]:
    """In the rows where all of them are labelled."""
    rows = numpy.flatnonzero(numpy.logical_and.reduce([column.labelled for column in columns]))
    return [column.take(rows) for column in columns]


def is_table(child: Column, parents: Sequence[Column]) -> bool:
    return all(column.states for column in (child, *parents))


def count_parameters(child: Column, parents: Sequence[Column]) -> int:
    """Without those of a covariance, which are the same for any parents."""
    if is_table(child, parents):
        return child.width * math.prod(parent.states for parent in parents)
    return child.width * (1 + sum(parent.width for parent in parents))


def draw_states(chances: Array, random: numpy.random.Generator) -> Array:
    """A position for each row of [rows, states], which need not add up to one."""
    below = chances.cumsum(1)
    positions: Array = (below[:, :-1] <= random.random((len(below), 1)) * below[:, -1:]).sum(1)
    return positions


def _cells(rows: int, columns: Sequence[Column]) -> Array:
    places = numpy.zeros(rows, numpy.intp)
    for column in columns:
        places *= column.states
        places += column.values
    return places


def _design(rows: int, parents: Sequence[Column]) -> Array:
    return numpy.hstack([numpy.ones((rows, 1)), *(parent.encode() for parent in parents)])


def _log_softmax(later_logits: Array) -> Array:
    # States first, since NumPy is slow to reduce a short last axis.
    logits = numpy.vstack([numpy.zeros(len(later_logits)), later_logits.T])
    logits -= logits.max(0)
    log_chances: Array = logits - numpy.log(numpy.exp(logits).sum(0))
    return log_chances.T


def _curvature(inputs: Array, chances: Array) -> Array:
    """Minus the Hessian of a logistic model's penalised log-likelihood, in its flattened weights [inputs, states]."""
    states = chances.shape[1]
    weighted = (inputs[:, :, None] * chances[:, None, :]).reshape(len(inputs), -1)
    curvature: Array = PRIOR_ROWS * numpy.eye(weighted.shape[1]) - weighted.T @ weighted
    for state in range(states):
        curvature[state::states, state::states] += inputs.T @ weighted[:, state::states]
    return curvature
