"""The shapes of a dense convolution's register tiles."""

from functools import lru_cache
from itertools import product
from math import prod

from fuseline.ir.dead_taps import correlation_share, gradient_share
from fuseline.ir.kernels import ROW_GROUP
from fuseline.ir.layout import ceil_divide
from fuseline.ir.terms import Shape
from fuseline.ir.tiling import IS_WIDTH, Convolution, Cut, Schedule, cuts
from fuseline.perf.machine import Target

MOST_VECTORS = 4


def can_pair(convolution: Convolution, vectors: int, target: Target) -> bool:
    """With narrower vectors, a layer has few loads for its multiply-adds as it is."""
    is_dense = not (convolution.channelwise or convolution.planar)
    is_even = convolution.one_group.input_channels % 2 == 0
    return is_dense and is_even and target.lanes == 16 and 2 * vectors <= MOST_VECTORS


def most_rows(vectors: int, paired: bool, target: Target) -> int:
    # Beside the sums: a register for each column, and some to broadcast into. LLVM loads several rows ahead, and
    # spills if the sums take more than three quarters of all.
    # For ARM it loads the next step's columns ahead too.
    beside = (vectors * (1 + paired) + 1) * (2 if target.name == "neon" else 1)
    return min(target.registers - beside, target.registers * 3 // 4) // vectors


def gradient_beside(convolution: Convolution, schedule: Schedule, target: Target) -> Schedule:
    """For a weight gradient in the boxes of this correlation."""
    if convolution.channelwise:
        return schedule
    paired, channels = can_pair(convolution, schedule.vectors, target), convolution.one_group.input_channels
    most = most_rows(schedule.vectors, paired, target)
    rows = gradient_rows(cuts(convolution, schedule.tile), channels, most, target.lanes, paired)
    return schedule._replace(rows=rows, paired=paired)


def expansion_beside(convolution: Convolution, schedule: Schedule, target: Target) -> Schedule:
    """For the single tap that makes the inputs of this depthwise layer's boxes. Its register tiles lie along a row."""
    width, block = cuts(convolution, schedule.tile)[-1], schedule.output_block // target.lanes
    voxels = min(width.staged(schedule.box[-1]), width.axis.inputs)

    def tile(vectors: int) -> tuple[int, int]:
        return ceil_divide(voxels, ceil_divide(voxels, most_rows(vectors, False, target))), vectors

    tiles = (tile(vectors) for vectors in range(1, MOST_VECTORS + 1) if block % vectors == 0)
    run, vectors = min(tiles, key=lambda each: sum(each) / prod(each))
    rows = (1, 1, 1, run)
    return Schedule((1, 1, 1), rows, rows, vectors, convolution.expanded_from, schedule.output_block)


@lru_cache(maxsize=1 << 14)
def correlate_rows(box: Shape, skipping: tuple[Cut | None, ...], most: int) -> Shape:
    """The part of a box that covers it in the fewest register tiles; of those the smallest, then the widest."""
    choices = [
        [rows for rows in range(1, min(size, most) + 1) if ceil_divide(size, ceil_divide(size, rows)) == rows]
        for size in box
    ]
    fitting = (rows for rows in product(*choices) if prod(rows) <= most)

    def tiles(rows: Shape) -> float:
        shares = (correlation_share(axis, size) for axis, size in zip(skipping, rows[1:], strict=True) if axis)
        return prod(map(ceil_divide, box, rows)) * prod(shares)

    return min(fitting, key=lambda rows: (tiles(rows), prod(rows), rows))


@lru_cache(maxsize=1 << 14)
def gradient_rows(axes: tuple[Cut, ...], channels: int, most: int, lanes: int, paired: bool) -> Shape:
    """As above, over taps and input channels. The channels of one tile lie in one vector and one row group."""
    taps, whole = [axis.taps for axis in axes], min(channels, ROW_GROUP)
    lengths = range(2, whole + 1, 2) if paired else range(1, whole + 1)
    runs = [run for run in lengths if whole % run == 0 and (channels <= lanes or lanes % run == 0)]
    # Taps of different phases meet different outputs.
    choices = [
        [rows for rows in range(1, axis.taps + 1) if axis.taps % rows == 0][: None if axis.phases == 1 else 1]
        for axis in axes
    ]
    fitting = (rows for rows in product(*choices, runs) if prod(rows) <= most)

    def tiles(rows: Shape) -> float:
        return prod(map(ceil_divide, (*taps, channels), rows)) * prod(map(gradient_share, axes, rows, IS_WIDTH))

    return min(fitting, key=lambda rows: (tiles(rows), prod(rows), rows))
