"""Walks the voxels that a range of places holds, along an axis that may be laid out as sub-grids."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from fuseline.codegen.cpu.code import INDEX, Code, Index, Register
from fuseline.ir.grids import Grids


class Stretch(NamedTuple):
    """The places of one sub-grid, of which those from `start` to `stop` hold voxels."""

    low: Index
    start: Index
    stop: Index
    high: Index
    base: Index
    """Its voxel, less the step times its place."""


@contextmanager
def each_stretch(code: Code, grids: Grids, low: Index, high: Index) -> Iterator[Stretch]:
    """`low` is not negative."""
    period, step = grids.period, grids.step
    with code.loop(low // period, (code.maximum(high, 0) + (period - 1)) // period) as grid:
        origin, voxel = grid * period, grid + grids.first
        begin, end = code.maximum(low, origin), code.minimum(high, origin + period)
        skipped = (code.maximum(grids.lowest - voxel, 0) + (step - 1)) // step if grids.first < grids.lowest else 0
        start = code.minimum(code.maximum(begin, origin + skipped), end)
        stop = code.minimum(end, origin + code.maximum(grids.voxels + (step - 1) - voxel, 0) // step)
        yield Stretch(begin, start, code.maximum(start, stop), end, voxel - origin * step)


@contextmanager
def each_voxel(code: Code, grids: Grids | None, low: Index, high: Index) -> Iterator[tuple[Index, Index]]:
    """Its coordinate in the field, and its place."""
    if grids is None:
        with code.loop(low, high) as place:
            yield place, place
    else:
        with each_stretch(code, grids, low, high) as stretch, code.loop(stretch.start, stretch.stop) as place:
            yield stretch.base + place * grids.step, place


@contextmanager
def each_piece(
    code: Code, grids: Grids | None, low: Index, high: Index, most: int
) -> Iterator[tuple[Index, Callable[[Index], tuple[Index, Index]]]]:
    """Up to `most` neighbours of one sub-grid: their number, and for each what `each_voxel` gives."""
    with each_stretch(code, grids, low, high) if grids else nullcontext(Stretch(low, low, high, high, 0)) as stretch:
        step = grids.step if grids else 1
        with code.loop(stretch.start, stretch.stop, most) as first:
            yield code.minimum(stretch.stop - first, most), lambda i: (stretch.base + (first + i) * step, first + i)


def holds(code: Code, grids: Grids, place: Index) -> Register:
    voxel = code.coerce(INDEX, _voxel(grids, place))
    return (voxel >= 0) & (voxel < grids.voxels)


def first_voxel(code: Code, grids: Grids | None, low: Index) -> tuple[Index, Index]:
    """Of the outputs, from this place on. As `each_voxel` gives it."""
    if grids is None:
        return low, low
    place = code.select(holds(code, grids, low), code.coerce(INDEX, low), (low // grids.period + 1) * grids.period)
    return _voxel(grids, place), place


def count_voxels(code: Code, grids: Grids | None, low: Index, high: Index) -> Index:
    """Of the outputs."""
    if grids is None:
        return high - low
    shorter, longer_grids = divmod(grids.voxels, grids.step)

    def in_grids(count: Index) -> Index:
        return count * shorter + code.minimum(count, longer_grids)

    def before(place: Index) -> Index:
        return code.minimum(in_grids(place // grids.period) + place % grids.period, in_grids(place // grids.period + 1))

    return before(high) - before(low)


def _voxel(grids: Grids, place: Index) -> Index:
    return place // grids.period + place % grids.period * grids.step + grids.first
