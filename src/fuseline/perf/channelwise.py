"""Counts the work of a depthwise layer or a pooling, and of a single tap that is worked out within it."""

from math import prod

from fuseline.ir.dead_taps import correlation_share
from fuseline.ir.layout import ceil_divide
from fuseline.ir.tiling import Convolution, Schedule
from fuseline.perf.census import (
    BODY_INSTRUCTIONS,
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
from fuseline.perf.register_tiles import expansion_beside
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE, Work


def channelwise_work(
    convolution: Convolution, batch: int, gradient: bool, schedule: Schedule, machine: Machine
) -> Work:
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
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
        streamed_bytes=reads * halo_bytes(census.input_voxels, convolution.input_channels, input_bytes),
        spilled_bytes=2 * written * spill(scratch * (1 if slots else 2), machine),
        memory_bytes=(reads * input_bytes + stages * output_bytes) * fetched(schedule.output_block, blocks),
        tasks=(gradient_shares(convolution, batch, schedule, machine.threads) if gradient else census.boxes) * blocks,
        launches=2,
    )


def expansion_work(convolution: Convolution, batch: int, schedule: Schedule, machine: Machine) -> Work:
    """Neighbouring boxes each work out the voxels that they share."""
    census, lanes = census_of(convolution, batch, schedule), machine.target.lanes
    own, channels = expansion_beside(convolution, schedule, machine.target), convolution.expanded_from
    pieces = list(map(ceil_divide, (axis.cells for axis in census.axes), schedule.box[1:]))
    *outer, width = (
        a.axis.inputs + (n - 1) * max(0, a.span - a.inputs_per_cell) for a, n in zip(census.axes, pieces, strict=True)
    )
    rows, blocks = batch * prod(outer) * pieces[-1], ceil_divide(convolution.output_channels, schedule.output_block)
    runs = ceil_divide(ceil_divide(width, pieces[-1]), own.rows[-1])
    tiles = rows * runs * ceil_divide(convolution.output_channels, own.vectors * lanes)
    staged = batch * prod(outer) * width * blocks * ceil_divide(channels, lanes)
    (slots, crowded), sums = tile_step(own, False, lanes), tiles * own.rows[-1] * own.vectors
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
