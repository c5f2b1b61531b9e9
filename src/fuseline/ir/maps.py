"""The matrices of the operators that are linear along each axis. None stands for the identity."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy

from fuseline.ir.terms import AxisMap

Row = Iterable[tuple[int, float]]
"""An output's sources, with their weights."""


def from_rows(inputs: int, rows: Iterable[Row]) -> AxisMap | None:
    listed = [[entry for entry in row if entry[1] != 0] for row in rows]
    if listed == [[(index, 1)] for index in range(inputs)]:
        return None
    sources, weights = (tuple(entry[part] for row in listed for entry in row) for part in range(2))
    return AxisMap(inputs, (0, *accumulate(map(len, listed))), tuple(map(int, sources)), weights)


def transposed(matrix: AxisMap | None) -> AxisMap | None:
    """The map of the gradient."""
    if matrix is None:
        return None
    rows: list[list[tuple[int, float]]] = [[] for _ in range(matrix.inputs)]
    for output, ends in enumerate(pairwise(matrix.starts)):
        for entry in range(*ends):
            rows[matrix.sources[entry]].append((output, matrix.weights[entry]))
    return from_rows(matrix.outputs, rows)


@lru_cache(maxsize=256)
def source_ranges(matrix: AxisMap, size: int) -> list[tuple[int, int]]:
    """For each piece of so many outputs, the half-open range of the inputs that it reads."""
    ends = (*matrix.starts[:-1:size], matrix.starts[-1])
    pieces = (matrix.sources[start:stop] for start, stop in pairwise(ends))
    return [(min(sources), max(sources) + 1) if sources else (0, 0) for sources in pieces]


def sources_of(matrix: AxisMap | None, outputs: range) -> range:
    """From the first to the last input that they read."""
    if matrix is None:
        return outputs
    sources = matrix.sources[matrix.starts[outputs.start] : matrix.starts[outputs.stop]]
    return range(min(sources), max(sources) + 1) if sources else range(0)


def block(matrix: AxisMap | None, outputs: range, inputs: range) -> AxisMap | None:
    """The part of the matrix that lies in these rows and columns."""

    def row(output: int) -> Row:
        entries = slice(*matrix.starts[output : output + 2]) if matrix else slice(0)
        pairs = zip(matrix.sources[entries], matrix.weights[entries], strict=True) if matrix else [(output, 1.0)]
        return [(source - inputs.start, weight) for source, weight in pairs if source in inputs]

    return from_rows(len(inputs), map(row, outputs))


def select(inputs: int, sources: Iterable[int]) -> AxisMap | None:
    """Outputs whose source lies outside the input have none."""
    return from_rows(inputs, ([(source, 1.0)] if 0 <= source < inputs else [] for source in sources))


def selected(matrix: AxisMap | None, inputs: int) -> list[int] | None:
    """Undoes `select`, with -1 for no source. None if it does more than that."""
    if matrix is None:
        return list(range(inputs))
    rows = list(pairwise(matrix.starts))
    if set(matrix.weights) - {1} or any(stop - start > 1 for start, stop in rows):
        return None
    return [matrix.sources[start] if stop > start else -1 for start, stop in rows]


def padding(inputs: int, before: int, after: int, mode: str) -> AxisMap | None:
    """Negative amounts crop."""
    sources: Iterable[int] = range(-before, inputs + after)
    if mode == "replicate":
        sources = (min(max(source, 0), inputs - 1) for source in sources)
    elif mode == "circular":
        sources = (source % inputs for source in sources)
    elif mode == "reflect":
        sources = (inputs - 1 - abs(inputs - 1 - abs(source)) for source in sources)
    return select(inputs, sources)


def average(
    inputs: int, outputs: int, taps: int, stride: int, pad: int, divisor: int | None, counts_pad: bool
) -> AxisMap | None:
    def row(start: int) -> Row:
        inside = range(max(start, 0), min(start + taps, inputs))
        # What `ceil_mode` adds beyond the padding never counts.
        size = divisor or (min(start + taps, inputs + pad) - start if counts_pad else len(inside))
        return [(source, 1 / size) for source in inside]

    return from_rows(inputs, (row(output * stride - pad) for output in range(outputs)))


def adaptive_average(inputs: int, outputs: int) -> AxisMap | None:
    windows = _adaptive_windows(inputs, outputs)
    return from_rows(inputs, ([(source, 1 / len(window)) for source in window] for window in windows))


def even_windows(inputs: int, outputs: int) -> tuple[int, AxisMap | None]:
    """Adaptive pooling's windows, end to end and of this one length. A short one repeats its last input."""
    taps = max(map(len, windows := _adaptive_windows(inputs, outputs)))
    return taps, select(inputs, (min(window[0] + tap, window[-1]) for window in windows for tap in range(taps)))


def _adaptive_windows(inputs: int, outputs: int) -> list[range]:
    return [range(output * inputs // outputs, -(-(output + 1) * inputs // outputs)) for output in range(outputs)]


def total(inputs: int) -> AxisMap | None:
    return from_rows(inputs, [[(source, 1.0) for source in range(inputs)]])


def linear(inputs: int, outputs: int, scale: float | None, align_corners: bool) -> AxisMap | None:
    if inputs == outputs:
        return None
    step = (inputs - 1) / max(outputs - 1, 1) if align_corners else 1 / scale if scale else inputs / outputs

    def row(output: int) -> Row:
        place = step * output if align_corners else max(step * (output + 0.5) - 0.5, 0)
        left = min(math.floor(place), inputs - 1)
        return [(left, 1.0)] if left == inputs - 1 else [(left, 1 - (place - left)), (left + 1, place - left)]

    return from_rows(inputs, map(row, range(outputs)))


def nearest(inputs: int, outputs: int, scale: float | None, centred: bool) -> AxisMap | None:
    """In float32, as in PyTorch: which source an output takes can hang on the rounding."""
    step = numpy.float32(1 / scale) if scale else numpy.float32(inputs) / numpy.float32(outputs)
    places = (numpy.arange(outputs, dtype=numpy.float32) + numpy.float32(centred / 2)) * step
    return select(inputs, numpy.minimum(places.astype(int), inputs - 1).tolist())
