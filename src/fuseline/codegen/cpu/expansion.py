"""The layer with one tap that widens a depthwise layer's input, worked out for each box so that it is never stored."""

from dataclasses import replace

from fuseline.codegen.cpu.boxes import Channels, Place
from fuseline.codegen.cpu.code import dot
from fuseline.codegen.cpu.lookahead import Upcoming
from fuseline.codegen.cpu.product import RegisterTile, grid_offsets
from fuseline.codegen.cpu.staging import Side
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Correlate


class Expansion:
    def __init__(self, task: Task, kernel: Correlate, part: Correlate) -> None:
        self._task, self._part, self._sources = task, part, Channels(0, part.convolution.input_channels, None)
        # The same voxels as the wide side's, with other channels.
        schedule = kernel.schedule._replace(input_block=part.convolution.input_channels)
        self._narrow = Side(task, replace(kernel, schedule=schedule), inputs=True)
        self._narrow.voxels = task.reserve(self._narrow.voxel_layout.floats)
        self._width = kernel.cuts[-1].staged(schedule.box[-1])

    def upcoming(self, place: Place) -> Upcoming:
        return self._narrow.upcoming(self._part.prologue, place, self._sources, self._task.takes_next())

    def fill(self, wide: Side, place: Place, channels: Channels) -> None:
        """With the raw results, which the wide side's prologue then changes in place. Its padding gets anything."""
        task, narrow, filters, schedule = self._task, self._narrow, self._part.filters, self._part.schedule
        narrow.run(self._part.prologue, place, self._sources)
        origin, run = wide.origin(place), schedule.rows[-1]
        starts, stops = ([end - first for end, first in zip(ends, origin, strict=True)] for ends in wide.inside(place))
        counts = [stop - start for start, stop in zip(starts, stops, strict=True)]
        columns = grid_offsets([schedule.vectors], [task.lanes])
        with task.loop(0, channels.count, filters.columns) as column, task.loops(counts, [1, 1, 1, run]) as index:
            voxel = [start + step for start, step in zip(starts, index, strict=True)]
            # The last run of a row steps back, so that it stays within the row.
            voxel[-1] = task.minimum(voxel[-1], self._width - run)
            left = task.offset(narrow.voxels, dot(voxel, narrow.voxel_layout.strides))
            tile_start = channels.column_tile(filters, column) * filters.strides[0]
            right = task.offset(task.argument(self._part.argument), tile_start)
            tile = RegisterTile(task, grid_offsets([run], narrow.voxel_layout.strides[-1:]), columns)
            tile.sum_channels(filters, left, right, task.lanes)
            destination = task.offset(wide.voxels, dot(voxel, wide.voxel_layout.strides) + column)
            for value, address in tile.results(
                destination, grid_offsets([run], wide.voxel_layout.strides[-1:]), columns
            ):
                task.store(value, address)
