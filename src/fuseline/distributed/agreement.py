"""From what each rank passes to `to_global`, to one account of the whole that all ranks share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from fuseline.distributed import world
from fuseline.distributed.pieces import Sbp, axis_order
from fuseline.distributed.placements import placement
from fuseline.distributed.shares import Box, Share


@dataclass(frozen=True)
class Whole:
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    requires_grad: bool
    sbp: Sbp
    shares: tuple[Share, ...]
    """As the ranks passed them, which need not be how DTensor cuts."""


@dataclass(frozen=True)
class _Piece:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    requires_grad: bool
    sbp: Sbp


def agree(tensors: Sequence[tuple[str, Tensor, Sbp]], where: placement) -> list[Whole]:
    """One exchange for all the named tensors. Ranks outside the placement may pass tensors of any shape and dtype."""
    mine = [
        _Piece(name, tuple(t.shape), t.dtype, axis_order(t), t.requires_grad and torch.is_grad_enabled(), sbp)
        for name, t, sbp in tensors
    ]
    places, pieces = zip(*world.from_every_rank((where, mine)), strict=True)
    _require_same("the placement", dict(enumerate(places)))
    _require_same("the number of tensors", dict(enumerate(map(len, pieces))))
    return [_whole(each, numpy.array(where.ranks)) for each in zip(*pieces, strict=True)]


def normalized(sbp: Sbp, rank: int, name: str) -> Sbp:
    for each in sbp:
        if isinstance(each, Shard) and not -rank <= each.dim < rank:
            raise ValueError(
                f"to_global: {name} has {rank} axes and cannot be split along axis {each.dim}; "
                "pass a function as sbp to choose one for each tensor"
            )
    return tuple(Shard(each.dim % rank) if isinstance(each, Shard) else each for each in sbp)


def _whole(pieces: Sequence[_Piece], grid: Any) -> Whole:
    members = {int(rank): pieces[rank] for rank in grid.flat}
    first = next(iter(members.values()))
    name = first.name
    _require_same(f"the dtype of {name}", {rank: piece.dtype for rank, piece in members.items()})
    _require_same(f"the sbp of {name}", {rank: piece.sbp for rank, piece in members.items()})
    _require_same(f"whether {name} requires a gradient", {rank: p.requires_grad for rank, p in members.items()})
    sbp = normalized(first.sbp, len(first.shape), name)
    split = {each.dim for each in sbp if isinstance(each, Shard)}
    shapes = {rank: piece.shape for rank, piece in members.items()}
    unsplit = {tuple(-1 if axis in split else size for axis, size in enumerate(shape)) for shape in shapes.values()}
    if len(unsplit) > 1:
        _require_same(f"the shape of {name}", shapes, "only the axes that are split may differ")

    # Each rank's place along each axis of the tensor, where the grid's outer axes count first.
    cells = {
        int(rank): tuple(
            tuple(index for index, each in zip(place, sbp, strict=True) if each.is_shard(axis))
            for axis in range(len(first.shape))
        )
        for place, rank in numpy.ndenumerate(grid)
    }
    lengths: list[dict[tuple[int, ...], int]] = [{} for _ in first.shape]
    for rank, cell in cells.items():
        if any(known.setdefault(c, size) != size for known, c, size in zip(lengths, cell, shapes[rank], strict=True)):
            _require_same(f"the shape of {name}", shapes, "the pieces must line up along each axis of the grid")
    starts = [dict(zip(known, accumulate([0, *known.values()]), strict=False)) for known in lengths]

    def box(rank: int) -> Box:
        return tuple(range(s[c], s[c] + size) for s, c, size in zip(starts, cells[rank], shapes[rank], strict=True))

    # Of ranks that should hold copies, the first one counts: the others may have been seeded differently.
    counted = grid[tuple(slice(1) if each.is_replicate() else slice(None) for each in sbp)]
    shares = tuple(Share(box(rank), (rank,)) for rank in map(int, counted.flat))
    largest = max(members.values(), key=lambda piece: sum(piece.shape))
    shape = tuple(sum(known.values()) for known in lengths)
    return Whole(shape, first.dtype, largest.order, first.requires_grad, sbp, shares)


def _require_same(what: str, values: dict[int, Any], advice: str = "every rank must pass the same") -> None:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    if len(ranks) > 1:
        found = ", ".join(f"{value} on rank{'s' * (len(r) > 1)} {str(r)[1:-1]}" for value, r in ranks.items())
        raise ValueError(f"to_global: the ranks disagree on {what}: {found}; {advice}")
