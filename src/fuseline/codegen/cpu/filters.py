"""Between a weight as PyTorch holds it and the layout that the matrix products use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from fuseline.codegen.cpu.code import Index, Register, dot, unravel
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.transforming import Grid, emit_transform
from fuseline.codegen.cpu.transposing import Planes, read_square, write_square
from fuseline.codegen.cpu.winograd import Matrix, transforms, transpose
from fuseline.ir.kernels import Pack, Unpack
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, dense_strides, reach, round_up

# Each position is a stream of its own, far more of them than the hardware's prefetchers follow.
ROWS_AHEAD = 2
# Rows are transposed together until their numbers fill this many squares, of which the last is mostly ragged.
SQUARES = 3
# Weights are gathered instead where transposing would turn this many numbers for each that is wanted.
MOST_WASTE = 6


def generate_pack(task: Task, kernel: Pack) -> None:
    filters = kernel.filters
    with _each_filter(task, kernel) as one:
        with task.loops(filters.points) as point:
            task.prefetch(task.offset(one.packed.at(point), ROWS_AHEAD * filters.columns), level=2)
        source = one.work if any(filters.pieces) else one.packed
        with task.loops(one.taps) as taps:
            task.store(task.load(task.vector, *one.weight.at(task, taps)), source.at(taps))
        emit_transform(task, one.matrices, source, one.work, one.packed)


def generate_unpack(task: Task, kernel: Unpack) -> None:
    filters = kernel.filters
    with _each_filter(task, kernel) as one:
        with task.loops(filters.points) as point:
            address = one.packed.at(point)
            total = task.variable(task.vector, 0)
            with task.loop(0, task.batch) as share:
                term = task.offset(address, share * filters.elements)
                task.prefetch(task.offset(term, ROWS_AHEAD * filters.columns), level=2)
                total.set(total.get() + task.load(task.vector, term))
            task.store(total.get(), one.work.at(point))
        matrices = [None if matrix is None else transpose(matrix) for matrix in one.matrices]
        emit_transform(task, matrices, one.work, one.work, one.work)
        with task.loops(one.taps) as taps:
            task.store(task.load(task.vector, one.work.at(taps)), *one.weight.at(task, taps))


@dataclass(frozen=True)
class _Taps:
    """Of one input channel and a vector of output channels: in the weight itself, or transposed in scratch memory."""

    grid: Grid
    lane_stride: int = 1
    mask: Register | None = None

    def at(self, task: Task, taps: list[Index]) -> tuple[Register, Register | None]:
        return task.strided(self.grid.at(taps), self.lane_stride), self.mask

    def shifted(self, taps: list[Index]) -> "_Taps":
        return _Taps(self.grid.shifted(taps), self.lane_stride, self.mask)


class _Weight:
    """A task's part of it. A *run* is the numbers of one output channel for the rows that are taken together."""

    def __init__(self, task: Task, kernel: Pack | Unpack, tile: Index) -> None:
        self._task, self._kernel, filters = task, kernel, kernel.filters
        self._group, self._tile = (
            unravel(tile, [filters.tiles_per_group]) if filters.groups > 1 else list[Index]((0, tile))
        )
        # Only a unit axis has stride zero, and then the mask keeps one lane.
        self._lane_stride, (self._row_stride, *self._tap_strides) = (
            kernel.weight.strides[0] or 1,
            kernel.weight.strides[1:],
        )
        if isinstance(kernel, Unpack):
            self._taps, self._start, most_waste = kernel.taps, 0, 1
        else:
            below = (min(0, (taps - 1) * stride) for taps, stride in zip(filters.taps, self._tap_strides, strict=True))
            self._taps, self._start, most_waste = filters.taps, kernel.weight.offset + sum(below), MOST_WASTE
        self.rows, taps = 1, prod(self._taps)
        most_rows = min(kernel.rows, filters.input_channels) if filters.merged == 1 else 1
        while 2 * self.rows <= most_rows and self.rows * taps < SQUARES * task.lanes:
            if self._run(2 * self.rows) > most_waste * 2 * self.rows * taps or 0 < self._lane_stride < self._row_stride:
                break
            self.rows *= 2
        self._length, numbers = round_up(self._run(self.rows), task.lanes), self.rows * taps
        is_dense = self._run(self.rows) <= most_waste * numbers and self._length <= MOST_WASTE * numbers
        self._runs = task.reserve(self._length * filters.columns) if is_dense and self._lane_stride > 1 else None

    @contextmanager
    def taking(self, first: Index, stop: Index) -> Iterator[None]:
        """Encloses the work on these rows."""
        kernel, task = self._kernel, self._task
        if isinstance(kernel, Pack):
            self._transpose(first, stop)
        elif kernel.taps != kernel.filters.taps:
            with task.loop(first, stop) as row, task.loop(0, kernel.filters.columns, task.lanes) as column:
                taps = self.taps(first, row, column, offset=0)
                with task.loops(kernel.taps) as tap:
                    task.store(task.constant(task.vector, 0), *taps.at(task, tap))
        yield
        if isinstance(kernel, Unpack):
            self._transpose(first, stop)

    def taps(self, first: Index, row: Index, column: Index, offset: int) -> _Taps:
        task, lanes = self._task, self._task.lanes
        if self._runs is not None:
            place = column * self._length + ((row - first) * self._row_stride + (offset - self._start)) * lanes
            return _Taps(Grid(task.offset(self._runs, place), [stride * lanes for stride in self._tap_strides]))
        planes = self._planes(row, column, offset)
        mask = None if planes.stop == lanes else task.lanes_below(planes.stop)
        if mask is not None and planes.first != 0:
            mask &= ~task.lanes_below(planes.first)
        return _Taps(Grid(planes.corner, self._tap_strides), planes.stride, mask)

    def _run(self, rows: int) -> int:
        return reach((rows, *self._taps), (self._row_stride, *self._tap_strides))

    def _transpose(self, first: Index, stop: Index) -> None:
        if self._runs is None:
            return
        task, length = self._task, (stop - first - 1) * self._row_stride + self._run(1)
        turn = read_square if isinstance(self._kernel, Pack) else write_square
        with task.loop(0, self._kernel.filters.columns, task.lanes) as column, task.loop(0, length, task.lanes) as at:
            planes, vectors = self._planes(first, column, self._start + at), column * self._length + at * task.lanes
            ahead = max(self.rows * self._row_stride, LINE_FLOATS)
            turn(task, planes, length - at, 1, ahead, task.offset(self._runs, vectors))

    def _planes(self, row: Index, column: Index, offset: Index) -> Planes:
        task, kernel, filters = self._task, self._kernel, self._kernel.filters
        _, outputs, inputs, *_ = filters.weight_shape
        # Of merged groups, a row has weights only for its own one's columns.
        own, own_row = unravel(row, [inputs]) if filters.merged > 1 else (0, row)
        channel = self._tile * filters.columns + column - own * outputs
        place = (self._group * filters.merged + own) * kernel.group_stride + channel * self._lane_stride
        corner = task.offset(task.argument(kernel.weight.argument), place + own_row * self._row_stride + offset)
        if filters.merged > 1:
            return Planes(corner, self._lane_stride, -channel, outputs - channel)
        return Planes(corner, self._lane_stride, 0, outputs - channel if outputs % filters.columns else task.lanes)


@dataclass(frozen=True)
class _Filter:
    """The taps along the Winograd axes, for one input channel and a vector of output channels."""

    taps: list[int]
    matrices: list[Matrix | None]
    weight: _Taps
    packed: Grid
    work: Grid


@contextmanager
def _each_filter(task: Task, kernel: Pack | Unpack) -> Iterator[_Filter]:
    filters = kernel.filters
    tile_stride, position_stride, *tap_strides, row_stride, _ = filters.strides
    points = dense_strides(filters.points)
    work = Grid(task.reserve(prod(filters.points) * task.lanes), [stride * task.lanes for stride in points])
    tile, rows = unravel(task.index, [ceil_divide(filters.input_channels, kernel.rows)])
    weight, end = _Weight(task, kernel, tile), task.minimum((rows + 1) * kernel.rows, filters.input_channels)
    with (
        task.loop(rows * kernel.rows, end, weight.rows) as first,
        weight.taking(first, stop := task.minimum(first + weight.rows, end)),
        task.loop(first, stop) as row,
        task.loops(filters.direct_taps) as direct,
        task.loop(0, filters.columns, task.lanes) as column,
    ):
        place = dot([tile, *direct, row, column], [tile_stride, *tap_strides, row_stride, 1])
        packed = task.offset(task.argument(1 - kernel.weight.argument), place)
        yield _Filter(
            taps=[taps if pieces else 1 for pieces, taps in zip(filters.pieces, filters.taps, strict=True)],
            matrices=[transforms(pieces).filter if pieces else None for pieces in filters.pieces],
            weight=weight.taps(first, row, column, kernel.weight.offset).shifted(direct),
            packed=Grid(packed, [stride * position_stride for stride in points]),
            work=work,
        )
