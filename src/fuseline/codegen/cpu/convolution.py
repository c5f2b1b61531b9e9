"""The two dense convolutions: correlation and its weight gradient.

Each stages a box through its prologue, transforms the Winograd axes, and runs one matrix product for each
position of the transformed tile. Direct axes keep their taps inside that product, so a direct convolution
is the case with one position and no transforms.
"""

from itertools import product
from math import prod

from fuseline.codegen.cpu.boxes import Channels, Place, channel_block, locate_box, parts_of
from fuseline.codegen.cpu.code import dot, unravel
from fuseline.codegen.cpu.coming_weights import ComingWeights
from fuseline.codegen.cpu.flat_outputs import equal_where_flat
from fuseline.codegen.cpu.gradient_boxes import StagedBox, add_to_share, stage_each_box
from fuseline.codegen.cpu.lookahead import Lookahead, turns_in
from fuseline.codegen.cpu.product import UNROLL, RegisterTile, TileOfPairedRows, TileOfPairedTerms, grid_offsets
from fuseline.codegen.cpu.staging import Side, make_sides
from fuseline.codegen.cpu.taps import each_live_row, each_tap
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import input_matrices, output_matrices
from fuseline.ir.kernels import Correlate, CorrelateGradient
from fuseline.ir.layout import LINE_FLOATS, ceil_divide


def generate_correlate(task: Task, kernel: Correlate) -> None:
    schedule = kernel.schedule
    inputs, outputs = make_sides(task, kernel, gradient=False)
    # Neighbouring tasks share a block of weights, which is what a large layer cannot keep in cache.
    boxes = task.tasks // kernel.output_blocks
    place = locate_box(task, kernel, task.index % boxes)
    filters = kernel.filters
    results = channel_block(task, task.index // boxes, schedule.output_block, filters.output_channels, filters.groups)
    sources = channel_block(task, results.group, filters.input_channels, filters.input_channels, filters.groups)

    # A transformed box is searched for flat windows, whose padding counts whether or not a product meets it.
    skipping = () if inputs.transformed else schedule.rows[1:][: _looped_axes(kernel)]
    inputs.load(kernel.prologue, place, sources, skipping=skipping)
    upcoming = [
        outputs.upcoming(kernel.epilogue, place, results),
        inputs.upcoming(
            kernel.prologue, locate_box(task, kernel, (task.index + 1) % boxes), sources, task.takes_next()
        ),
    ]
    lookahead = Lookahead(task, kernel, upcoming, _correlation_turns(kernel))
    with equal_where_flat(kernel, inputs, outputs, place, results):
        inputs.transform(input_matrices(kernel), place, sources, to_slots=True)
        _correlate(task, kernel, inputs, outputs, place, results, lookahead)
    outputs.run(kernel.epilogue, place, results, parts_of(kernel, place))


def _correlation_turns(kernel: Correlate) -> int:
    schedule, filters = kernel.schedule, kernel.filters
    tiles = prod(map(ceil_divide, schedule.box, schedule.rows)) * ceil_divide(schedule.output_block, filters.columns)
    return tiles * prod(filters.direct_taps) * ceil_divide(filters.input_channels, kernel.lanes)


def _correlate(
    task: Task, kernel: Correlate, inputs: Side, outputs: Side, place: Place, results: Channels, lookahead: Lookahead
) -> None:
    schedule, filters, lanes = kernel.schedule, kernel.filters, task.lanes
    tile_stride, position_stride, *tap_strides, _, _ = filters.strides
    spreads = [axis.phases for axis in kernel.cuts]
    source_strides, result_strides = inputs.slot_layout.strides[1:], outputs.slot_layout.strides[1:]
    source_vector, vector_stride = inputs.slot_layout.vector_stride, outputs.slot_layout.vector_stride
    looped, coming = _looped_axes(kernel), ComingWeights(task, kernel, results)
    with (
        task.loop(0, prod(filters.points)) as position,
        task.loop(0, results.count, filters.columns) as column,
        coming.during(position, column),
        task.loops(spreads) as phases,
    ):
        corner = results.column_tile(filters, column) * tile_stride + position * position_stride
        weights, source = task.offset(task.argument(0), corner), task.offset(inputs.slots, position * lanes)
        result = position * lanes + column // lanes * vector_stride + dot(phases, result_strides)
        with task.loops(place.cells, schedule.rows) as cell:
            shape = grid_offsets(schedule.rows, inputs.cell_strides), grid_offsets([schedule.vectors], [lanes])
            tile = TileOfPairedTerms(task, *shape, filters.columns) if schedule.paired else RegisterTile(task, *shape)
            with each_tap(task, kernel.cuts[:looped], phases[:looped], place.tile_at(cell, schedule.rows)) as (
                taps,
                places,
            ):
                left = task.offset(source, dot(cell, inputs.cell_strides) + dot(places, source_strides[:looped]))
                right = task.offset(weights, dot(taps, tap_strides[:looped]))
                for tap, met in kernel.cuts[-1].phase_taps(0) if looped < len(kernel.cuts) else [(0, 0)]:
                    operands = task.offset(left, met * source_strides[-1]), task.offset(right, tap * tap_strides[-1])
                    tile.sum_channels(filters, *operands, source_vector, lookahead.take_turn, coming.keep_up_with)
            destination = task.offset(outputs.slots, result + dot(cell, outputs.cell_strides))
            rows = grid_offsets(schedule.rows, outputs.cell_strides)
            for value, address in tile.results(destination, rows, grid_offsets([schedule.vectors], [vector_stride])):
                task.store(value, address)
    outputs.transform(output_matrices(kernel), place, results, to_slots=False)


def _looped_axes(kernel: Correlate) -> int:
    """With very few channels, a loop over the taps along the width would cost as much as their products."""
    return len(kernel.cuts) - (kernel.filters.input_channels <= UNROLL and kernel.cuts[-1].phases == 1)


def generate_gradient(task: Task, kernel: CorrelateGradient, whole: Correlate | None) -> None:
    """`whole` is the correlation that it is a part of, if any."""
    filters, schedule = kernel.filters, kernel.schedule
    inputs, outputs = make_sides(task, kernel, gradient=True)
    share, input_block, output_block = unravel(task.index, [kernel.input_blocks, kernel.output_blocks])
    results = channel_block(task, output_block, schedule.output_block, filters.output_channels, filters.groups)
    input_block = results.group * kernel.input_blocks + input_block
    sources = channel_block(task, input_block, schedule.input_block, filters.input_channels, filters.groups)
    tiles = prod(map(ceil_divide, (*filters.direct_taps, schedule.input_block), schedule.rows))
    turns = tiles * ceil_divide(schedule.output_block, filters.columns) * turns_in(schedule.box)

    def multiply(box: StagedBox) -> None:
        _sum_cells(kernel, inputs, outputs, sources, results, box)
        if whole:
            _correlate(task, whole, inputs, outputs, box.place, results, box.lookahead)

    turns += _correlation_turns(whole) if whole else 0
    stage_each_box(kernel, whole, share, ((inputs, sources), (outputs, results)), turns, multiply)


def _sum_cells(
    kernel: CorrelateGradient, inputs: Side, outputs: Side, sources: Channels, results: Channels, box: StagedBox
) -> None:
    task, (place, sums, has_sums, lookahead) = inputs.task, box
    schedule, filters, lanes = kernel.schedule, kernel.filters, task.lanes
    tile_stride, position_stride, *row_strides, _ = filters.strides
    source_vector, result_vector = inputs.slot_layout.vector_stride, outputs.slot_layout.vector_stride
    with (
        task.loop(0, prod(filters.points)) as position,
        task.loop(0, results.count, filters.columns) as column,
        task.loops([*filters.direct_taps, sources.count], schedule.rows) as (*taps, channel),
    ):
        source = position * lanes + inputs.met_by(taps) + channel // lanes * source_vector + channel % lanes
        left = task.offset(inputs.slots, source)
        right = task.offset(outputs.slots, position * lanes + outputs.met_by(taps) + column // lanes * result_vector)
        rows = [inputs.apart(tap) + row for *tap, row in product(*map(range, schedule.rows))]
        kind = TileOfPairedRows if schedule.paired else RegisterTile
        tile = kind(task, rows, grid_offsets([schedule.vectors], [result_vector]))
        corner = results.column_tile(filters, column) * tile_stride + position * position_stride
        destination = task.offset(sums, corner + dot([*taps, sources.start_in_group + channel], row_strides))
        rows = grid_offsets(schedule.rows, row_strides)
        for row in rows:
            for offset in range(0, filters.columns, LINE_FLOATS):
                task.prefetch(task.offset(destination, row + offset), level=1)
        with (
            each_live_row(task, kernel, place, taps, schedule.rows[:-1]) as (line, start, stop),
            lookahead.along_row(start, stop) as last,
        ):
            cell = [*line, last]
            tile.accumulate(
                task.offset(left, dot(cell, inputs.cell_strides)), task.offset(right, dot(cell, outputs.cell_strides))
            )
        finished = list(tile.results(destination, rows, grid_offsets([schedule.vectors], [lanes])))
        add_to_share(task, finished, has_sums)
