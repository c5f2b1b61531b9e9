"""Where the windows lie in a volume, and how much each of their voxels counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from math import ceil, prod

import numpy

from fuseline.ir.terms import Shape
from fuseline.runtime.arrays import Array

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Windows:
    """A volume that is shorter than the patch is padded, with the odd voxel at its end. Starts count the padding."""

    extent: Shape
    patch: Shape
    starts: tuple[Sequence[int], ...]

    def __len__(self) -> int:
        return prod(map(len, self.starts))

    @cached_property
    def padded(self) -> Shape:
        return tuple(map(max, self.extent, self.patch))

    @cached_property
    def inner(self) -> Box:
        """The volume within its padding."""
        return self._box(
            ((whole - size) // 2 for whole, size in zip(self.padded, self.extent, strict=True)), self.extent
        )

    @cached_property
    def axis(self) -> int:
        """The one to walk along: a *row*, the windows with the same start on it, covers the least."""
        return min(range(len(self.patch)), key=lambda axis: self.patch[axis] / self.padded[axis])

    def boxes(self) -> list[Box]:
        return [self._box(corner, self.patch) for corner in product(*self.starts)]

    def row(self, start: int) -> list[Box]:
        starts = ([start] if axis == self.axis else each for axis, each in enumerate(self.starts))
        return [self._box(corner, self.patch) for corner in product(*starts)]

    @staticmethod
    def _box(corner: Iterable[int], sizes: Shape) -> Box:
        return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def spread_evenly(extent: Shape, patch: Shape, step: float) -> Windows:
    """As nnU-Net does. `step` is the largest distance between neighbours, as a share of the patch."""

    def starts(length: int, size: int) -> list[int]:
        room = max(length - size, 0)
        # A patch of one voxel goes through the slices one by one.
        gaps = room if size == 1 else ceil(room / (size * step))
        return [round(room / max(gaps, 1) * index) for index in range(gaps + 1)]

    return Windows(extent, patch, tuple(map(starts, extent, patch)))


def at_intervals(extent: Shape, patch: Shape, overlaps: Sequence[float]) -> Windows:
    """As MONAI does, with the last one pulled back to fit."""

    def starts(length: int, size: int, overlap: float) -> list[int]:
        room = max(length - size, 0)
        return [*range(0, room, max(1, int(size * (1 - overlap)))), room]

    return Windows(extent, patch, tuple(map(starts, extent, patch, overlaps)))


def nnunet_weights(patch: Shape) -> Array:
    """Rounded as nnU-Net rounds them, which shows where only the rims of windows overlap."""
    weights = (10 * _bell(patch, [size // 2 for size in patch], [size / 8 for size in patch])).astype(numpy.float16)
    return numpy.maximum(weights.astype(numpy.float32), numpy.finfo(numpy.float16).smallest_subnormal, dtype="f4")


def monai_weights(patch: Shape, sigma_scales: Sequence[float]) -> Array:
    deviations = [size * scale for size, scale in zip(patch, sigma_scales, strict=True)]
    return numpy.maximum(_bell(patch, [(size - 1) / 2 for size in patch], deviations), 1e-3, dtype="f4")


def _bell(patch: Shape, centres: Sequence[float], deviations: Sequence[float]) -> Array:
    axes = zip(patch, centres, deviations, strict=True)
    curves = [numpy.exp(-0.5 * ((numpy.arange(size) - centre) / deviation) ** 2) for size, centre, deviation in axes]
    return reduce(numpy.multiply.outer, curves)
