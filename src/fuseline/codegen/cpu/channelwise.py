"""Windows that keep to their own channel: depthwise convolution, its weight gradient, and max pooling.

They stage their boxes as the dense convolutions do. In place of a matrix product, a vector of channels goes through
a *run* of cells along the width, whose results stay in registers. Depth and height may be Winograd axes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product

from fuseline.codegen.cpu.boxes import Channels, Place, channel_block, locate_box, parts_of
from fuseline.codegen.cpu.code import FLOAT, INDEX, Index, Register, Variable, dot, unravel
from fuseline.codegen.cpu.expansion import Expansion
from fuseline.codegen.cpu.flat_outputs import equal_where_flat
from fuseline.codegen.cpu.gradient_boxes import StagedBox, add_to_share, stage_each_box
from fuseline.codegen.cpu.lookahead import Lookahead
from fuseline.codegen.cpu.staging import Side, make_sides
from fuseline.codegen.cpu.taps import each_live_row, each_tap
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import input_matrices, output_matrices
from fuseline.ir.kernels import Correlate, CorrelateGradient, Pool, Tiled
from fuseline.ir.layout import ceil_divide, dense_strides
from fuseline.ir.terms import Shape

# Sums of a weight gradient that stay in registers on every target.
MOST_SUMS = 13


@dataclass(frozen=True)
class _Run:
    """One output phase of a run of cells, for a vector of channels."""

    task: Task
    kernel: Tiled
    place: Place
    position: Index
    """In the Winograd tile."""
    channel: Index
    """Within the task's block."""
    cell: list[Index]
    phases: list[Index]
    width_phase: int

    def variables(self, initial: float) -> list[Variable]:
        return [self.task.variable(self.task.vector, initial) for _ in range(self.kernel.schedule.rows[-1])]

    @contextmanager
    def taps(self) -> Iterator[list[tuple[list[Index], Callable[[Side, int], Register]]]]:
        """Loops over depth and height. It yields the taps along the width, each with what a cell meets there."""
        task, (*outer, width) = self.task, self.kernel.cuts
        tile = None if self.kernel.convolution.pooling else self.place.tile_at(self.cell, self.kernel.schedule.rows)
        with each_tap(task, outer, self.phases, tile) as (taps, places):

            @cache
            def row(side: Side) -> Register:
                corner = dot(self.cell, side.cell_strides) + dot(places, side.slot_layout.strides[1:-1])
                return _slots(side, corner + self.channel, self.position)

            # Neighbouring cells share their loads.
            @cache
            def load(side: Side, place: int) -> Register:
                return task.load(task.vector, task.offset(row(side), place * side.slot_layout.strides[-1]))

            def meeting(place: int) -> Callable[[Side, int], Register]:
                return lambda side, cell: load(side, cell * width.inputs_per_cell + place)

            yield [([*taps, tap], meeting(place)) for tap, place in width.phase_taps(self.width_phase)]

    def store(self, side: Side, results: list[Variable]) -> None:
        corner = dot(self.cell, side.cell_strides) + dot([*self.phases, self.width_phase], side.slot_layout.strides[1:])
        pointer = _slots(side, corner + self.channel, self.position)
        for cell, result in enumerate(results):
            self.task.store(result.get(), self.task.offset(pointer, cell * side.cell_strides[-1]))


def _each_run(task: Task, kernel: Tiled, place: Place, channels: Channels, emit: Callable[[_Run], None]) -> None:
    *spreads, width_spread = (axis.phases for axis in kernel.cuts)
    with (
        task.loop(0, math.prod(kernel.filters.points)) as position,
        task.loops(place.cells, kernel.schedule.rows) as cell,
        task.loop(0, channels.count, task.lanes) as channel,
        task.loops(spreads) as phases,
    ):
        for width_phase in range(width_spread):
            emit(_Run(task, kernel, place, position, channel, cell, phases, width_phase))


def _locate(task: Task, kernel: Tiled, index: Index) -> tuple[Place, Channels]:
    """Neighbouring tasks take the same voxels, whose cache lines the prefetchers have brought along."""
    box, block = unravel(index, [kernel.output_blocks])
    place, channels = locate_box(task, kernel, box), kernel.convolution.output_channels
    return place, channel_block(task, block, kernel.schedule.output_block, channels)


def _slots(side: Side, offset: Index, position: Index) -> Register:
    """A side has several positions or several vectors of channels, but never both."""
    return side.task.offset(side.slots, offset + position * side.task.lanes)


def _weight_offset(kernel: Tiled, channel: Index, position: Index, taps: list[Index]) -> Index:
    return dot([channel // kernel.lanes, position, *taps], kernel.filters.strides[:-2])


def generate_depthwise(task: Task, kernel: Correlate) -> None:
    inputs, outputs = make_sides(task, kernel, gradient=False)
    place, channels = _locate(task, kernel, task.index)
    following = _locate(task, kernel, task.index + 1)
    upcoming = [
        outputs.upcoming(kernel.epilogue, place, channels),
        inputs.upcoming(kernel.prologue, *following, task.takes_next()),
    ]
    if kernel.expansion:
        expansion = Expansion(task, kernel, kernel.expansion)
        expansion.fill(inputs, place, channels)
        upcoming.append(expansion.upcoming(following[0]))
    lookahead = Lookahead(task, kernel, upcoming, _convolution_turns(kernel))
    inputs.load(kernel.prologue, place, channels)
    with equal_where_flat(kernel, inputs, outputs, place, channels):
        inputs.transform(input_matrices(kernel), place, channels, to_slots=True)
        _convolve(kernel, inputs, outputs, place, channels, lookahead)
    outputs.run(kernel.epilogue, place, channels, parts_of(kernel, place))


def _convolution_turns(kernel: Correlate) -> int:
    runs = math.prod(map(ceil_divide, kernel.schedule.box, kernel.schedule.rows))
    return runs * ceil_divide(kernel.schedule.output_block, kernel.lanes) * math.prod(kernel.filters.taps[:-1])


def _convolve(
    kernel: Correlate, inputs: Side, outputs: Side, place: Place, channels: Channels, lookahead: Lookahead
) -> None:
    task, weights = inputs.task, inputs.task.argument(0)

    def emit(run: _Run) -> None:
        sums = run.variables(0)
        with run.taps() as row:
            lookahead.take_turn()
            offsets = (_weight_offset(kernel, channels.start + run.channel, run.position, taps) for taps, _ in row)
            loaded = [task.load(task.vector, task.offset(weights, offset)) for offset in offsets]
            for cell, total in enumerate(sums):
                for weight, (_, meets) in zip(loaded, row, strict=True):
                    total.set(task.multiply_add(meets(inputs, cell), weight, total.get()))
        run.store(outputs, sums)

    _each_run(task, kernel, place, channels, emit)
    outputs.transform(output_matrices(kernel), place, channels, to_slots=False)


def generate_depthwise_gradient(task: Task, kernel: CorrelateGradient, whole: Correlate | None) -> None:
    """`whole` is the correlation that it is a part of, if any."""
    inputs, outputs = make_sides(task, kernel, gradient=True)
    share, block = unravel(task.index, [kernel.output_blocks])
    channels = channel_block(task, block, kernel.schedule.output_block, kernel.convolution.output_channels)
    run = kernel.schedule.rows[-1]
    passes = math.prod(kernel.filters.direct_taps) // math.prod(_taps_together(kernel))
    turns = passes * ceil_divide(kernel.schedule.output_block, task.lanes) * math.prod(kernel.schedule.box) // run

    def multiply(box: StagedBox) -> None:
        _sum_runs(kernel, inputs, outputs, channels, box)
        if whole:
            _convolve(whole, inputs, outputs, box.place, channels, box.lookahead)

    turns += _convolution_turns(whole) if whole else 0
    stage_each_box(kernel, whole, share, ((inputs, channels), (outputs, channels)), turns, multiply, run)


def _taps_together(kernel: CorrelateGradient) -> Shape:
    choices = [_divisors(axis.taps) if axis.phases == 1 else (1, axis.taps) for axis in kernel.cuts]
    fitting = (sizes for sizes in product(*choices) if math.prod(sizes) <= MOST_SUMS)
    return max(fitting, key=lambda sizes: (sizes[-1], math.prod(sizes)))


def _sum_runs(kernel: CorrelateGradient, inputs: Side, outputs: Side, channels: Channels, box: StagedBox) -> None:
    place, sums, has_sums, lookahead = box
    task, together, run = inputs.task, _taps_together(kernel), kernel.schedule.rows[-1]
    with (
        task.loop(0, math.prod(kernel.filters.points)) as position,
        task.loop(0, channels.count, task.lanes) as channel,
        task.loops(kernel.filters.direct_taps, together) as first,
    ):
        totals = {tap: task.variable(task.vector, 0) for tap in product(*map(range, together))}
        with (
            each_live_row(task, kernel, place, first, together) as (row, *_),
            task.loop(0, place.cells[-1], run) as start,
        ):
            lookahead.take_turn()
            # Neighbouring cells share their loads.
            loads = {
                side: _loads(
                    task, _slots(side, dot([*row, start], side.cell_strides) + side.met_by(first) + channel, position)
                )
                for side in (inputs, outputs)
            }
            for cell, (tap, total) in product(range(run), totals.items()):
                source, gradient = (
                    load(cell * side.cell_strides[-1] + side.apart(tap)) for side, load in loads.items()
                )
                total.set(task.multiply_add(source, gradient, total.get()))
        corner = task.offset(sums, _weight_offset(kernel, channels.start + channel, position, first))
        places = (task.offset(corner, _weight_offset(kernel, 0, 0, [*tap])) for tap in totals)
        add_to_share(task, [(total.get(), at) for total, at in zip(totals.values(), places, strict=True)], has_sums)


def _loads(task: Task, pointer: Register) -> Callable[[Index], Register]:
    """Each vector is loaded once, when it is first needed."""
    return cache(lambda offset: task.load(task.vector, task.offset(pointer, offset)))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def generate_pool(task: Task, kernel: Pool) -> None:
    inputs, outputs = make_sides(task, kernel, gradient=False)
    winners = Side(task, kernel, inputs=kernel.gradient).with_own_memory()
    place, channels = _locate(task, kernel, task.index)
    tap_strides = dense_strides(kernel.filters.taps)

    def as_winner(tap: Index) -> Register:
        return task.splat(task.convert("sitofp", task.coerce(INDEX, tap), FLOAT))

    def find_largest(run: _Run) -> None:
        largest, best = run.variables(-math.inf), run.variables(0)
        for cell, winner in enumerate(best):
            # It stands if all numbers are minus infinity, and must not lie in the padding.
            winner.set(as_winner(dot(_first_taps_inside(task, kernel, place, run.cell, cell), tap_strides)))
        with run.taps() as row:
            for taps, meets in row:
                tap = as_winner(dot(taps, tap_strides))
                for cell, (value, winner) in enumerate(zip(largest, best, strict=True)):
                    # As in PyTorch, the first of equal numbers wins, and the last NaN.
                    number = meets(inputs, cell)
                    wins = (number > value.get()) | task.assign(
                        task.vector.of("i1"), f"fcmp uno {number}, {number.name}"
                    )
                    value.set(task.select(wins, number, value.get()))
                    winner.set(task.select(wins, tap, winner.get()))
        run.store(outputs, largest)
        if kernel.winners:
            run.store(winners, best)

    def route_gradient(run: _Run) -> None:
        sums = run.variables(0)
        with run.taps() as row:
            for taps, meets in row:
                # A transposed window has its taps in reverse.
                tap = as_winner(math.prod(kernel.filters.taps) - 1 - dot(taps, tap_strides))
                for cell, total in enumerate(sums):
                    won = task.compare("eq", meets(winners, cell), tap)
                    total.set(total.get() + task.select(won, meets(inputs, cell), 0))
        run.store(outputs, sums)

    inputs.load(kernel.prologue, place, channels, padding=0 if kernel.gradient else -math.inf)
    if kernel.gradient:
        winners.load(kernel.winners, place, channels)
    _each_run(task, kernel, place, channels, route_gradient if kernel.gradient else find_largest)
    outputs.run(kernel.epilogue, place, channels, parts_of(kernel, place))
    if not kernel.gradient:
        winners.run(kernel.winners, place, channels)


def _first_taps_inside(task: Task, kernel: Pool, place: Place, run: list[Index], cell: int) -> list[Index]:
    taps: list[Index] = []
    for cut, first, index in zip(kernel.cuts, place.first_cells[1:], [*run[1:-1], run[-1] + cell], strict=True):
        axis = cut.axis
        outside = task.maximum(axis.padding - (first + index) * axis.stride, 0) if axis.padding else 0
        taps.append((outside + (axis.dilation - 1)) // axis.dilation)
    return taps
