"""Padding, cropping, slicing and rolling, which all take some positions along each axis. Several make one kernel."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from fuseline.ir import maps
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.builder import Builder
from fuseline.ir.operators import DeclinedError, field_axis
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, Function, Resample, Value

Positions = Mapping[int, Sequence[int]]
"""By a tensor's axis. Those outside it stand for a filler."""
_NO_KERNEL = "only voxels and runs of channels are selected in a kernel"


class _Selection(NamedTuple):
    source: Value
    voxels: list[list[int]]
    """Along depth, height and width, with -1 for the filler."""
    fill: float

    @property
    def has_filler(self) -> bool:
        return any(-1 in each for each in self.voxels)


def padded(sizes: Sequence[int], amounts: Mapping[int, tuple[int, int]]) -> Positions:
    """`amounts` are before and after. Negative ones crop."""
    return {axis: range(-before, sizes[axis] + after) for axis, (before, after) in amounts.items()}


def pad(builder: Builder, field: Value, amounts: Mapping[int, tuple[int, int]], fill: float) -> Value:
    """By the field's own axes."""
    return select(builder, Arranged.in_order(field), padded(field.shape, amounts), fill).field


def _moving(sizes: Sequence[int], positions: Positions) -> Positions:
    """Less the axes that stay as they are."""
    return {axis % len(sizes): each for axis, each in positions.items() if list(each) != list(range(sizes[axis]))}


def arrangement_for(
    sizes: Sequence[int], positions: Positions, known: Arranged | None, from_windows: bool
) -> Arrangement | None:
    """One in which only voxels move, or None for the tensor's own order.

    Windows that were put together again have their channels last. So, as a rule, has what is rolled along axis 1.
    """
    candidates = [known.arrangement] if known else []
    if len(sizes) > 2 and (from_windows or not _is_run(_moving(sizes, positions).get(CHANNEL, ()))):
        candidates.append(Arrangement.of_rows(sizes[:-1], sizes[-1]).reshaped(sizes))
    return next((each for each in candidates if _moves_only_voxels(each, positions)), None)


def _is_run(positions: Sequence[int]) -> bool:
    return all(second == first + 1 for first, second in pairwise(positions))


def _moves_only_voxels(arrangement: Arrangement, positions: Positions) -> bool:
    groups = [arrangement.axes[axis] for axis in _moving(arrangement.sizes, positions)]
    return all(len(group) == 1 and group[0] >= DEPTH for group in groups)


def select(builder: Builder, source: Arranged, positions: Positions, fill: float = 0) -> Arranged:
    """Its axes are a field's own in their order, unless it is from `arrangement_for`."""
    field, arrangement = source
    sizes = list(arrangement.sizes)
    positions, in_order = _moving(sizes, positions), arrangement == Arrangement.of_tensor(sizes)
    along = {field_axis(a, len(sizes)) if in_order else arrangement.axes[a][0]: each for a, each in positions.items()}
    if BATCH in along:
        raise DeclinedError(_NO_KERNEL)
    if CHANNEL in along:
        field = _channels(builder, field, along[CHANNEL], fill)
    field = _voxels(builder, field, [along.get(axis, range(field.shape[axis])) for axis in range(DEPTH, RANK)], fill)
    sizes = [len(positions[axis]) if axis in positions else size for axis, size in enumerate(sizes)]
    if in_order:
        return Arranged(field, Arrangement.of_tensor(sizes))
    groups = tuple(tuple(axis for axis in group if field.shape[axis] > 1) for group in arrangement.axes)
    return Arranged(field, Arrangement(field.shape, groups))


def joined(builder: Builder, pieces: Sequence[Arranged], axis: int) -> Arranged | None:
    """A concatenation along voxels, if its pieces were all cut from one field along that axis, as in a roll."""
    first, *others = selections = [_as_selection(builder, piece.field) for piece in pieces]
    if not (groups := {piece.arrangement.axes[axis] for piece in pieces} - {()}) or len(groups) > 1:
        return None
    (group,) = groups
    if len(group) > 1 or group[0] < DEPTH:
        return None
    index, axis = group[0] - DEPTH, axis % len(pieces[0].arrangement.axes)

    def rest(piece: Arranged, selection: _Selection) -> tuple[object, ...]:
        axes, voxels = piece.arrangement.axes, selection.voxels
        return selection.source, axes[:axis], axes[axis + 1 :], voxels[:index], voxels[index + 1 :]

    if any(rest(piece, other) != rest(pieces[0], first) for piece, other in zip(pieces[1:], others, strict=True)):
        return None
    if len(fills := {repr(each.fill): each.fill for each in selections if each.has_filler}) > 1:
        return None
    voxels, axes = list(first.voxels), list(pieces[0].arrangement.axes)
    voxels[index], axes[axis] = [position for each in selections for position in each.voxels[index]], group
    field = _resampled(builder, _Selection(first.source, voxels, next(iter(fills.values()), 0.0)))
    return Arranged(field, Arrangement(field.shape, tuple(axes)))


def _channels(builder: Builder, field: Value, sources: Sequence[int], fill: float) -> Value:
    inside = [source for source in sources if 0 <= source < field.shape[CHANNEL]]
    if not inside or not _is_run(sources):
        raise DeclinedError(_NO_KERNEL)

    def filled(channels: int) -> list[Value]:
        shape = (field.shape[BATCH], channels, *field.shape[DEPTH:])
        return [builder.apply(Function.COPY, fill, shape=shape)] if channels else []

    kept = builder.channel_slice(field, inside[0], len(inside))
    pieces = [*filled(inside[0] - sources[0]), kept, *filled(sources[-1] - inside[-1])]
    return builder.concatenate(pieces) if len(pieces) > 1 else kept


def _voxels(builder: Builder, field: Value, positions: Sequence[Sequence[int]], fill: float) -> Value:
    def taken(earlier: _Selection, filler: float) -> _Selection:
        pairs = zip(earlier.voxels, positions, strict=True)
        voxels = [[before[at] if 0 <= at < len(before) else -1 for at in wanted] for before, wanted in pairs]
        return _Selection(earlier.source, voxels, filler)

    alone, earlier = taken(_whole(field), float(fill)), _as_selection(builder, field)
    if alone.has_filler and earlier.has_filler and repr(alone.fill) != repr(earlier.fill):
        return _resampled(builder, alone)
    return _resampled(builder, taken(earlier, alone.fill if alone.has_filler else earlier.fill))


def _whole(field: Value) -> _Selection:
    return _Selection(field, [list(range(size)) for size in field.shape[DEPTH:]], 0.0)


def _as_selection(builder: Builder, field: Value) -> _Selection:
    node = builder.made_by(field)
    if node and isinstance(node.operation, Resample):
        (source,) = node.inputs
        voxels = [each for each in map(maps.selected, node.operation.maps, source.shape[DEPTH:]) if each is not None]
        if len(voxels) == RANK - DEPTH:
            return _Selection(source, voxels, node.operation.fill)
    return _whole(field)


def _resampled(builder: Builder, selection: _Selection) -> Value:
    source, voxels, fill = selection
    return builder.resample(source, list(map(maps.select, source.shape[DEPTH:], voxels)), fill)
