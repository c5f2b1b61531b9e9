"""Counts the work of a convolution under a schedule, packing or unpacking its weights included."""

from dataclasses import replace
from math import prod
from operator import add

from fuseline.ir.dead_taps import correlation_share
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, round_up
from fuseline.ir.tiling import Convolution, Schedule
from fuseline.perf.census import (
    BODY_INSTRUCTIONS,
    census_of,
    fetched,
    field_bytes,
    halo_bytes,
    issue_slots,
    overflow,
    spill,
)
from fuseline.perf.channelwise import channelwise_work, expansion_work
from fuseline.perf.dense import dense_work
from fuseline.perf.machine import Machine
from fuseline.perf.register_tiles import gradient_beside
from fuseline.perf.work import FLOAT_BYTES, Work, transposed_numbers


def convolution_work(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine
) -> Work:
    if convolution.planar:
        return _planar_work(convolution, batch, schedule, machine)
    count = channelwise_work if convolution.channelwise else dense_work
    if convolution.with_gradient:
        # Each half has the cache less the other's weights or sums.
        census, group = census_of(convolution, batch, schedule), convolution.one_group
        taken = FLOAT_BYTES * census.positions * census.taps * schedule.output_block
        taken *= 1 if convolution.channelwise else group.input_channels
        cramped = replace(machine, level2_bytes=max(machine.level2_bytes - taken, machine.level2_bytes // 2))
        summing = count(convolution, batch, True, gradient_beside(convolution, schedule, machine.target), cramped)
        work = Work(*map(add, count(convolution, batch, False, schedule, cramped), summing))
        work = work._replace(tasks=summing.tasks)
    else:
        work = count(convolution, batch, gradient, schedule, machine)
    if convolution.expanded_from:
        work = Work(*map(add, work, expansion_work(convolution, batch, schedule, machine)))
    if not any(convolution.steps_in_planes):
        return work
    gathered, wasted = _in_planes(convolution, batch, gradient, schedule, machine.target.lanes)
    return work._replace(converted_numbers=gathered, memory_bytes=work.memory_bytes + wasted)


def _in_planes(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, lanes: int
) -> tuple[float, float]:
    """What its fields in planes cost: in gathered numbers, and in the bytes of a line more for each piece of a row."""
    census, group = census_of(convolution, batch, schedule), convolution.one_group
    width, gathered, wasted = census.axes[-1], 0.0, 0.0
    cells, pieces = min(schedule.box[-1], width.cells), ceil_divide(width.cells, schedule.box[-1])
    # Each block of one side's channels stages all of the other's.
    input_blocks = ceil_divide(group.input_channels, schedule.input_block) if gradient else 1
    output_blocks = ceil_divide(group.output_channels, schedule.output_block)
    output_rows = census.output_voxels / (width.cells * width.outputs_per_cell) * pieces
    sides = (
        (census.rows, min(width.staged(cells), width.axis.inputs), group.input_channels, output_blocks),
        (output_rows, cells * width.outputs_per_cell, group.output_channels, input_blocks),
    )
    gap = width.input_grids.step if width.input_grids else 1
    for step, (rows, voxels, channels, blocks) in zip(convolution.steps_in_planes, sides, strict=True):
        if step:
            rows *= convolution.groups * (1 if convolution.channelwise else blocks)
            gathered += rows * round_up(channels, lanes) * transposed_numbers(voxels, step * gap, lanes)
            wasted += rows * channels * LINE_FLOATS * FLOAT_BYTES * (pieces > 1)
    return gathered, wasted


def _planar_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
    (*outer, width), inputs, outputs = census.axes, convolution.input_channels, convolution.output_channels
    tiles = census.cells // width.cells * ceil_divide(width.cells, schedule.rows[-1])
    vectors, pieces = schedule.rows[-1] // lanes, ceil_divide(width.cells, schedule.box[-1])
    steps = tiles * census.taps * inputs * prod(correlation_share(axis, 1) for axis in outer)
    rows = 1 if convolution.channelwise else outputs
    staged = census.input_voxels * inputs + census.output_voxels * outputs
    input_bytes, output_bytes = field_bytes(convolution, batch)
    written, scratch = FLOAT_BYTES * staged, FLOAT_BYTES * staged * census.full_box
    return Work(
        # Most of its loads straddle two cache lines.
        multiply_adds=steps * max(issue_slots(rows * vectors, rows + vectors, lanes), 2 * vectors + rows),
        tile_vectors=tiles * outputs * vectors,
        loops=steps / width.taps + 3 * census.rows * (inputs + outputs),
        pointwise_vectors=staged / lanes * BODY_INSTRUCTIONS,
        gathered_numbers=census.taps * inputs * lanes,
        level2_bytes=2 * written * overflow(scratch, machine.level1_bytes),
        streamed_bytes=halo_bytes(census.input_voxels, inputs, input_bytes),
        spilled_bytes=2 * written * spill(2 * scratch, machine),
        memory_bytes=(input_bytes + output_bytes) * fetched(schedule.box[-1], pieces),
        tasks=census.boxes,
        launches=2,
    )


def convolution_flops(convolution: Convolution, batch: int, schedule: Schedule) -> float:
    """The products but those of dead taps, and the transforms at about a multiply-add for each number they move."""
    census = census_of(convolution, batch, schedule)
    inputs, outputs = convolution.input_channels, convolution.output_channels
    both = 1 + convolution.with_gradient
    transformed = census.input_slots * inputs * census.input_passes
    transformed += both * census.cells * outputs * census.output_passes
    live = 1 if convolution.pooling else prod(correlation_share(axis, 1) for axis in census.axes)
    expanded = convolution.expanded_from * field_bytes(convolution, batch)[0] / FLOAT_BYTES
    products = both * live * census.cells * census.positions * census.taps * convolution.channel_pairs
    return 2 * (products + transformed + expanded)
