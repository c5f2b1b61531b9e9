"""Counts the work of a convolution under a schedule, packing or unpacking its weights included."""

from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from math import gcd, prod
from operator import add
from typing import NamedTuple

from fuseline.ir.dead_taps import correlation_share, gradient_share, read_share
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, round_up
from fuseline.ir.terms import Shape
from fuseline.ir.tiling import IS_WIDTH, Convolution, Cut, Schedule, cuts
from fuseline.perf.machine import Machine
from fuseline.perf.register_tiles import expansion_beside, gradient_beside
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE, Work, transposed_numbers

# Two pipelines of four cycles each need eight independent sums, and some more to ride out a cache miss, which
# wider vectors meet more often. By lanes.
SUMS_IN_FLIGHT = {16: 14, 8: 10, 4: 10}
# Vector instructions that a typical prologue or epilogue spends on a vector.
BODY_INSTRUCTIONS = 6
# Two shuffles and an addition join the even and the odd terms of a paired tile's sum.
PARTING_INSTRUCTIONS = 3
# What the shared cache delivers in the time of a multiply-add. A product waits for whatever more it streams.
HIDDEN_BYTES = 6
# A share adds this many boxes at most in float32, which keeps its rounding error near 1e-6.
BOXES_PER_SHARE = 128
# Spare shares end where their sums reach this part of the fields, or where each thread has so many tasks.
SUMS_SHARE, TASKS_PER_THREAD = 1 / 16, 8


class _Census(NamedTuple):
    """What both convolutions count. Totals are over all boxes, halos included."""

    axes: tuple[Cut, ...]
    boxes: int
    cells: int
    positions: int
    taps: int
    input_voxels: int
    input_slots: int
    output_voxels: int
    output_slots: int
    input_passes: int
    """Vectors that one tile's transform moves."""
    output_passes: int
    filter_passes: int
    full_box: float
    """The part of each total that falls to one full box."""
    rows: float
    """Rows of voxels staged."""


def _census(convolution: Convolution, batch: int, schedule: Schedule) -> _Census:
    return _census_of_box(convolution, batch, schedule.tile, schedule.box)


# A search tries each box with many register tiles and channel blocks.
@lru_cache(maxsize=256)
def _census_of_box(convolution: Convolution, batch: int, tile: Shape, box: Shape) -> _Census:
    boxes = ceil_divide(batch, box[0])
    cells = input_voxels = input_slots = output_voxels = output_slots = batch
    positions = taps = 1
    axes = cuts(convolution, tile)
    full_box = min(box[0], batch)
    for axis, size in zip(axes, box[1:], strict=True):
        pieces = ceil_divide(axis.cells, size)
        staged = axis.cells * axis.inputs_per_cell + pieces * (axis.span - axis.inputs_per_cell)
        rows = input_voxels * pieces
        boxes *= pieces
        cells *= axis.cells
        positions *= axis.points
        taps *= axis.taps
        input_voxels *= staged
        input_slots *= axis.cells if axis.tile > 1 else staged
        output_voxels *= axis.cells * axis.outputs_per_cell
        output_slots *= axis.cells * axis.phases
        full_box *= min(size, axis.cells)
    passes = []
    for small in ([a.span for a in axes], [a.outputs_per_cell for a in axes], [a.axis.taps for a in axes]):
        moved, size = 0, positions
        for axis, narrow in zip(axes, small, strict=True):
            if axis.tile > 1:
                moved += size + size // axis.points * narrow
                size = size // axis.points * narrow
        passes.append(moved)
    totals = (boxes, cells, positions, taps, input_voxels, input_slots, output_voxels, output_slots)
    return _Census(axes, *totals, passes[0], passes[1], passes[2], full_box / cells, rows)


def _issue_slots(sums: int, loads: int, lanes: int) -> int:
    """One step of a register tile is bound by its multiply-adds, its loads or their latency."""
    # With one column every multiply-add has its own load, and the two compete for the front end.
    return max(sums + loads // 4, loads + loads // 4, SUMS_IN_FLIGHT[lanes])


def _step(schedule: Schedule, gradient: bool, lanes: int) -> tuple[float, float]:
    """The issue slots and the crowded loads of a register tile, for each term of its sums."""
    rows, vectors, terms = prod(schedule.rows), schedule.vectors, 1
    sums, loads = rows * vectors, rows + vectors
    if schedule.paired and gradient:
        loads = rows // 2 + 2 * vectors
    elif schedule.paired:
        sums, loads, terms = 2 * (sums + vectors), loads + vectors, 2
    slots = _issue_slots(sums, loads, lanes)
    return slots / terms, max(0, loads - sums / 2) / terms


def overflow(size: float, capacity: int) -> float:
    """The part of a working set that misses. Misses begin before the cache is full, as sets fill unevenly."""
    part = (size / capacity - 0.6) / 0.8
    return 0.0 if part < 0 else 1.0 if part > 1 else part


def _spill(size: float, machine: Machine) -> float:
    """As `overflow`, but it goes on rising: what is many times too large also misses the shared cache."""
    return sum(takewhile(bool, (overflow(size, machine.level2_bytes << doublings) for doublings in range(8))))


def _fetched(block: int, blocks: int) -> float:
    """Bytes fetched for each byte of a block of channels: prefetchers bring the next line along."""
    return 1 + LINE_FLOATS / block if blocks > 1 else 1


@lru_cache(maxsize=256)
def field_bytes(convolution: Convolution, batch: int) -> tuple[int, int]:
    inputs = prod(axis.inputs for axis in convolution.axes) * convolution.input_channels
    outputs = prod(axis.outputs for axis in convolution.axes) * convolution.output_channels
    return FLOAT_BYTES * batch * inputs, FLOAT_BYTES * batch * outputs


def convolution_work(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine
) -> Work:
    if convolution.planar:
        return _planar_work(convolution, batch, schedule, machine)
    count = _channelwise_work if convolution.channelwise else _dense_work
    if convolution.with_gradient:
        # Each half has the cache less the other's weights or sums.
        census, group = _census(convolution, batch, schedule), convolution.one_group
        taken = FLOAT_BYTES * census.positions * census.taps * schedule.output_block
        taken *= 1 if convolution.channelwise else group.input_channels
        cramped = replace(machine, level2_bytes=max(machine.level2_bytes - taken, machine.level2_bytes // 2))
        summing = count(convolution, batch, True, gradient_beside(convolution, schedule, machine.target), cramped)
        work = Work(*map(add, count(convolution, batch, False, schedule, cramped), summing))
        work = work._replace(tasks=summing.tasks)
    else:
        work = count(convolution, batch, gradient, schedule, machine)
    if convolution.expanded_from:
        work = Work(*map(add, work, _expansion_work(convolution, batch, schedule, machine)))
    if not any(convolution.steps_in_planes):
        return work
    gathered, wasted = _in_planes(convolution, batch, gradient, schedule, machine.target.lanes)
    return work._replace(converted_numbers=gathered, memory_bytes=work.memory_bytes + wasted)


def _in_planes(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, lanes: int
) -> tuple[float, float]:
    """What its fields in planes cost: in gathered numbers, and in the bytes of a line more for each piece of a row."""
    census, group = _census(convolution, batch, schedule), convolution.one_group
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


def _dense_work(convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine) -> Work:
    groups, group = convolution.groups, convolution.one_group
    if gradient:
        shares = gradient_shares(convolution, batch, schedule, machine.threads)
        work = _gradient_work(group, batch, schedule, machine, shares, stages=not convolution.with_gradient)
    else:
        work = _correlate_work(group, batch, schedule, machine)
    if (width := cuts(convolution, schedule.tile)[-1]).input_grids and schedule.box[-1] < width.cells:
        # A row of one sub-grid is voxels that lie apart.
        work = work._replace(memory_bytes=work.memory_bytes * _fetched(group.input_channels, 2))
    if groups == 1:
        return work
    work = Work(*(amount * groups for amount in work))._replace(launches=work.launches)
    return work._replace(memory_bytes=work.memory_bytes * _fetched(group.input_channels, groups))


def _channelwise_work(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine
) -> Work:
    census, lanes = _census(convolution, batch, schedule), machine.target.lanes
    vectors = ceil_divide(convolution.output_channels, lanes)
    blocks = ceil_divide(convolution.output_channels, schedule.output_block)
    last = census.axes[-1]
    live = 1 if convolution.pooling else prod(correlation_share(axis, 1) for axis in census.axes[:-1])
    runs = live * (census.cells // last.cells) * ceil_divide(last.cells, schedule.rows[-1]) * vectors * census.positions
    stages = not (gradient and convolution.with_gradient)
    staged = (stages * census.input_voxels + census.output_voxels) * vectors
    slots = (stages * census.input_slots + census.output_slots) * census.positions * vectors * (census.positions > 1)
    transformed = stages * census.input_slots * census.input_passes + census.output_slots * census.output_passes
    written, (input_bytes, output_bytes) = (staged + slots) * lanes * FLOAT_BYTES, field_bytes(convolution, batch)
    reads = stages and not convolution.expanded_from
    # The slots of a Winograd box are written over its voxels.
    scratch = (slots or staged) * lanes * FLOAT_BYTES * census.full_box / blocks
    return Work(
        multiply_adds=runs * census.taps * max(schedule.rows[-1], 4),
        tile_vectors=census.boxes * census.taps * vectors + slots,
        transform_vectors=transformed * vectors,
        loops=runs * census.taps / last.taps + 2 * census.rows * ceil_divide(vectors, 4) + census.boxes * vectors,
        pointwise_vectors=staged * BODY_INSTRUCTIONS,
        gathered_numbers=convolution.weights,
        level2_bytes=2 * written * overflow(scratch, machine.level1_bytes),
        streamed_bytes=reads * max(0, census.input_voxels * convolution.input_channels * FLOAT_BYTES - input_bytes),
        spilled_bytes=2 * written * _spill(scratch * (1 if slots else 2), machine),
        memory_bytes=(reads * input_bytes + stages * output_bytes) * _fetched(schedule.output_block, blocks),
        tasks=(gradient_shares(convolution, batch, schedule, machine.threads) if gradient else census.boxes) * blocks,
        launches=2,
    )


def _expansion_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    """Neighbouring boxes each work out the voxels that they share."""
    census, lanes = _census(convolution, batch, schedule), machine.target.lanes
    own, channels = expansion_beside(convolution, schedule, machine.target), convolution.expanded_from
    pieces = list(map(ceil_divide, (axis.cells for axis in census.axes), schedule.box[1:]))
    *outer, width = (
        a.axis.inputs + (n - 1) * max(0, a.span - a.inputs_per_cell) for a, n in zip(census.axes, pieces, strict=True)
    )
    rows, blocks = batch * prod(outer) * pieces[-1], ceil_divide(convolution.output_channels, schedule.output_block)
    runs = ceil_divide(ceil_divide(width, pieces[-1]), own.rows[-1])
    tiles = rows * runs * ceil_divide(convolution.output_channels, own.vectors * lanes)
    staged = batch * prod(outer) * width * blocks * ceil_divide(channels, lanes)
    (slots, crowded), sums = _step(own, False, lanes), tiles * own.rows[-1] * own.vectors
    return Work(
        multiply_adds=tiles * channels * slots,
        crowded_loads=tiles * channels * crowded,
        tile_vectors=sums,
        loops=tiles * (1 + ceil_divide(channels, lanes)) + rows * blocks,
        pointwise_vectors=staged * BODY_INSTRUCTIONS,
        gathered_numbers=TRANSPOSED_SHARE * channels * convolution.output_channels,
        level2_bytes=2 * (staged + sums) * lanes * FLOAT_BYTES,
        filter_bytes=FLOAT_BYTES * channels * convolution.output_channels,
        memory_bytes=FLOAT_BYTES * batch * channels * prod(axis.inputs for axis in convolution.axes),
        launches=1,
    )


def _planar_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    census, lanes = _census(convolution, batch, schedule), machine.target.lanes
    (*outer, width), inputs, outputs = census.axes, convolution.input_channels, convolution.output_channels
    tiles, vectors = (
        census.cells // width.cells * ceil_divide(width.cells, schedule.rows[-1]),
        schedule.rows[-1] // lanes,
    )
    steps = tiles * census.taps * inputs * prod(correlation_share(axis, 1) for axis in outer)
    rows = 1 if convolution.channelwise else outputs
    staged, (input_bytes, output_bytes) = (
        census.input_voxels * inputs + census.output_voxels * outputs,
        field_bytes(convolution, batch),
    )
    written, scratch = FLOAT_BYTES * staged, FLOAT_BYTES * staged * census.full_box
    return Work(
        # Most of its loads straddle two cache lines.
        multiply_adds=steps * max(_issue_slots(rows * vectors, rows + vectors, lanes), 2 * vectors + rows),
        tile_vectors=tiles * outputs * vectors,
        loops=steps / width.taps + 3 * census.rows * (inputs + outputs),
        pointwise_vectors=staged / lanes * BODY_INSTRUCTIONS,
        gathered_numbers=census.taps * inputs * lanes,
        level2_bytes=2 * written * overflow(scratch, machine.level1_bytes),
        streamed_bytes=max(0, census.input_voxels * inputs * FLOAT_BYTES - input_bytes),
        spilled_bytes=2 * written * _spill(2 * scratch, machine),
        memory_bytes=(input_bytes + output_bytes)
        * _fetched(schedule.box[-1], ceil_divide(width.cells, schedule.box[-1])),
        tasks=census.boxes,
        launches=2,
    )


def convolution_flops(convolution: Convolution, batch: int, schedule: Schedule) -> float:
    """The products but those of dead taps, and the transforms at about a multiply-add for each number they move."""
    census = _census(convolution, batch, schedule)
    inputs, outputs = convolution.input_channels, convolution.output_channels
    both = 1 + convolution.with_gradient
    transformed = census.input_slots * inputs * census.input_passes
    transformed += both * census.cells * outputs * census.output_passes
    pairs = convolution.weights // prod(axis.taps for axis in convolution.axes)
    live = 1 if convolution.pooling else prod(correlation_share(axis, 1) for axis in census.axes)
    expanded = convolution.expanded_from * field_bytes(convolution, batch)[0] / FLOAT_BYTES
    return 2 * (both * live * census.cells * census.positions * census.taps * pairs + transformed + expanded)


def _correlate_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    census, lanes = _census(convolution, batch, schedule), machine.target.lanes
    axes, channels = census.axes, convolution.input_channels
    vector_bytes = lanes * FLOAT_BYTES
    blocks = ceil_divide(convolution.output_channels, schedule.output_block)
    column_tiles = ceil_divide(convolution.output_channels, schedule.vectors * lanes)
    input_vectors, output_vectors = ceil_divide(channels, lanes), column_tiles * schedule.vectors
    row_tiles = prod(map(ceil_divide, (batch, *(axis.cells for axis in axes)), schedule.rows))
    tiles, rows = row_tiles * column_tiles * census.positions, prod(schedule.rows)
    phases = census.output_slots // census.cells

    read = prod(map(read_share, axes, schedule.rows[1:], IS_WIDTH)) if census.positions == 1 else 1
    staged_in, staged_out = read * census.input_voxels * input_vectors, census.output_voxels * output_vectors
    left = read * census.input_slots * census.positions * input_vectors * vector_bytes
    result = census.output_slots * census.positions * output_vectors * vector_bytes
    weight_slice = census.taps * channels * schedule.vectors * vector_bytes
    weights = weight_slice * column_tiles * census.positions
    left_slice = left * census.full_box / census.positions
    level1_misses = overflow(weight_slice / phases + left_slice, machine.level1_bytes)
    written = left * blocks + result
    scratch = (left + result / blocks) * census.full_box
    if census.positions > 1:
        written += (staged_in * blocks + staged_out) * vector_bytes
    if census.positions > 1 and phases == 1:
        scratch = (max(left, result / blocks) + max(staged_in, staged_out / blocks) * vector_bytes) * census.full_box
    input_bytes, output_bytes = field_bytes(convolution, batch)
    streamed = (input_bytes + output_bytes / blocks) * census.full_box
    live = prod(map(correlation_share, axes, schedule.rows[1:]))
    reread_weights = live * weight_slice * tiles * overflow(weight_slice / phases, machine.level1_bytes)
    steps, (slots, crowded) = live * tiles * census.taps * channels, _step(schedule, False, lanes)
    sums = tiles * phases * rows * schedule.vectors
    far_weights = weights * census.boxes * overflow(weights / blocks + scratch + streamed, machine.level2_bytes)
    return Work(
        multiply_adds=steps * slots + PARTING_INSTRUCTIONS * sums * schedule.paired,
        crowded_loads=steps * crowded,
        tile_vectors=sums,
        loops=tiles * (phases + live * census.taps * input_vectors)
        + census.rows * blocks * ceil_divide(input_vectors, 4),
        transform_vectors=census.input_slots * input_vectors * blocks * census.input_passes
        + census.output_slots * output_vectors * census.output_passes
        + census.taps * channels * output_vectors * census.filter_passes,
        pointwise_vectors=(staged_in * blocks + staged_out) * BODY_INSTRUCTIONS,
        gathered_numbers=TRANSPOSED_SHARE * prod(axis.axis.taps for axis in axes) * channels * output_vectors * lanes,
        level2_bytes=2 * written + weights * census.boxes + reread_weights + left * column_tiles * level1_misses,
        streamed_bytes=far_weights
        + reread_weights * overflow(weight_slice + left_slice, machine.level2_bytes)
        + max(0, read * census.input_voxels * channels * FLOAT_BYTES - input_bytes) * blocks,
        spilled_bytes=2 * written * _spill(scratch + streamed + min(weights / blocks, scratch), machine)
        + left * column_tiles * overflow(weight_slice + left_slice, machine.level2_bytes)
        + max(0, far_weights - HIDDEN_BYTES * steps * slots),
        filter_bytes=weights,
        memory_bytes=input_bytes * blocks + output_bytes * _fetched(schedule.output_block, blocks),
        tasks=census.boxes * blocks,
        launches=2,
    )


def gradient_shares(convolution: Convolution, batch: int, schedule: Schedule, threads: int) -> int:
    """Into how many runs of boxes a weight gradient is cut, so that all threads get equal work.

    Where its sums are small beside its fields there are more, which a fast core can take over from a slow one.
    """
    census, group = _census(convolution, batch, schedule), convolution.one_group
    blocks = convolution.groups * ceil_divide(group.output_channels, schedule.output_block)
    blocks *= 1 if convolution.channelwise else ceil_divide(group.input_channels, schedule.input_block)
    pairs = convolution.weights // prod(axis.taps for axis in convolution.axes)
    affordable = (
        sum(field_bytes(convolution, batch)) * SUMS_SHARE / (FLOAT_BYTES * pairs * census.positions * census.taps)
    )
    even = threads // gcd(threads, blocks)
    spare = min(int(affordable), TASKS_PER_THREAD * threads // blocks * (threads > 1)) // even * even
    return min(census.boxes, max(spare, round_up(ceil_divide(census.boxes, BOXES_PER_SHARE), even)))


def _gradient_work(
    convolution: Convolution, batch: int, schedule: Schedule, machine: Machine, shares: int, stages: bool
) -> Work:
    """Unless it `stages` its inputs, a correlation has. That one's epilogue mostly reads the other side too."""
    census, lanes = _census(convolution, batch, schedule), machine.target.lanes
    axes, channels = census.axes, convolution.input_channels
    vector_bytes = lanes * FLOAT_BYTES
    input_blocks = ceil_divide(channels, schedule.input_block)
    output_blocks = ceil_divide(convolution.output_channels, schedule.output_block)
    blocks = input_blocks * output_blocks
    stagings = output_blocks * stages
    column_tiles = ceil_divide(convolution.output_channels, schedule.vectors * lanes)
    input_vectors, output_vectors = ceil_divide(channels, lanes), column_tiles * schedule.vectors
    row_tiles = prod(map(ceil_divide, (*(axis.taps for axis in axes), channels), schedule.rows))
    tiles, rows = row_tiles * column_tiles * census.positions, prod(schedule.rows)

    staged_in, staged_out = census.input_voxels * input_vectors, census.output_voxels * output_vectors
    left = census.input_slots * census.positions * input_vectors * vector_bytes
    right = census.cells * census.positions * output_vectors * vector_bytes
    sums = tiles * rows * schedule.vectors * vector_bytes
    slices = (left / input_blocks + right / column_tiles) * census.full_box / census.positions
    written = left * stagings + right * input_blocks
    scratch = (left / input_blocks + right / output_blocks) * census.full_box
    if census.positions > 1:
        written += (staged_in * stagings + staged_out * input_blocks) * vector_bytes
        scratch += staged_out * vector_bytes / output_blocks * census.full_box
    input_bytes, output_bytes = field_bytes(convolution, batch)
    streamed = (input_bytes / input_blocks + output_bytes / output_blocks) * census.full_box
    lines_per_step = prod(schedule.rows[:-1]) + schedule.vectors
    live = prod(map(gradient_share, axes, schedule.rows, IS_WIDTH))
    # Register tiles share a column of the outputs, and in turn each vector of the input channels.
    in_use = (left / input_vectors + right / column_tiles) * census.full_box / census.positions
    reread = live * tiles * census.cells * lines_per_step * vector_bytes * overflow(in_use, machine.level1_bytes)
    reread += left * column_tiles * overflow(slices, machine.level1_bytes)
    inner = next((min(n, a.cells) for n, a in zip(schedule.box[:0:-1], axes[::-1], strict=True) if n > 1), 1)
    steps, (slots, crowded) = live * tiles * census.cells, _step(schedule, True, lanes)
    far_sums = 2 * sums * census.boxes * overflow(sums / blocks + scratch + streamed, machine.level2_bytes)
    return Work(
        multiply_adds=steps * slots + tiles * census.boxes * rows * schedule.vectors * schedule.paired,
        crowded_loads=steps * crowded,
        tile_vectors=2 * tiles * census.boxes * rows * schedule.vectors,
        loops=tiles * (census.boxes + census.cells / inner) + census.rows * (input_blocks + stagings),
        transform_vectors=census.input_slots * input_vectors * stagings * census.input_passes
        + census.cells * output_vectors * input_blocks * census.output_passes
        + census.taps * channels * output_vectors * census.filter_passes,
        pointwise_vectors=(staged_in * stagings + staged_out * input_blocks) * BODY_INSTRUCTIONS,
        gathered_numbers=TRANSPOSED_SHARE * prod(axis.axis.taps for axis in axes) * channels * output_vectors * lanes,
        level2_bytes=2 * written + 2 * sums * census.boxes + reread,
        streamed_bytes=far_sums + max(0, census.input_voxels * channels * FLOAT_BYTES - input_bytes) * stagings,
        spilled_bytes=2 * written * _spill(scratch + streamed + min(sums / blocks, scratch), machine)
        + reread * overflow(slices, machine.level2_bytes)
        + max(0, far_sums - HIDDEN_BYTES * steps * slots),
        filter_bytes=sums * shares,
        memory_bytes=input_bytes * stagings * _fetched(schedule.input_block, input_blocks)
        + output_bytes * input_blocks * stages * _fetched(schedule.output_block, output_blocks),
        tasks=shares * blocks,
        launches=2,
    )
