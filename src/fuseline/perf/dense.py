"""Counts the work of a dense or grouped convolution, and of its weight gradient."""

from math import prod
from typing import NamedTuple

from fuseline.ir.dead_taps import correlation_share, gradient_share, read_share
from fuseline.ir.layout import ceil_divide
from fuseline.ir.tiling import IS_WIDTH, Convolution, Schedule, cuts
from fuseline.perf.census import (
    BODY_INSTRUCTIONS,
    Census,
    census_of,
    fetched,
    field_bytes,
    gradient_shares,
    halo_bytes,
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
    """The staged inputs are the left operand of the products, and the packed weights the right one."""
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
    axes, channels = census.axes, convolution.input_channels
    vector_bytes = lanes * FLOAT_BYTES
    blocks = ceil_divide(convolution.output_channels, schedule.output_block)
    column_tiles = ceil_divide(convolution.output_channels, schedule.vectors * lanes)
    input_vectors, output_vectors = ceil_divide(channels, lanes), column_tiles * schedule.vectors

    row_tiles = prod(map(ceil_divide, (batch, *(axis.cells for axis in axes)), schedule.rows))
    tiles, phases = row_tiles * column_tiles * census.positions, census.output_slots // census.cells
    live_share = prod(map(correlation_share, axes, schedule.rows[1:]))
    steps, (slots, crowded) = live_share * tiles * census.taps * channels, tile_step(schedule, False, lanes)
    sum_vectors = tiles * phases * prod(schedule.rows) * schedule.vectors
    product_loops = tiles * (phases + live_share * census.taps * input_vectors)
    staging_loops = census.rows * blocks * ceil_divide(input_vectors, 4)

    # Each block of output channels stages all the inputs anew.
    staged_share = prod(map(read_share, axes, schedule.rows[1:], IS_WIDTH)) if census.positions == 1 else 1
    staged_in, staged_out = staged_share * census.input_voxels * input_vectors, census.output_voxels * output_vectors
    staged_vectors = staged_in * blocks + staged_out
    left_bytes = staged_share * census.input_slots * census.positions * input_vectors * vector_bytes
    result_bytes = census.output_slots * census.positions * output_vectors * vector_bytes
    written_bytes = left_bytes * blocks + result_bytes
    if census.positions > 1:
        written_bytes += staged_vectors * vector_bytes

    scratch_bytes = left_bytes + result_bytes / blocks
    if census.positions > 1 and phases == 1:
        # Results go over their operands, and the two sides' voxels share their memory.
        scratch_bytes = max(left_bytes, result_bytes / blocks) + max(staged_in, staged_out / blocks) * vector_bytes
    input_bytes, output_bytes = field_bytes(convolution, batch)
    weight_slice_bytes = census.taps * channels * schedule.vectors * vector_bytes
    weight_bytes = weight_slice_bytes * column_tiles * census.positions
    passing_bytes = input_bytes + output_bytes / blocks
    box = _BoxBytes(scratch_bytes * census.full_box, passing_bytes * census.full_box, weight_bytes / blocks)

    # A slice is what one position reads: of the weights for one column tile, or of a box's inputs.
    left_slice_bytes, left_read_bytes = left_bytes * census.full_box / census.positions, left_bytes * column_tiles
    level1_misses = overflow(weight_slice_bytes / phases + left_slice_bytes, machine.level1_bytes)
    level2_misses = overflow(weight_slice_bytes + left_slice_bytes, machine.level2_bytes)
    reread_bytes = live_share * weight_slice_bytes * tiles * overflow(weight_slice_bytes / phases, machine.level1_bytes)
    far_bytes = weight_bytes * census.boxes * box.filter_misses(machine)
    halos = halo_bytes(staged_share * census.input_voxels, channels, input_bytes) * blocks
    spilled_bytes = box.spilled(written_bytes, machine) + left_read_bytes * level2_misses

    return Work(
        multiply_adds=steps * slots + PARTING_INSTRUCTIONS * sum_vectors * schedule.paired,
        crowded_loads=steps * crowded,
        tile_vectors=sum_vectors,
        loops=product_loops + staging_loops,
        transform_vectors=_transform_vectors(
            census, input_vectors * blocks, census.output_slots * output_vectors, channels * output_vectors
        ),
        pointwise_vectors=staged_vectors * BODY_INSTRUCTIONS,
        gathered_numbers=_packed_numbers(census, channels, output_vectors, lanes),
        level2_bytes=2 * written_bytes + weight_bytes * census.boxes + reread_bytes + left_read_bytes * level1_misses,
        streamed_bytes=far_bytes + reread_bytes * level2_misses + halos,
        spilled_bytes=spilled_bytes + _awaited_bytes(far_bytes, steps, slots),
        filter_bytes=weight_bytes,
        memory_bytes=input_bytes * blocks + output_bytes * fetched(schedule.output_block, blocks),
        tasks=census.boxes * blocks,
        launches=2,
    )


def _gradient_work(
    convolution: Convolution, batch: int, schedule: Schedule, machine: Machine, shares: int, stages: bool
) -> Work:
    """The staged inputs are the left operand of the products, and the output's gradient the right one.

    Unless it `stages` its inputs, a correlation has. That one's epilogue mostly reads the other side too.
    """
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
    axes, channels = census.axes, convolution.input_channels
    vector_bytes = lanes * FLOAT_BYTES
    input_blocks = ceil_divide(channels, schedule.input_block)
    output_blocks = ceil_divide(convolution.output_channels, schedule.output_block)
    blocks, stagings = input_blocks * output_blocks, output_blocks * stages
    column_tiles = ceil_divide(convolution.output_channels, schedule.vectors * lanes)
    input_vectors, output_vectors = ceil_divide(channels, lanes), column_tiles * schedule.vectors

    row_tiles = prod(map(ceil_divide, (*(axis.taps for axis in axes), channels), schedule.rows))
    tiles = row_tiles * column_tiles * census.positions
    live_share = prod(map(gradient_share, axes, schedule.rows, IS_WIDTH))
    steps, (slots, crowded) = live_share * tiles * census.cells, tile_step(schedule, True, lanes)
    sum_vectors = tiles * prod(schedule.rows) * schedule.vectors
    inner_cells = next((min(n, a.cells) for n, a in zip(schedule.box[:0:-1], axes[::-1], strict=True) if n > 1), 1)
    product_loops = tiles * (census.boxes + census.cells / inner_cells)
    staging_loops = census.rows * (input_blocks + stagings)

    # Each block of one side's channels stages all of the other's anew.
    staged_in, staged_out = census.input_voxels * input_vectors, census.output_voxels * output_vectors
    staged_vectors = staged_in * stagings + staged_out * input_blocks
    left_bytes = census.input_slots * census.positions * input_vectors * vector_bytes
    right_bytes = census.cells * census.positions * output_vectors * vector_bytes
    written_bytes = left_bytes * stagings + right_bytes * input_blocks
    scratch_bytes = (left_bytes / input_blocks + right_bytes / output_blocks) * census.full_box
    if census.positions > 1:
        written_bytes += staged_vectors * vector_bytes
        scratch_bytes += staged_out * vector_bytes / output_blocks * census.full_box

    (input_bytes, output_bytes), sum_bytes = field_bytes(convolution, batch), sum_vectors * vector_bytes
    passing_bytes = input_bytes / input_blocks + output_bytes / output_blocks
    box = _BoxBytes(scratch_bytes, passing_bytes * census.full_box, sum_bytes / blocks)
    memory_bytes = input_bytes * stagings * fetched(schedule.input_block, input_blocks)
    memory_bytes += output_bytes * input_blocks * stages * fetched(schedule.output_block, output_blocks)

    # Register tiles share a column of the outputs, and in turn each vector of the input channels.
    in_use_bytes = (left_bytes / input_vectors + right_bytes / column_tiles) * census.full_box / census.positions
    slice_bytes = (left_bytes / input_blocks + right_bytes / column_tiles) * census.full_box / census.positions
    lines_per_step = prod(schedule.rows[:-1]) + schedule.vectors
    reread_bytes = steps * lines_per_step * vector_bytes * overflow(in_use_bytes, machine.level1_bytes)
    reread_bytes += left_bytes * column_tiles * overflow(slice_bytes, machine.level1_bytes)
    far_bytes = 2 * sum_bytes * census.boxes * box.filter_misses(machine)
    spilled_bytes = box.spilled(written_bytes, machine) + reread_bytes * overflow(slice_bytes, machine.level2_bytes)

    return Work(
        multiply_adds=steps * slots + sum_vectors * census.boxes * schedule.paired,
        crowded_loads=steps * crowded,
        tile_vectors=2 * sum_vectors * census.boxes,
        loops=product_loops + staging_loops,
        transform_vectors=_transform_vectors(
            census, input_vectors * stagings, census.cells * output_vectors * input_blocks, channels * output_vectors
        ),
        pointwise_vectors=staged_vectors * BODY_INSTRUCTIONS,
        gathered_numbers=_packed_numbers(census, channels, output_vectors, lanes),
        level2_bytes=2 * written_bytes + 2 * sum_bytes * census.boxes + reread_bytes,
        streamed_bytes=far_bytes + halo_bytes(census.input_voxels, channels, input_bytes) * stagings,
        spilled_bytes=spilled_bytes + _awaited_bytes(far_bytes, steps, slots),
        filter_bytes=sum_bytes * shares,
        memory_bytes=memory_bytes,
        tasks=shares * blocks,
        launches=2,
    )


class _BoxBytes(NamedTuple):
    """What competes for the second-level cache while a task works on one box."""

    scratch: float
    fields: float
    """The box's parts of them, which pass through."""
    filters: float
    """The task's block of the packed weights, or of their gradient's sums."""

    def filter_misses(self, machine: Machine) -> float:
        """The share of the filters that has left the cache when the next box needs it."""
        return overflow(self.filters + self.scratch + self.fields, machine.level2_bytes)

    def spilled(self, written_bytes: float, machine: Machine) -> float:
        """Of all that goes through scratch memory, the bytes that leave the cache and come back."""
        return 2 * written_bytes * spill(self.scratch + self.fields + min(self.filters, self.scratch), machine)


def _transform_vectors(census: Census, per_input_slot: int, output_tiles: int, per_tap: int) -> int:
    """Moved by the transforms of the inputs, the outputs and the weights. The arguments count vectors of channels."""
    inputs = census.input_slots * per_input_slot * census.input_passes
    return inputs + output_tiles * census.output_passes + census.taps * per_tap * census.filter_passes


def _packed_numbers(census: Census, channels: int, output_vectors: int, lanes: int) -> float:
    """What transposing the weights, or their gradient, costs in gathered numbers."""
    return TRANSPOSED_SHARE * prod(axis.axis.taps for axis in census.axes) * channels * output_vectors * lanes


def _awaited_bytes(far_bytes: float, steps: float, slots: float) -> float:
    """Of those from beyond the second-level cache, the ones that the products' own time does not hide."""
    return max(0, far_bytes - HIDDEN_BYTES * steps * slots)
