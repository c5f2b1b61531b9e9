"""Searches for the order of the variables under which their best parents score highest.

Parents come before their child, so no order gives a cycle. The moves are those of best order score search (Andrews et
al., 2023).
"""

from collections.abc import Sequence

import numpy

from fuseline.concepts.structure.parents import LEAST_GAIN, Group, ParentChoice


def search_order(
    choices: Sequence[ParentChoice], start: list[int], attempts: int, random: numpy.random.Generator
) -> list[int]:
    """Climbs from `start`, and then `attempts` times from the best order so far with a random stretch reversed.

    A climb gets stuck where a whole chain points the wrong way, since moving any one of its variables makes it worse.
    """
    best = _climb(choices, start)
    for _ in range(attempts):
        begin, end = sorted(random.choice(len(best) + 1, 2, replace=False))
        order = _climb(choices, best[:begin] + best[begin:end][::-1] + best[end:])
        # An equal order is taken too, as it opens other stretches.
        if _total(choices, order) > _total(choices, best) - LEAST_GAIN:
            best = order
    return best


def parents_under(choices: Sequence[ParentChoice], order: Sequence[int]) -> dict[int, list[int]]:
    return {child: sorted(choices[child].best(frozenset(order[:place]))) for place, child in enumerate(order)}


def _total(choices: Sequence[ParentChoice], order: Sequence[int]) -> float:
    return sum(choices[child].best_score(frozenset(order[:place])) for place, child in enumerate(order))


def _climb(choices: Sequence[ParentChoice], order: list[int]) -> list[int]:
    """Moves each variable to its best place, until none has a better one."""
    before: list[int] = []
    while order != before:
        before = order
        for moved in before:
            rest = [variable for variable in order if variable != moved]
            totals = _totals_by_place(choices, rest, moved)
            if max(totals) > totals[order.index(moved)] + LEAST_GAIN:
                place = totals.index(max(totals))
                order = [*rest[:place], moved, *rest[place:]]
    return order


def _totals_by_place(choices: Sequence[ParentChoice], rest: Sequence[int], moved: int) -> list[float]:
    """The order's score, up to a constant, with `moved` before each of the `rest` and after the last."""
    earlier: Group = frozenset()
    totals, lost = [choices[moved].best_score(earlier)], 0.0
    for passed in rest:
        lost += choices[passed].best_score(earlier | {moved}) - choices[passed].best_score(earlier)
        earlier |= {passed}
        totals.append(choices[moved].best_score(earlier) - lost)
    return totals
