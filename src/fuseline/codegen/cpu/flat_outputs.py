"""Gives equal results to the outputs of a Winograd box that read a constant region, such as air in a CT.

Winograd's algorithm rounds each place in a tile differently. Where that is all the variance there is, each norm that
follows magnifies it up to 316 times. So an output with a flat window gets the voxel times the sum of the taps instead,
which depends on nothing else in its tile or box. All other outputs keep their bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from itertools import accumulate, chain, product
from math import prod

from fuseline.codegen.cpu.boxes import Channels, Place
from fuseline.codegen.cpu.code import FLOAT, INDEX, POINTER, Index, Register, dot
from fuseline.codegen.cpu.flat_windows import FlatWindows
from fuseline.codegen.cpu.product import RegisterTile, grid_offsets
from fuseline.codegen.cpu.staging import Side
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import sum_of_taps
from fuseline.ir.kernels import Correlate
from fuseline.ir.layout import dense_strides
from fuseline.ir.tiling import live_taps

# A label map returns to a few constants in every row. Looking through more would cost as much as a new product.
MOST_TRIES = 16


@contextmanager
def equal_where_flat(kernel: Correlate, inputs: Side, outputs: Side, place: Place, results: Channels) -> Iterator[None]:
    """Encloses the code from staged inputs to outputs, which overwrites the inputs.

    A wholly flat box skips it, unless it sums a weight gradient too.
    """
    if not inputs.transformed:
        yield
        return
    task, filters = inputs.task, kernel.filters
    channels = (task.lanes, results.count) if kernel.convolution.channelwise else (filters.input_channels, None)
    windows = FlatWindows(task, inputs, outputs, place, *channels)
    weights = task.offset(task.argument(0), results.column_tile(filters, 0) * filters.strides[0])
    most = windows.outputs.voxel_layout.floats // windows.outputs.voxel_layout.strides[-1]
    destinations, sources, count = task.reserve(2 * most), task.reserve(2 * most), task.variable(INDEX, 0)
    products = _Products(task, kernel, windows, weights, results, most)
    with task.when(windows.may_exist()):
        windows.compare_neighbours()
        with task.loops([axis.spread for axis in windows.axes]) as phases:
            products.start_phase()
            with windows.each(phases) as (output, voxel):
                task.store(products.of(voxel, phases), task.offset(sources, count.get(), POINTER))
                task.store(output, task.offset(destinations, count.get(), POINTER))
                count.set(count.get() + 1)
    with nullcontext() if kernel.weight_gradient else task.when(count.get() < windows.output_count):
        yield
    with task.loop(0, count.get()) as index:
        source, destination = (
            task.load(POINTER, task.offset(each, index, POINTER)) for each in (sources, destinations)
        )
        with task.loop(0, results.count, task.lanes) as channel:
            task.store(task.load(task.vector, task.offset(source, channel)), task.offset(destination, channel))


class _Products:
    """The constants that a box has shown so far, each with its result."""

    def __init__(
        self, task: Task, kernel: Correlate, windows: FlatWindows, weights: Register, results: Channels, most: int
    ) -> None:
        self.task, self.kernel, self.windows, self.weights, self.results = task, kernel, windows, weights, results
        self._voxels, self._values = task.reserve(2 * most), task.reserve(most * kernel.schedule.output_block)
        self._first, self._current, self._count = (task.variable(INDEX, 0) for _ in range(3))

    def start_phase(self) -> None:
        """Each phase has taps of its own, and so can use none of the earlier results."""
        self._first.set(self._count.get())
        self._current.set(self._count.get())

    def of(self, voxel: Register, phases: Sequence[Index]) -> Register:
        """The address of the result for a window that is filled with this voxel."""
        task, first, count, current = self.task, self._first.get(), self._count.get(), self._current
        tries = task.variable(INDEX, task.minimum(count - first, MOST_TRIES))
        with task.repeat() as go_on_if:
            go_on_if(tries.get() > 0)
            with self.windows.when_equal(voxel, task.load(POINTER, task.offset(self._voxels, current.get(), POINTER))):
                tries.set(-1)
            go_on_if(tries.get() > 0)
            tries.set(tries.get() - 1)
            current.set(task.select(current.get() + 1 < count, current.get() + 1, first))
        with task.when(tries.get() >= 0):
            current.set(count)
            self._count.set(count + 1)
            task.store(voxel, task.offset(self._voxels, count, POINTER))
            self._multiply(voxel, phases, self._value())
        return self._value()

    def _value(self) -> Register:
        return self.task.offset(self._values, self._current.get() * self.kernel.schedule.output_block)

    def _multiply(self, voxel: Register, phases: Sequence[Index], destination: Register) -> None:
        task, filters = self.task, self.kernel.filters
        columns = grid_offsets([self.kernel.schedule.vectors], [task.lanes])
        with task.loop(0, self.results.count, filters.columns) as column:
            totals = [task.variable(task.vector, 0) for _ in columns]
            with self._each_term(phases) as (offset, factor):
                weights = task.offset(self.weights, column // filters.columns * filters.strides[0] + offset)
                if self.kernel.convolution.channelwise:
                    terms = [task.load(task.vector, voxel) * task.load(task.vector, weights)]
                else:
                    tile = RegisterTile(task, [0], columns)
                    with task.loop(0, filters.input_channels) as channel:
                        tile.accumulate(task.offset(voxel, channel), task.offset(weights, channel * filters.columns))
                    terms = [each.get() for each in tile.sums[0]]
                for total, term in zip(totals, terms, strict=True):
                    total.set(task.multiply_add(term, task.splat(factor), total.get()))
            for total, offset in zip(totals, columns, strict=True):
                task.store(total.get(), task.offset(destination, column + offset))

    @contextmanager
    def _each_term(self, phases: Sequence[Index]) -> Iterator[tuple[Index, Register]]:
        """Offsets in the packed weights, and the factors with which they add up to the sum of these phases' taps.

        Packing that sum would spare most of these terms, but every call would pay for it, whatever its data.
        """
        task = self.task
        tables = [self._terms(phase) for phase in product(*(range(each.axis.spread) for each in self.kernel.cuts))]
        number = dot(phases, dense_strides([axis.spread for axis in self.windows.axes]))
        bounds = [0, *accumulate(map(len, tables))]
        offsets, factors = zip(*chain(*tables, [(0, 0.0)]), strict=True)
        with task.loop(task.pick(bounds[:-1], number), task.pick(bounds[1:], number)) as index:
            yield task.table(INDEX, offsets)(index), task.table(FLOAT, factors)(index)

    def _terms(self, phases: Sequence[int]) -> list[tuple[int, float]]:
        filters = self.kernel.filters
        _, position_stride, *tap_strides, _, _ = filters.strides
        axes = []
        for each, phase, points, tap_stride in zip(
            self.kernel.cuts, phases, dense_strides(filters.points), tap_strides, strict=True
        ):
            taps = live_taps(each.axis, phase).keys()
            if each.pieces:
                factors = enumerate(sum_of_taps(each.pieces, taps))
                axes.append([(point * points * position_stride, factor) for point, factor in factors if factor])
            else:
                axes.append([(tap * tap_stride, Fraction(1)) for tap in taps])
        return [(sum(o for o, _ in term), float(prod(f for _, f in term))) for term in product(*axes)]
