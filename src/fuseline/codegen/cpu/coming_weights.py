"""Fetches the weights that a correlation will need next, at an even pace.

All register tiles of a box read one *slice* of the weights, for a position and a column tile, before any reads the
next. Left alone, the first would wait for memory and the others leave it idle. So each fetches its share of a later
slice. On an Ice Lake that takes a sixth to a quarter off layers of 128 channels and more.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from fuseline.codegen.cpu.boxes import Channels
from fuseline.codegen.cpu.code import INDEX, POINTER, Index
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Correlate
from fuseline.ir.layout import LINE_FLOATS, ceil_divide

# In floats: the least distance that covers the latency, and the largest slice that the first-level cache has room for.
LEAST_AHEAD, MOST_IN_FIRST_LEVEL = 512, 4200


class ComingWeights:
    def __init__(self, task: Task, kernel: Correlate, results: Channels) -> None:
        self._task, self._filters, self._schedule, self._results = task, kernel.filters, kernel.schedule, results
        self._next = task.variable(POINTER, task.argument(0))

    @contextmanager
    def during(self, position: Index, column: Index) -> Iterator[None]:
        """Encloses the work on this slice. After a box's last come the next box's first."""
        task, filters = self._task, self._filters
        tile_stride, slice_floats, *_ = filters.strides
        tiles = ceil_divide(self._schedule.output_block, filters.columns)
        later = task.coerce(
            INDEX, position * tiles + column // filters.columns + ceil_divide(LEAST_AHEAD, slice_floats)
        )
        tile = self._results.column_tile(filters, later % tiles * filters.columns)
        place = tile * tile_stride + later // tiles % prod(filters.points) * slice_floats
        self._next.set(task.offset(task.argument(0), place))
        yield

    def keep_up_with(self, floats: int) -> None:
        """For so many that a register tile has just read."""
        task, schedule = self._task, self._schedule
        share = ceil_divide(floats, prod(map(ceil_divide, schedule.box, schedule.rows)))
        level = 1 if self._filters.strides[1] <= MOST_IN_FIRST_LEVEL else 2
        for offset in range(0, share, LINE_FLOATS):
            task.prefetch(task.offset(self._next.get(), offset), level)
        self._next.set(task.offset(self._next.get(), share))
