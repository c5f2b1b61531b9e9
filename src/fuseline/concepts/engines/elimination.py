"""Variable elimination on a tree of buckets, for all rows at once.

Going up, each bucket adds its factors and its children's messages, and sums out one variable. That works on
logarithms, so nothing underflows, and it leaves P(variable | the rest of the bucket, evidence) behind. Going down
multiplies these conditionals into every bucket's posterior, with no division by anything that could be zero.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fuseline.concepts.engines.factors import Factor, Scope, align, sum_to
from fuseline.concepts.logarithms import exponentiate, is_small, log_sum
from fuseline.concepts.tracing import untraced

Buckets = Mapping[str, Scope]
"""For each variable in the order of elimination: itself, then the later ones that its message is about, in order."""

HOPELESS = 40
"""A table over this many variables fits in no memory, so no time is spent on making it smaller."""
LOWEST = torch.finfo(torch.float64).min


@untraced
@functools.lru_cache(maxsize=256)
def plan_buckets(scopes: tuple[Scope, ...], sizes: tuple[tuple[str, int], ...]) -> Buckets:
    """Greedily eliminates the variable that joins the fewest strangers, and among equals has the smallest table."""
    size = dict(sizes)
    neighbours: dict[str, set[str]] = {name: set() for name in size}
    for scope in scopes:
        for name in scope:
            neighbours[name].update(scope)

    def cost(name: str) -> tuple[float, int]:
        around = neighbours[name]
        if len(around) >= HOPELESS:
            return math.inf, 0
        strangers, cells = 0, 1
        for other in around:
            strangers += len(around - neighbours[other])
            cells *= size[other]
        return strangers, cells

    costs, buckets = {name: cost(name) for name in size}, dict[str, set[str]]()
    while costs:
        name = min(costs, key=costs.__getitem__)
        if costs[name][0] == math.inf:
            left = list(costs)
            buckets.update((name, set(left[index + 1 :])) for index, name in enumerate(left))
            break
        new_edges, _ = costs.pop(name)
        rest = buckets[name] = neighbours.pop(name)
        rest.remove(name)
        for other in rest:
            neighbours[other] |= rest
            neighbours[other].remove(name)
        for other in rest.union(*(neighbours[other] for other in rest)) if new_edges else rest:
            strangers, cells = costs[other]
            if new_edges or strangers == math.inf:
                costs[other] = cost(other)
            else:
                # It has only lost a neighbour, to whom all outside the bucket were strangers.
                costs[other] = strangers - 2 * (len(neighbours[other]) - len(rest)), cells // size[name]
    place = {name: index for index, name in enumerate(buckets)}
    return {name: (name, *sorted(rest, key=place.__getitem__)) for name, rest in buckets.items()}


def _go_up(buckets: Buckets, factors: Sequence[Factor], eliminate: Callable[[str, Tensor], Tensor]) -> list[Tensor]:
    """The terms of the total, each of shape [rows or 1]."""
    place = {name: index for index, name in enumerate(buckets)}
    waiting: dict[str | None, list[Factor]] = {name: [] for name in (*buckets, None)}
    for factor in factors:
        waiting[min(factor.scope, key=place.__getitem__) if factor.scope else None].append(factor)
    for name, scope in buckets.items():
        terms = [align(logs, own, scope) for own, logs in waiting.pop(name)]
        if len(terms) > 2:
            # Small terms first, so that few additions have the full size.
            terms.sort(key=Tensor.numel)
        message = eliminate(name, functools.reduce(torch.add, terms))
        waiting[scope[1] if len(scope) > 1 else None].append(Factor(scope[1:], message))
    return [factor.logs for factor in waiting[None]]


@untraced
def sum_product(
    buckets: Buckets, factors: Sequence[Factor], wanted: Sequence[Scope], zero: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The posterior over each wanted scope, which the plan must have had among its scopes, and the log of the total."""
    place = {name: index for index, name in enumerate(buckets)}
    homes = [min(scope, key=place.__getitem__) if scope else None for scope in wanted]
    needed = set(homes)
    for name, scope in buckets.items():
        if name in needed:
            needed.update(scope[1:2])
    conditionals: dict[str, tuple[Tensor, Tensor | None]] = {}

    def eliminate(name: str, logs: Tensor) -> Tensor:
        if name not in needed:
            return log_sum(logs, 0)
        if is_small(logs):
            message = log_sum(logs, 0)
            # Where all is impossible, the conditional must be zero and not NaN.
            conditionals[name] = (logs - message.clamp(min=LOWEST)).exp(), None
            return message
        weights, total, message = exponentiate(logs, 0)
        conditionals[name] = weights, total
        return message

    log_total = sum(_go_up(buckets, factors, eliminate), zero)
    beliefs: dict[str, Tensor] = {}
    while conditionals:
        name, (weights, total) = conditionals.popitem()
        rest = buckets[name][1:]
        above = sum_to(beliefs[rest[0]], buckets[rest[0]], rest) if rest else 1
        beliefs[name] = weights * (above if total is None else above / total)
    posteriors = [
        zero.new_ones(1) if home is None else sum_to(beliefs[home], buckets[home], scope)
        for home, scope in zip(homes, wanted, strict=True)
    ]
    return posteriors, log_total


@untraced
def max_product(buckets: Buckets, factors: Sequence[Factor], zero: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The best state of each variable in each of the rows that `zero` has, and the log of the product there."""
    choices: dict[str, Tensor] = {}

    def eliminate(name: str, logs: Tensor) -> Tensor:
        message, choices[name] = logs.max(0)
        return message

    log_best = sum(_go_up(buckets, factors, eliminate), zero)
    rows, states = torch.arange(len(zero), device=zero.device), dict[str, Tensor]()
    for name in list(buckets)[::-1]:
        choice = choices[name].expand(*choices[name].shape[:-1], len(zero))
        states[name] = choice[(*(states[other] for other in buckets[name][1:]), rows)]
    return states, log_best
