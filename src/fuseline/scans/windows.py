"""Where the windows lie in a volume, and how much each of their voxels counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
    axis: int = 0
    """The one to walk along. A *row* is the windows that have the same start on it."""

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

    @property
    def slab(self) -> Shape:
        """What a row covers, and one plane more."""
        return (*self.padded[: self.axis], self.patch[self.axis] + 1, *self.padded[self.axis + 1 :])

    def with_smallest_rows(self) -> "Windows":
        return min((replace(self, axis=axis) for axis in range(len(self.patch))), key=lambda each: prod(each.slab))

    def in_order(self) -> "Windows":
        """Row after row then meets the windows as `boxes` lists them."""
        return replace(self, axis=next((axis for axis, starts in enumerate(self.starts) if len(starts) > 1), 0))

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
    weights: Array = (10 * _bell(patch, [size // 2 for size in patch], [size / 8 for size in patch])).astype(
        numpy.float16
    )
    weights[weights == 0] = weights[weights > 0].min()
    return weights.astype(numpy.float32)


def monai_weights(patch: Shape, sigma_scales: Sequence[float]) -> Array:
    deviations = [size * scale for size, scale in zip(patch, sigma_scales, strict=True)]
    return _bell(patch, [(size - 1) / 2 for size in patch], deviations).clip(1e-3).astype(numpy.float32)


def _bell(patch: Shape, centres: Sequence[float], deviations: Sequence[float]) -> Array:
    axes = zip(patch, centres, deviations, strict=True)
    curves = [numpy.exp(-0.5 * ((numpy.arange(size) - centre) / deviation) ** 2) for size, centre, deviation in axes]
    bell: Array = reduce(numpy.multiply.outer, curves)
    return bell


def replaced(box: Box, axis: int, part: slice) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])
