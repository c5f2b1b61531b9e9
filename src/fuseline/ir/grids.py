"""A dilated axis as a plain one: its sub-grids, laid end to end with zeros between them."""

from typing import NamedTuple


class Grids(NamedTuple):
    """The place `grid * period + index` holds the voxel `first + grid + step * index`, or a zero if there is none."""

    voxels: int
    first: int
    """Above minus `step`."""
    step: int
    period: int
    lowest: int = 0
    """Voxels below it are left out."""

    def holds(self, place: int) -> bool:
        grid, index = divmod(place, self.period)
        return 0 <= self.first + grid + self.step * index < self.voxels
