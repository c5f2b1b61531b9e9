"""A small network's junction tree, as indices into flat vectors.

Its buckets are merged into a few large cliques. All tables lie in one matrix, with a row for each state and a column
for each combination of a variable's parents. The last column holds a one, with which a clique's factors are padded.
"""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy

from fuseline.concepts.engines.elimination import plan_buckets
from fuseline.concepts.engines.factors import Scope

Array = Any
"""NumPy's, or a tensor."""

MERGED_CELLS = 300
"""Gathering so many takes about as long as the operations that another clique would need."""


class Clique(NamedTuple):
    scope: Scope
    """What it shares with its parent comes last."""
    shared: Scope
    parent: int | None
    own: Scope
    """The variables whose marginals are read from it."""


class Indices(NamedTuple):
    padded: Array
    """For each entry of the matrix, its place among the tables' logits, which a zero and minus infinity follow."""
    states: Array
    """For each entry, the place of its state among those of all variables, which a spare one follows."""
    factors: Array
    """The entries whose product is each cell of the cliques, as [factors, cells]."""
    upward: list[Array]
    """For each clique, the cell of its message that each cell of its parent takes."""
    downward: list[Array]
    """For each clique, the cells of its parent that make up each cell of what they share, as [parts, shared]."""
    marginals: dict[str, Array]
    """For each variable, a matrix that sums its clique into its states."""


class Cliques:
    def __init__(self, families: Mapping[str, Scope], sizes: Mapping[str, int]) -> None:
        self.sizes, self._families = sizes, families
        self.all = _merge(plan_buckets(tuple(families.values()), tuple(sizes.items())), sizes)
        self.shapes = {name: tuple(sizes[member] for member in family) for name, family in families.items()}
        self.homes = {name: number for number, clique in enumerate(self.all) for name in clique.own}
        self.starts = [0, *accumulate(self._cells(clique.scope) for clique in self.all)]
        self.shared_cells = [self._cells(clique.shared) for clique in self.all]
        self.first_states = dict(zip(sizes, accumulate([0, *sizes.values()]), strict=False))
        self._tables: list[list[str]] = [[] for _ in self.all]
        for name, family in families.items():
            self._tables[min(self.homes[member] for member in family)].append(name)
        self._columns = [self._cells(family[:-1]) for family in families.values()]
        summers = sum(size * self._cells(self.all[self.homes[name]].scope) for name, size in sizes.items())
        gathered = self.starts[-1] * max(map(len, self._tables))
        self.numbers = gathered + summers + max(sizes.values()) * sum(self._columns)
        """About how many a row takes."""

    def indices(self) -> Indices:
        sizes, columns = self.sizes, [*self._columns, 1]
        counts, state = numpy.repeat([*sizes.values(), 1], columns), numpy.arange(max(sizes.values()))[:, None]
        padded = numpy.where(state < counts, counts.cumsum() - counts + state, counts.sum())
        states = numpy.repeat([0, *accumulate(sizes.values())], columns) + numpy.minimum(state, counts - 1)
        first_columns = dict(zip(sizes, accumulate([0, *columns]), strict=False))
        factors = numpy.full((max(map(len, self._tables)), self.starts[-1]), len(counts) - 1)
        for clique, tables, start in zip(self.all, self._tables, self.starts, strict=False):
            for row, name in enumerate(tables):
                column = first_columns[name] + self._places(clique.scope, self._families[name][:-1])
                factors[row, start : start + len(column)] = self._places(clique.scope, (name,)) * len(counts) + column
        upward = [self._places(self.all[c.parent].scope, c.shared) for c in self.all if c.parent is not None]
        downward = [
            up.argsort().reshape(cells, -1).T.copy() for up, cells in zip(upward, self.shared_cells, strict=False)
        ]
        marginals = {
            name: (self._places(self.all[home].scope, (name,)) == numpy.arange(sizes[name])[:, None]).astype(float)
            for name, home in self.homes.items()
        }
        return Indices(padded, states, factors, upward, downward, marginals)

    def _cells(self, scope: Scope) -> int:
        return math.prod(self.sizes[name] for name in scope)

    def _places(self, scope: Scope, part: Scope) -> Array:
        """For each cell of a table over the scope, the cell of one over a part of it."""
        cells = numpy.arange(self._cells(scope))
        places = numpy.zeros_like(cells)
        for name in part:
            places = places * self.sizes[name] + cells // self._cells(scope[scope.index(name) + 1 :]) % self.sizes[name]
        return places


def _merge(buckets: Mapping[str, Scope], sizes: Mapping[str, int]) -> list[Clique]:
    """Children come before their parents. The last is the root, also of the parts that share nothing with it."""

    def cells(names: Mapping[str, None]) -> int:
        return math.prod(sizes[name] for name in names)

    *others, root = buckets
    scopes, own = {name: dict.fromkeys(scope) for name, scope in buckets.items()}, {name: [name] for name in buckets}
    parents = {name: (*buckets[name], root)[1] for name in others}
    for name, parent in parents.items():
        joined = scopes[parent] | scopes[name]
        if cells(joined) <= max(MERGED_CELLS, cells(scopes[name]), cells(scopes[parent])):
            scopes[parent] = joined
            own[parent] += own.pop(name)
    homes = {member: number for number, members in enumerate(own.values()) for member in members}
    return [
        Clique(
            (*(member for member in scopes[name] if member not in buckets[name][1:]), *buckets[name][1:]),
            buckets[name][1:],
            homes[parents[name]] if name in parents else None,
            tuple(members),
        )
        for name, members in own.items()
    ]
