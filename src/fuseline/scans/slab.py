"""The part of a volume that one row of windows covers."""

import numpy

from fuseline.runtime.arrays import Array
from fuseline.scans.windows import Box, Windows, replaced


class Slab:
    """Numbers by [depth, height, width, channel], addressed as in the padded volume. It starts as zeros.

    It also keeps the plane before the row, since an output plane may lie between that one and the next.
    """

    def __init__(self, windows: Windows, channels: int, dtype: str = "float32") -> None:
        self._axis, self._first = windows.axis, -1
        self._array = numpy.zeros((*windows.slab, channels), dtype)

    def __getitem__(self, box: Box) -> Array:
        along = box[self._axis]
        return self._array[replaced(box, self._axis, slice(along.start - self._first, along.stop - self._first))]

    def move_to(self, start: int) -> None:
        """On to the row that starts there. What comes into view is zero."""
        shift, self._first = start - 1 - self._first, start - 1
        # Line by line, as NumPy first copies a source that overlaps its destination.
        for lines in numpy.moveaxis(self._array, (int(self._axis == 0), self._axis), (0, 1)) if shift else ():
            lines[:-shift] = lines[shift:]
            lines[-shift:] = 0
