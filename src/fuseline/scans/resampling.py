"""Resampling as one matrix for each axis. Output i of m reads the position n / m * (i + 1/2) - 1/2 of n inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy

from fuseline.ir import maps
from fuseline.ir.terms import AxisMap, Shape
from fuseline.runtime.arrays import Array

# Each further input weighs 0.27 times as much in a spline. Beyond these, they are below float32's rounding.
SPLINE_REACH = 14
# Outputs for each dense product: enough to keep it efficient, and few enough that its matrix is not mostly zeros.
BLOCK = 64


@dataclass(frozen=True)
class Taps:
    """By output, the inputs that it sums and their weights."""

    inputs: int
    sources: Array
    weights: Array

    def part(self, outputs: slice) -> tuple[slice, "Taps"]:
        """The inputs that these outputs read, and the taps from just those."""
        sources = self.sources[outputs]
        low, high = int(sources.min()), int(sources.max()) + 1
        return slice(low, high), Taps(high - low, sources - low, self.weights[outputs])

    def entries(self, output: int) -> list[tuple[int, float]]:
        pairs = zip(self.sources[output].tolist(), self.weights[output].tolist(), strict=True)
        return [(source, weight) for source, weight in pairs if weight]

    def as_map(self) -> AxisMap | None:
        return maps.from_rows(self.inputs, map(self.entries, range(len(self.sources))))

    def apply(self, volume: Array, axis: int) -> Array:
        """Through BLAS: a scan's one channel would leave our kernels' vectors empty."""
        if self.sources.shape[1] == 1:
            is_identity = numpy.array_equal(self.sources[:, 0], range(self.inputs))
            return volume if is_identity else volume.take(self.sources[:, 0], axis)
        lines = numpy.moveaxis(volume, axis, 0)
        flat = lines.reshape(len(lines), -1)
        result = numpy.empty((len(self.sources), flat.shape[1]), volume.dtype)
        for start in range(0, len(result), BLOCK):
            read, part = self.part(block := slice(start, start + BLOCK))
            matrix = numpy.zeros((len(part.sources), part.inputs))
            numpy.add.at(matrix, (numpy.arange(len(matrix))[:, None], part.sources), part.weights)
            numpy.matmul(matrix.astype(volume.dtype), flat[read], out=result[block])
        return numpy.moveaxis(result.reshape(-1, *lines.shape[1:]), 0, axis)


def taps(inputs: int, outputs: int, order: int, is_pytorch: bool = False) -> Taps:
    """Nearest (0), linear (1), or the interpolating cubic B-spline (3) of the signal with its ends extended."""
    positions = (inputs / outputs * (numpy.arange(outputs) + 0.5) - 0.5)[:, None]
    if order == 0 and is_pytorch and (nearest := maps.nearest(inputs, outputs, None, centred=True)):
        sources, weights = numpy.array(nearest.sources)[:, None], numpy.ones_like(positions)
    elif order == 0 or inputs == outputs:
        # Just so, as any other formula breaks ties differently from SciPy.
        sources, weights = numpy.floor(positions + 0.5), numpy.ones_like(positions)
    elif order == 1:
        positions = positions.clip(0, inputs - 1)
        sources = numpy.floor(positions) + numpy.arange(2)
        weights = 1 - abs(positions - sources)
    else:
        sources = numpy.floor(positions) + numpy.arange(1 - SPLINE_REACH, 1 + SPLINE_REACH)
        knots = [numpy.floor(positions) + offset for offset in range(-1, 3)]
        weights = numpy.sum([_basis(positions - knot) * _prefilter(sources - knot) for knot in knots], axis=0)
    return Taps(inputs, sources.astype(numpy.int64).clip(0, inputs - 1), weights)


def _basis(distance: Array) -> Array:
    cubed: Array = (2 - abs(distance)).clip(0) ** 3 - 4 * (1 - abs(distance)).clip(0) ** 3
    return cubed / 6


def _prefilter(distance: Array) -> Array:
    """An input's share in the coefficient of a knot."""
    powers: Array = (sqrt(3) - 2) ** abs(distance)
    return sqrt(3) * powers


class Resampler(NamedTuple):
    """How nnU-Net goes from one grid to another. Slices that lie far apart are treated as separate pictures."""

    order: int
    order_across: int = 0
    """Between separate slices."""
    separates: bool | None = None
    """None leaves it to the spacings."""
    anisotropy: float = 3
    is_pytorch: bool = False
    """Or else SciPy's. Their roundings differ."""

    def separate_axis(self, source: Sequence[float], target: Sequence[float]) -> int | None:
        uneven = [spacing for spacing in (source, target) if max(spacing) / min(spacing) > self.anisotropy]
        if self.separates is False or not (self.separates or uneven):
            return None
        spacing = list(source if self.separates else uneven[0])
        return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None

    def taps(self, inputs: Shape, outputs: Shape, separate: int | None) -> list[Taps]:
        orders = (self.order_across if axis == separate else self.order for axis in range(len(inputs)))
        return [taps(*each, self.is_pytorch) for each in zip(inputs, outputs, orders, strict=True)]
