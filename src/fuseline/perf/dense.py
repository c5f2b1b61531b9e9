"""Counts the work of a dense or grouped convolution, and of its weight gradient."""

from math import prod

from fuseline.ir.dead_taps import correlation_share, gradient_share, read_share
from fuseline.ir.layout import ceil_divide
from fuseline.ir.tiling import IS_WIDTH, Convolution, Schedule, cuts
from fuseline.perf.census import (
    BODY_INSTRUCTIONS,
    census_of,
    fetched,
    field_bytes,
    gradient_shares,
    overflow,
    spill,
    tile_step,
)
from fuseline.perf.machine import Machine
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE, Work

# Two shuffles and an addition join the even and the odd terms of a paired tile's sum.
PARTING_INSTRUCTIONS = 3
# What the shared cache delivers in the time of a multiply-add. A product waits for whatever more it streams.
HIDDEN_BYTES = 6


def dense_work(convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine) -> Work:
    groups, group = convolution.groups, convolution.one_group
    if gradient:
        shares = gradient_shares(convolution, batch, schedule, machine.threads)
        work = _gradient_work(group, batch, schedule, machine, shares, stages=not convolution.with_gradient)
    else:
        work = _correlate_work(group, batch, schedule, machine)
    if (width := cuts(convolution, schedule.tile)[-1]).input_grids and schedule.box[-1] < width.cells:
        # A row of one sub-grid is voxels that lie apart.
        work = work._replace(memory_bytes=work.memory_bytes * fetched(group.input_channels, 2))
    if groups == 1:
        return work
    work = Work(*(amount * groups for amount in work))._replace(launches=work.launches)
    return work._replace(memory_bytes=work.memory_bytes * fetched(group.input_channels, groups))


def _correlate_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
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
    steps, (slots, crowded) = live * tiles * census.taps * channels, tile_step(schedule, False, lanes)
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
        spilled_bytes=2 * written * spill(scratch + streamed + min(weights / blocks, scratch), machine)
        + left * column_tiles * overflow(weight_slice + left_slice, machine.level2_bytes)
        + max(0, far_weights - HIDDEN_BYTES * steps * slots),
        filter_bytes=weights,
        memory_bytes=input_bytes * blocks + output_bytes * fetched(schedule.output_block, blocks),
        tasks=census.boxes * blocks,
        launches=2,
    )


def _gradient_work(
    convolution: Convolution, batch: int, schedule: Schedule, machine: Machine, shares: int, stages: bool
) -> Work:
    """Unless it `stages` its inputs, a correlation has. That one's epilogue mostly reads the other side too."""
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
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
    steps, (slots, crowded) = live * tiles * census.cells, tile_step(schedule, True, lanes)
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
        spilled_bytes=2 * written * spill(scratch + streamed + min(sums / blocks, scratch), machine)
        + reread * overflow(slices, machine.level2_bytes)
        + max(0, far_sums - HIDDEN_BYTES * steps * slots),
        filter_bytes=sums * shares,
        memory_bytes=input_bytes * stagings * fetched(schedule.input_block, input_blocks)
        + output_bytes * input_blocks * stages * fetched(schedule.output_block, output_blocks),
        tasks=shares * blocks,
        launches=2,
    )
