"""Reshaping, slicing, flipping and constant padding. Across the planes, their results are copies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Shard

from fuseline.distributed.batches import Batch
from fuseline.distributed.cuts import NOTHING, Cut
from fuseline.distributed.pieces import piece_as, tensors_in, wrap
from fuseline.distributed.sbp import broadcast, split
from fuseline.distributed.spatial.convolution import on_meta
from fuseline.distributed.spatial.gathering import CannotStaySplitError, cut_axes
from fuseline.distributed.spatial.local import along_dims, axes_of, named_rules
from fuseline.frontends.pytorch import torch_internals

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default


def makes_volume(operator: Any, arguments: Sequence[Any]) -> bool:
    """Whether it takes a flattened volume apart again, as a loss's gradient or a matrix product does."""
    if operator not in _RESHAPES or len(shape := arguments[1]) <= max(2, (x := arguments[0]).dim()):
        return False
    return any(isinstance(each, Shard) and (each.dim or shape[0] == 1 < x.shape[0]) for each in x.placements)


def _reshape(_: Any, x: Any, sizes: Sequence[int]) -> Any:
    """The split axis and its successor in the result begin at the same number. They may differ in where pieces end."""
    shape, mesh = on_meta(x).view(sizes).shape, x.device_mesh
    splits = [along for along, each in enumerate(x.placements) if isinstance(each, Shard)]
    along = max(splits, key=lambda index: x.placements[index].dim)
    starts = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}
    axis = x.placements[along].dim
    if x.shape[axis] == 1 and x.dim() == len(shape) and x.shape[2:] == shape[2:] and axis > 1:
        starts[math.prod(x.shape[:axis])] = axis
    else:
        # An axis within another cannot be split, so the split goes to that one, if it is a spatial one too.
        outer = next((a for a in range(axis, -1, -1) if x.shape[a] > 1 and math.prod(x.shape[:a]) in starts), None)
        if outer is None or (outer != axis and starts[math.prod(x.shape[:outer])] < 2):
            raise CannotStaySplitError(f"a reshape to {tuple(shape)} mixes its planes with another axis")
        axis = outer
    result_axis = starts[math.prod(x.shape[:axis])]
    keeps_samples = axis and result_axis and shape[0] == x.shape[0]
    others = [each if each == split(0) and keeps_samples else broadcast for each in x.placements]
    piece = piece_as(x, (*others[:along], split(axis), *others[along + 1 :]))
    inner = math.prod(x.shape[axis + 1 :]), math.prod(shape[result_axis + 1 :])
    cut, unit = Cut(mesh, along, -2), math.gcd(*inner)
    held, wanted = (
        [range(planes.start * each // unit, planes.stop * each // unit) for planes in cut.planes(length)]
        for length, each in zip((x.shape[axis], shape[result_axis]), inner, strict=True)
    )
    own = [len(piece), *shape[1:]] if keeps_samples else list(shape)
    own[result_axis] = len(cut.planes(shape[result_axis])[cut.me])
    if held != wanted:
        piece = cut.window(piece.reshape(math.prod(piece.shape[:axis]), 1, len(held[cut.me]), unit), held, wanted)
    return wrap(piece.reshape(own), shape, mesh, (*others[:along], split(result_axis), *others[along + 1 :]))


def _cut_along(x: Any, axis: int) -> Batch | None:
    batch = Batch.of(x, first_cut_axis=1)
    return batch if batch.cut and batch.cut.axis == axis % x.dim() - x.dim() else None


def _taken(batch: Batch, x: Any, planes: range, fill: float = 0) -> Any:
    """Those beyond the volume are filled."""
    cut = batch.cut
    assert cut is not None
    shares = [planes[each.start : each.stop] for each in cut.planes(len(planes))]
    windows = [range(min(each), max(each) + 1) if each else NOTHING for each in shares]
    piece = cut.window(batch.own_samples(x), cut.planes(x.shape[cut.axis]), windows, fill)
    piece = piece.flip(cut.axis) if planes.step < 0 else piece
    piece = aten.slice(piece, cut.axis, None, None, planes.step).clone() if planes.step > 1 else piece
    return batch.from_samples(piece, len(planes))


def _slice(_: Any, x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    batch = _cut_along(x, dim)
    return _taken(batch, x, range(x.shape[dim])[start:end:step]) if batch else NotImplemented


def _slice_backward(
    operator: Any, gradient: Any, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Any:
    if not (batch := _cut_along(gradient, dim)):

        def spread(piece: Any) -> Any:
            own = [sizes[axis] if axis == dim % len(sizes) else size for axis, size in enumerate(piece.shape)]
            return operator(piece, own, dim, start, end, step)

        return _through(spread, gradient, [dim])
    cut = batch.cut
    assert cut is not None
    taken, shares = range(sizes[dim])[start:end:step], cut.planes(sizes[dim])
    before = [
        range(*(len(range(taken.start, min(edge, taken.stop), step)) for edge in (each.start, each.stop)))
        for each in shares
    ]
    piece = cut.window(batch.own_samples(gradient), cut.planes(len(taken)), before)
    own, mine = list(piece.shape), before[cut.me]
    own[dim], first = len(shares[cut.me]), taken[mine.start] - shares[cut.me].start if mine else 0
    return batch.from_samples(operator(piece, own, dim, first, first + len(mine) * step, step), sizes[dim])


def _through(function: Callable[[Any], Any], x: Any, axes: Sequence[int]) -> Any:
    """A function of the piece that works along these axes, none of which is the cut."""
    sbp = tuple(
        each if isinstance(each, Shard) and each.dim - x.dim() not in axes_of(axes, x.dim()) else broadcast
        for each in x.placements
    )
    piece, kept = function(piece_as(x, sbp)), {each.dim for each in sbp if isinstance(each, Shard)}
    return wrap(piece, [x.shape[a] if a in kept else size for a, size in enumerate(piece.shape)], x.device_mesh, sbp)


def _select_backward(_: Any, gradient: Any, sizes: Sequence[int], dim: int, index: int) -> Any:
    index %= sizes[dim]
    return aten.slice_backward(gradient.unsqueeze(dim % len(sizes)), sizes, dim, index, index + 1, 1)


def _pad(operator: Any, x: Any, amounts: Sequence[int], value: float = 0) -> Any:
    cut, others = Cut.of([x], first_axis=1), list(amounts)
    assert cut is not None
    if any(ends := amounts[(place := slice(-2 * cut.axis - 2, -2 * cut.axis))]):
        others[place] = 0, 0
        x = _taken(Batch.of(x, first_cut_axis=1), x, range(-ends[0], x.shape[cut.axis] + ends[1]), value)
    if not (axes := [-1 - place // 2 for place, amount in enumerate(others) if amount]):
        return x if any(amounts) else x.clone()
    return _through(lambda piece: operator(piece, others, value), x, axes)


def _flip(operator: Any, x: Any, axes: Sequence[int]) -> Any:
    if not (across := [axis for axis in axes if _cut_along(x, axis)]):
        return along_dims(operator, x, axes) if axes else x.clone()
    batch, others = Batch.of(x, first_cut_axis=1), [axis for axis in axes if axis not in across]
    return _taken(batch, x, range(x.shape[across[0]])[::-1]).flip(others)


def _unless_across(axes: Callable[[dict[str, Any]], Sequence[int]]) -> Callable[..., Any]:
    """DTensor's rule, for an operator that works along these axes of its first operand."""

    def rule(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        worked = axes(torch_internals.named_arguments(operator, arguments, keywords))
        for tensor in tensors_in(arguments, keywords):
            cuts = {tensor.placements[along].dim for along in cut_axes(tensor)}
            if not cuts.isdisjoint(axis % tensor.dim() for axis in worked):
                raise CannotStaySplitError(f"{operator.overloadpacket} works across its planes")
        return NotImplemented

    return rule


def _unit_axes(given: dict[str, Any]) -> list[int]:
    return [axis for axis, size in enumerate(given["self"].shape) if size == 1]


RULES = {
    **named_rules(_reshape, "view _unsafe_view"),
    **named_rules(_slice, "slice.Tensor"),
    **named_rules(_slice_backward, "slice_backward"),
    **named_rules(_select_backward, "select_backward"),
    **named_rules(_pad, "constant_pad_nd"),
    **named_rules(_flip, "flip"),
    **named_rules(_unless_across(lambda _: ()), "detach detach_ alias permute transpose.int unsqueeze stack"),
    **named_rules(_unless_across(lambda given: [given["dim"]]), "select.int split.Tensor split_with_sizes unbind.int"),
    **named_rules(_unless_across(_unit_axes), "expand squeeze squeeze.dim squeeze.dims"),
    **named_rules(
        _unless_across(lambda given: range(-len(given["normalized_shape"]), 0)),
        "native_layer_norm native_layer_norm_backward",
    ),
}
