"""Connected components of masks."""

import numpy
import SimpleITK

from fuseline.runtime.arrays import Array
from fuseline.scans.voxels import count_values


def fill_holes(mask: Array) -> Array:
    """A hole is what cannot reach the border through voxels' faces."""
    components = _components(~mask, through_corners=False)
    faces = [components.take(side, axis).ravel() for axis in range(3) for side in (0, -1)]
    is_filled = numpy.ones(int(components.max()) + 1, bool)
    is_filled[numpy.concatenate(faces)] = False
    is_filled[0] = True
    return _looked_up(is_filled, components)


def largest_components(mask: Array) -> Array:
    """The largest, and any of the same size."""
    components = _components(mask, through_corners=True)
    sizes = count_values(components)
    sizes[0] = 0
    return _looked_up((sizes == sizes.max()) & (sizes > 0), components)


def _components(mask: Array, through_corners: bool) -> Array:
    image = SimpleITK.GetImageFromArray(mask.view(numpy.uint8))
    return SimpleITK.GetArrayFromImage(SimpleITK.ConnectedComponent(image, through_corners))


def _looked_up(table: Array, volume: Array) -> Array:
    return numpy.stack([table[plane] for plane in volume])
