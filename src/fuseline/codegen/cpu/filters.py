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
def _each_filter(task: Task, kernel: Pack | Unpack, weight_argument: int, packed_argument: int) -> Iterator[_Filter]:
    filters = kernel.filters
    tile_stride, position_stride, *tap_strides, row_stride, _ = filters.strides
    tile, rows = unravel(task.index, [ceil_divide(filters.input_channels, ROW_GROUP)])
    group, tile_in_group = unravel(tile, [filters.tiles_per_group]) if filters.groups > 1 else (0, tile)
    points = dense_strides(filters.points)
    work = Grid(task.reserve(prod(filters.points) * task.lanes), [stride * task.lanes for stride in points])
    pairs = list(zip(filters.pieces, filters.taps, strict=True))
    with (
        task.loop(rows * ROW_GROUP, task.minimum((rows + 1) * ROW_GROUP, filters.input_channels)) as row,
        task.loops(filters.direct_taps) as direct,
        task.loop(0, filters.columns, task.lanes) as column,
    ):
        channel = tile_in_group * filters.columns + column
        weight = (
            kernel.weight.offset + group * kernel.group_stride + dot([channel, row, *direct], kernel.weight.strides)
        )
        packed = dot([tile, *direct, row, column], [tile_stride, *tap_strides, row_stride, 1])
        ragged = filters.output_channels % filters.columns != 0
        yield _Filter(
            taps=[taps if pieces else 1 for pieces, taps in pairs],
            matrices=[transforms(pieces).filter if pieces else None for pieces in filters.pieces],
            weight=Grid(task.offset(task.argument(weight_argument), weight), kernel.weight.strides[2:]),
            lane_stride=kernel.weight.strides[0] or 1,
            mask=task.lanes_below(filters.output_channels - channel) if ragged else None,
            packed=Grid(task.offset(task.argument(packed_argument), packed), [s * position_stride for s in points]),
            work=work,
        )


def _at(task: Task, grid: Grid, index: list[Index]) -> Register:
    return task.offset(grid.pointer, dot(index, grid.strides))
