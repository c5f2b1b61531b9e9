"""Which of a direct axis's taps meet only padding, and for which cells. Kernels skip those products."""

from functools import lru_cache

from fuseline.ir.layout import ceil_divide
from fuseline.ir.tiling import Cut

# Loops with constant bounds are quicker, so a smaller saving is not taken.
MOST_LIVE_SHARE = 0.93
# In windows. An axis, or a sub-grid of it, that is longer cannot save that much.
LONGEST = 8


@lru_cache(maxsize=1 << 12)
def live_cells(cut: Cut) -> tuple[tuple[bool, ...], ...] | None:
    """By tap and cell, whether a voxel of the input meets one of the output. None if nearly all do."""
    axis, inputs, outputs = cut.axis, cut.input_grids, cut.output_grids
    if cut.pieces or axis.spread > 1 or (outputs.period if outputs else axis.inputs) > LONGEST * axis.reach:
        return None

    def is_live(tap: int, cell: int) -> bool:
        place = cell * axis.stride + tap * axis.dilation - axis.padding
        return 0 <= place < axis.inputs and (not inputs or not outputs or (inputs.holds(place) and outputs.holds(cell)))

    live = tuple(tuple(is_live(tap, cell) for cell in range(cut.cells)) for tap in range(axis.taps))
    return live if sum(map(sum, live)) < MOST_LIVE_SHARE * axis.taps * cut.cells else None


@lru_cache(maxsize=1 << 12)
def live_tap_ranges(cut: Cut, rows: int) -> tuple[range, ...] | None:
    """For each register tile of so many cells."""
    if (live := live_cells(cut)) is None:
        return None
    tiles = (slice(start, start + rows) for start in range(0, cut.cells, rows))
    used = ([tap for tap, cells in enumerate(live) if any(cells[tile])] for tile in tiles)
    ranges = tuple(range(taps[0], taps[-1] + 1) if taps else range(0) for taps in used)
    return ranges if sum(map(len, ranges)) < MOST_LIVE_SHARE * cut.taps * len(ranges) else None


@lru_cache(maxsize=1 << 14)
def correlation_share(cut: Cut, rows: int) -> float:
    """Of the products that it would take without skipping."""
    ranges = live_tap_ranges(cut, rows)
    return 1 if ranges is None else max(1, sum(map(len, ranges))) / (cut.taps * ceil_divide(cut.cells, rows))


@lru_cache(maxsize=1 << 12)
def read_inputs(cut: Cut, rows: int, is_width: bool) -> tuple[bool, ...] | None:
    """Which staged inputs of the whole axis the remaining taps meet. Along the width it is one range of them."""
    if (ranges := live_tap_ranges(cut, rows)) is None:
        return None
    axis = cut.axis
    met = {cell * axis.stride + tap * axis.dilation for cell in range(cut.cells) for tap in ranges[cell // rows]}
    between = range(min(met, default=0), max(met, default=0) + 1)
    return tuple(place in (between if is_width else met) for place in range(cut.staged(cut.cells)))


@lru_cache(maxsize=1 << 14)
def read_share(cut: Cut, rows: int, is_width: bool) -> float:
    read = read_inputs(cut, rows, is_width)
    return 1 if read is None else max(1, sum(read)) / len(read)


def gradient_cells(cut: Cut, taps_together: int, is_width: bool) -> tuple[tuple[bool, ...], ...] | None:
    """`live_cells`, where a weight gradient skips the others. Along the width it takes one range of them."""
    return None if taps_together > 1 or (is_width and cut.output_grids) else live_cells(cut)


@lru_cache(maxsize=1 << 14)
def gradient_share(cut: Cut, taps_together: int, is_width: bool) -> float:
    live = gradient_cells(cut, taps_together, is_width)
    return 1 if live is None else max(1, sum(map(sum, live))) / (cut.taps * cut.cells)
