"""Counts and checks a whole volume's values."""

import numpy

from fuseline.runtime.arrays import Array


def count_values(volume: Array) -> Array:
    """Plane by plane, as NumPy widens what it counts to eight bytes."""
    counts = numpy.zeros(int(volume.max()) + 1, numpy.int64)
    for plane in volume:
        counts += numpy.bincount(plane.ravel(), minlength=len(counts))
    return counts


def require_finite(voxels: Array, name: str) -> None:
    """In float32."""
    largest = float(numpy.finfo(numpy.float32).max)
    if voxels.dtype.kind == "f" and not -largest <= float(voxels.min()) <= float(voxels.max()) <= largest:
        count = voxels.size - numpy.count_nonzero(abs(voxels) <= min(largest, float(numpy.finfo(voxels.dtype).max)))
        raise ValueError(f"{name} has NaN or infinity in {count:,} of its voxels; replace them, as by numpy.nan_to_num")
