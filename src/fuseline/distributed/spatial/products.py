"""Batched matrix products of flattened volumes, which is what `einsum` makes of a Dice loss."""

from typing import Any

from fuseline.distributed.pieces import piece_as, without_terms, wrap
from fuseline.distributed.sbp import broadcast, partial_sum, split
from fuseline.distributed.spatial.gathering import CannotStaySplitError

_LAYOUTS = [
    (broadcast, broadcast, broadcast),
    (split(0), split(0), split(0)),
    (split(1), broadcast, split(1)),
    (broadcast, split(2), split(2)),
    (split(2), split(1), partial_sum),
]
"""The sbp of both factors and of their product, with which each rank multiplies its own pieces."""


def _layout(*held: Any) -> Any:
    for layout in _LAYOUTS:
        if all(own in (broadcast, wanted) for own, wanted in zip(held, layout, strict=False)):
            return layout
    raise CannotStaySplitError("a matrix product pairs each of its planes with all others")


def _product(operator: Any, left: Any, right: Any) -> Any:
    layouts = map(_layout, without_terms(left.placements), without_terms(right.placements))
    of_left, of_right, of_product = zip(*layouts, strict=True)
    shape, mesh, sbp = (*left.shape[:2], right.shape[2]), left.device_mesh, without_terms(of_product)
    terms = wrap(operator(piece_as(left, of_left), piece_as(right, of_right)), shape, mesh, of_product)
    return wrap(piece_as(terms, sbp), shape, mesh, sbp)


RULES = {"aten.bmm.default": _product}
