"""Between a weight as PyTorch holds it and the layout that the matrix products use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from fuseline.codegen.cpu.code import Index, Register, dot, unravel
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import Grid, Matrix, emit_transform, transforms, transpose
from fuseline.ir.kernels import ROW_GROUP, Pack, Unpack
from fuseline.ir.layout import ceil_divide, dense_strides
from fuseline.ir.terms import Shape

# Each position is a stream of its own, far more of them than the hardware's prefetchers follow.
ROWS_AHEAD = 2


def generate_pack(task: Task, kernel: Pack) -> None:
    filters = kernel.filters
    with _each_filter(task, kernel, weight_argument=0, packed_argument=1) as one:
        with task.loops(filters.points) as point:
            task.prefetch(task.offset(_at(task, one.packed, point), ROWS_AHEAD * filters.columns), level=2)
        source = one.work if any(filters.pieces) else one.packed
        with task.loops(one.taps) as taps:
            task.store(task.load(task.vector, one.weight_at(task, taps), one.mask), _at(task, source, taps))
        emit_transform(task, one.matrices, source, one.work, one.packed)


def generate_unpack(task: Task, kernel: Unpack) -> None:
    filters = kernel.filters
    if kernel.taps != filters.taps:
        with _each_vector(task, kernel, kernel.taps) as (_, _, _, _, weight, mask):
            address = task.strided(task.offset(task.argument(1), weight), _lane_stride(kernel))
            task.store(task.constant(task.vector, 0), address, mask)
    with _each_filter(task, kernel, weight_argument=1, packed_argument=0) as one:
        with task.loops(filters.points) as point:
            address = _at(task, one.packed, point)
            total = task.variable(task.vector, 0)
            with task.loop(0, task.batch) as share:
                term = task.offset(address, share * filters.elements)
                task.prefetch(task.offset(term, ROWS_AHEAD * filters.columns), level=2)
                total.set(total.get() + task.load(task.vector, term))
            task.store(total.get(), _at(task, one.work, point))
        matrices = [None if matrix is None else transpose(matrix) for matrix in one.matrices]
        emit_transform(task, matrices, one.work, one.work, one.work)
        with task.loops(one.taps) as taps:
            task.store(task.load(task.vector, _at(task, one.work, taps)), one.weight_at(task, taps), one.mask)


@dataclass(frozen=True)
class _Filter:
    """The taps along the Winograd axes, for one input channel and a vector of output channels."""

    taps: list[int]
    matrices: list[Matrix | None]
    weight: Grid
    lane_stride: int
    mask: Register | None
    packed: Grid
    work: Grid

    def weight_at(self, task: Task, taps: list[Index]) -> Register:
        return task.strided(_at(task, self.weight, taps), self.lane_stride)


@contextmanager
def _each_vector(
    task: Task, kernel: Pack | Unpack, taps: Shape
) -> Iterator[tuple[Index, Index, list[Index], Index, Index, Register | None]]:
    """A task's column tile, row, taps and column, with the first lane's place in the weight and the lanes there are."""
    filters = kernel.filters
    _, outputs, inputs, *_ = filters.weight_shape
    tile, rows = unravel(task.index, [ceil_divide(filters.input_channels, ROW_GROUP)])
    group, tile_in_group = unravel(tile, [filters.tiles_per_group]) if filters.groups > 1 else (0, tile)
    with (
        task.loop(rows * ROW_GROUP, task.minimum((rows + 1) * ROW_GROUP, filters.input_channels)) as row,
        task.loops(taps) as tap,
        task.loop(0, filters.columns, task.lanes) as column,
    ):
        # Of merged groups, a row has weights only for its own one's columns.
        own, own_row = unravel(row, [inputs]) if filters.merged > 1 else (0, row)
        channel = tile_in_group * filters.columns + column - own * outputs
        weight = (group * filters.merged + own) * kernel.group_stride
        weight += channel * _lane_stride(kernel) + dot([own_row, *tap], kernel.weight.strides[1:])
        mask = task.lanes_below(outputs - channel) if outputs % filters.columns else None
        if filters.merged > 1:
            mask = task.lanes_below(outputs - channel) & ~task.lanes_below(-channel)
        yield tile, row, tap, column, weight, mask


@contextmanager
def _each_filter(task: Task, kernel: Pack | Unpack, weight_argument: int, packed_argument: int) -> Iterator[_Filter]:
    filters = kernel.filters
    tile_stride, position_stride, *tap_strides, row_stride, _ = filters.strides
    points = dense_strides(filters.points)
    work = Grid(task.reserve(prod(filters.points) * task.lanes), [stride * task.lanes for stride in points])
    pairs = list(zip(filters.pieces, filters.taps, strict=True))
    with _each_vector(task, kernel, filters.direct_taps) as (tile, row, direct, column, weight, mask):
        packed = dot([tile, *direct, row, column], [tile_stride, *tap_strides, row_stride, 1])
        first = task.offset(task.argument(weight_argument), weight + kernel.weight.offset)
        yield _Filter(
            taps=[taps if pieces else 1 for pieces, taps in pairs],
            matrices=[transforms(pieces).filter if pieces else None for pieces in filters.pieces],
            weight=Grid(first, kernel.weight.strides[2:]),
            lane_stride=_lane_stride(kernel),
            mask=mask,
            packed=Grid(task.offset(task.argument(packed_argument), packed), [s * position_stride for s in points]),
            work=work,
        )


def _lane_stride(kernel: Pack | Unpack) -> int:
    """Only a unit axis has stride zero, and then the mask keeps one lane."""
    return kernel.weight.strides[0] or 1


def _at(task: Task, grid: Grid, index: list[Index]) -> Register:
    return task.offset(grid.pointer, dot(index, grid.strides))
