"""What the counts of all kinds of convolution are made from: boxes, register tiles, caches and shares.

A *census* is what a convolution's boxes hold under one schedule, whatever is done with it. `ir.tiling` defines boxes
and cells. A *slot* is a row of the matrix products: a tile along a Winograd axis, and a voxel along a direct one.
"""

from functools import lru_cache
from itertools import takewhile
from math import gcd, prod
from typing import NamedTuple

from fuseline.ir.layout import LINE_FLOATS, ceil_divide, round_up
from fuseline.ir.terms import Shape
from fuseline.ir.tiling import Convolution, Cut, Schedule, cuts
from fuseline.perf.machine import Machine
from fuseline.perf.work import FLOAT_BYTES

# Two pipelines of four cycles each need eight independent sums, and some more to ride out a cache miss, which
# wider vectors meet more often. By lanes.
SUMS_IN_FLIGHT = {16: 14, 8: 10, 4: 10}
# Vector instructions that a typical prologue or epilogue spends on a vector.
BODY_INSTRUCTIONS = 6
# A share adds this many boxes at most in float32, which keeps its rounding error near 1e-6.
BOXES_PER_SHARE = 128
# Spare shares end where their sums reach this part of the fields, or where each thread has so many tasks.
SUMS_SHARE, TASKS_PER_THREAD = 1 / 16, 8


class Census(NamedTuple):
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


def census_of(convolution: Convolution, batch: int, schedule: Schedule) -> Census:
    return _census_of_box(convolution, batch, schedule.tile, schedule.box)


# A search tries each box with many register tiles and channel blocks.
@lru_cache(maxsize=256)
def _census_of_box(convolution: Convolution, batch: int, tile: Shape, box: Shape) -> Census:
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
    return Census(axes, *totals, passes[0], passes[1], passes[2], full_box / cells, rows)


def issue_slots(sums: int, loads: int, lanes: int) -> int:
    """One step of a register tile is bound by its multiply-adds, its loads or their latency."""
    # With one column every multiply-add has its own load, and the two compete for the front end.
    return max(sums + loads // 4, loads + loads // 4, SUMS_IN_FLIGHT[lanes])


def tile_step(schedule: Schedule, gradient: bool, lanes: int) -> tuple[float, float]:
    """The issue slots and the crowded loads of a register tile, for each term of its sums."""
    rows, vectors, terms = prod(schedule.rows), schedule.vectors, 1
    sums, loads = rows * vectors, rows + vectors
    if schedule.paired and gradient:
        loads = rows // 2 + 2 * vectors
    elif schedule.paired:
        sums, loads, terms = 2 * (sums + vectors), loads + vectors, 2
    slots = issue_slots(sums, loads, lanes)
    return slots / terms, max(0, loads - sums / 2) / terms


def overflow(size: float, capacity: int) -> float:
    """The part of a working set that misses. Misses begin before the cache is full, as sets fill unevenly."""
    part = (size / capacity - 0.6) / 0.8
    return 0.0 if part < 0 else 1.0 if part > 1 else part


def spill(size: float, machine: Machine) -> float:
    """As `overflow`, but it goes on rising: what is many times too large also misses the shared cache."""
    return sum(takewhile(bool, (overflow(size, machine.level2_bytes << doublings) for doublings in range(8))))


def fetched(block: int, blocks: int) -> float:
    """Bytes fetched for each byte of a block of channels: prefetchers bring the next line along."""
    return 1 + LINE_FLOATS / block if blocks > 1 else 1


@lru_cache(maxsize=256)
def field_bytes(convolution: Convolution, batch: int) -> tuple[int, int]:
    inputs = prod(axis.inputs for axis in convolution.axes) * convolution.input_channels
    outputs = prod(axis.outputs for axis in convolution.axes) * convolution.output_channels
    return FLOAT_BYTES * batch * inputs, FLOAT_BYTES * batch * outputs


def halo_bytes(staged_voxels: float, channels: int, input_bytes: int) -> float:
    """What boxes read beyond the input's own size, as neighbours stage the same voxels."""
    return max(0, staged_voxels * channels * FLOAT_BYTES - input_bytes)


def gradient_shares(convolution: Convolution, batch: int, schedule: Schedule, threads: int) -> int:
    """Into how many runs of boxes a weight gradient is cut, so that all threads get equal work.

    Where its sums are small beside its fields there are more, which a fast core can take over from a slow one.
    """
    census, group = census_of(convolution, batch, schedule), convolution.one_group
    blocks = convolution.groups * ceil_divide(group.output_channels, schedule.output_block)
    blocks *= 1 if convolution.channelwise else ceil_divide(group.input_channels, schedule.input_block)
    share_bytes = FLOAT_BYTES * convolution.channel_pairs * census.positions * census.taps
    affordable = sum(field_bytes(convolution, batch)) * SUMS_SHARE / share_bytes
    even = threads // gcd(threads, blocks)
    spare = min(int(affordable), TASKS_PER_THREAD * threads // blocks * (threads > 1)) // even * even
    return min(census.boxes, max(spare, round_up(ceil_divide(census.boxes, BOXES_PER_SHARE), even)))
