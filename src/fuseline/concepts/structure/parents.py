"""Chooses one variable's parents among those that come before it."""

import itertools
import math
from collections.abc import Sequence

from fuseline.concepts.structure.families import Column, count_parameters, fit_family, is_table, without_gaps

Group = frozenset[int]
"""Variables, by their places among the columns."""

LEAST_GAIN = 1e-6
"""In nats. Less is rounding, on which a search could go round in circles."""


class ParentChoice:
    """Chooses one child's parents by the Bayesian information criterion, and remembers every family that it scored.

    The columns hold each of `rows` rows the same number of times. Unless their gaps are `filled`, a family is
    scored in the rows where it has none.
    """

    def __init__(
        self, child: int, columns: Sequence[Column], allowed: Group, rows: int, penalty: float, filled: bool
    ) -> None:
        self.child, self.columns, self.filled = columns[child], columns, filled
        self.copies = len(self.child.values) // rows
        self.price = penalty * math.log(rows) / 2
        self._scores: dict[Group, float] = {}
        self._larger: dict[Group, list[Group]] = {}
        self._smaller: dict[Group, Group] = {}
        self._additions = [frozenset([parent]) for parent in sorted(allowed)]
        # Neither input of an exclusive or tells anything alone, so adding one parent at a time would never find them.
        silent = [
            parent
            for parent in sorted(allowed)
            if is_table(self.child, [columns[parent]]) and not self._beats(frozenset([parent]), frozenset())
        ]
        pairs = map(frozenset[int], itertools.combinations(silent, 2))
        self._additions += [pair for pair in pairs if self._beats(pair, frozenset())]

    def best(self, earlier: Group) -> Group:
        """Adds the best of the `earlier` variables while that helps, and then drops those that no longer do."""
        parents: Group = frozenset()
        while larger := next((group for group in self._grown(parents) if group <= earlier), None):
            parents = larger
        return self._shrunk(parents)

    def best_score(self, earlier: Group) -> float:
        return self.score(self.best(earlier))

    def score(self, parents: Group) -> float:
        if parents not in self._scores:
            self._scores[parents] = self._fit(parents, self.filled) - self._cost(parents)
        return self._scores[parents]

    def borne_out(self, parents: Sequence[int]) -> list[int]:
        """Without those that the labels alone would not pay for. Filled gaps only echo the graph that filled them."""
        kept = frozenset(parents)

        def worth(parent: int) -> float:
            rest = kept - {parent}
            gain = self._fit(kept, self.filled) - self._fit(rest, self.filled)
            return self._labelled_share(parent, rest) * gain - (self._cost(kept) - self._cost(rest))

        while kept and worth(weakest := min(sorted(kept), key=worth)) <= 0:
            kept -= {weakest}
        return sorted(kept)

    def _labelled_share(self, parent: int, rest: Group) -> float:
        """Of the rows, those whose labels can speak for this parent."""
        both = self.child.labelled & self.columns[parent].labelled
        alone = frozenset([parent])
        if not rest or self._fit(alone, filled=False) > self._cost(alone) - self._cost(frozenset()):
            return float(both.mean())
        # It tells nothing alone, so it shows only where another parent is labelled too.
        return max(float((both & self.columns[other].labelled).mean()) for other in rest)

    def _cost(self, parents: Group) -> float:
        return self.price * count_parameters(self.child, [self.columns[parent] for parent in parents])

    def _fit(self, parents: Group, filled: bool) -> float:
        """The log-likelihood, up to a constant."""
        family = [self.child, *(self.columns[parent] for parent in sorted(parents))]
        child, *columns = family if filled else without_gaps(family)
        # A family with as many parameters as rows would fit anything.
        if parents and count_parameters(child, columns) * self.copies >= len(child.values):
            return -math.inf
        # Where each family has other rows, only its lead over no parents can be compared.
        baseline = 0 if filled else fit_family(child, []).log_likelihood
        return (fit_family(child, columns).log_likelihood - baseline) / self.copies

    def _beats(self, first: Group, second: Group) -> bool:
        return self.score(first) > self.score(second) + LEAST_GAIN

    def _grown(self, parents: Group) -> list[Group]:
        """The families that one addition improves it to, best first."""
        if parents not in self._larger:
            better = (parents | added for added in self._additions if self._beats(parents | added, parents))
            self._larger[parents] = sorted(better, key=self.score, reverse=True)
        return self._larger[parents]

    def _shrunk(self, parents: Group) -> Group:
        if parents not in self._smaller:
            smaller = max((parents - {parent} for parent in sorted(parents)), key=self.score, default=parents)
            self._smaller[parents] = parents if not parents or self._beats(parents, smaller) else self._shrunk(smaller)
        return self._smaller[parents]
