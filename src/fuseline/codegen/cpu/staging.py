"""A box of a convolution in a thread's scratch memory, as voxels and in the Winograd domain."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any

from fuseline.codegen.cpu.body import Box, Stage, emit_body
from fuseline.codegen.cpu.boxes import Channels, Place
from fuseline.codegen.cpu.code import INDEX, Index, Register, dot
from fuseline.codegen.cpu.grids import each_stretch, holds
from fuseline.codegen.cpu.lookahead import Upcoming
from fuseline.codegen.cpu.statistics import Parts
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.transforming import Grid, emit_row_of_transforms, emit_transform
from fuseline.codegen.cpu.winograd import Matrix
from fuseline.ir.dead_taps import read_inputs
from fuseline.ir.kernels import Body, Tiled
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, dense_strides, round_up
from fuseline.ir.terms import CHANNEL, WIDTH, Shape
from fuseline.ir.tiling import IS_WIDTH, Axis, Cut, cut

# So many numbers lose about 1e-7 when summed in float32.
SHORT_ROW = 128


@dataclass(frozen=True)
class Layout:
    """[sample][depth][height][width][vector of channels][position][lane].

    A tile's positions lie together, so its transforms work in place in the first-level cache.
    """

    strides: Shape
    vector_stride: int
    position_strides: Shape
    floats: int


def make_layout(slots: Sequence[int], channels: int, points: Sequence[int], lanes: int, spare: int = 0) -> Layout:
    vector_stride = _odd_lines((prod(points) + spare) * lanes)
    slot = _odd_lines(ceil_divide(channels, lanes) * vector_stride)
    strides = tuple(stride * slot for stride in dense_strides(slots))
    return Layout(strides, vector_stride, tuple(s * lanes for s in dense_strides(points)), prod(slots) * slot)


def planar_layout(voxels: Sequence[int], channels: int) -> Layout:
    """[sample][depth][height][channel][width], with the channels' stride in the vectors' place."""
    row = _odd_lines(round_up(voxels[-1], LINE_FLOATS))
    strides = (*(stride * channels * row for stride in dense_strides(voxels[:-1])), 1)
    return Layout(strides, row, (), prod(voxels[:-1]) * channels * row)


def _odd_lines(floats: int) -> int:
    """Strides of a power of two would map a register tile's rows to the same few cache sets."""
    return floats if floats <= 2 * LINE_FLOATS else (round_up(floats, LINE_FLOATS) // LINE_FLOATS | 1) * LINE_FLOATS


def batched_cuts(kernel: Tiled) -> tuple[Cut, ...]:
    """The batch is one more direct axis, with a single tap. Its length is only known at run time."""
    return (cut(Axis(0, 0), 1), *kernel.cuts)


class Side:
    """The inputs or the outputs of a box. Without Winograd axes, `slots` and `voxels` are the same memory."""

    def __init__(self, task: Task, kernel: Tiled, inputs: bool) -> None:
        self.task, self.inputs, self.cuts = task, inputs, batched_cuts(kernel)
        self.lengths: list[Index] = [task.batch, *(c.axis.inputs if inputs else c.axis.outputs for c in kernel.cuts)]
        self._grids = [each.input_grids if inputs else each.output_grids for each in kernel.cuts]
        self.transformed = max(kernel.schedule.tile) > 1
        channels = kernel.schedule.input_block if inputs else kernel.schedule.output_block
        voxels, slots = self.extents(kernel.schedule.box)
        self._largest = (voxels[0], channels, *voxels[1:])
        self.short_rows = voxels[-1] <= SHORT_ROW
        self.voxel_layout = make_layout(voxels, channels, (1, 1, 1), task.lanes)
        self.slot_layout = make_layout(slots, channels, [axis.points for axis in kernel.cuts], task.lanes)
        self._is_planar = kernel.convolution.planar
        if self._is_planar:
            channels = kernel.convolution.input_channels if inputs else kernel.convolution.output_channels
            self.voxel_layout = self.slot_layout = planar_layout(voxels, channels)
        self.voxels = self.slots = task.scratch

    @property
    def cell_strides(self) -> list[int]:
        """The distance between neighbouring cells in `slots`."""
        return [
            stride * (1 if axis.pieces else self._per_cell(axis))
            for axis, stride in zip(self.cuts, self.slot_layout.strides, strict=True)
        ]

    def with_own_memory(self) -> "Side":
        """For a side that is not transformed."""
        self.voxels = self.slots = self.task.reserve(self.slot_layout.floats)
        return self

    def load(self, body: Body, place: Place, channels: Channels, padding: float = 0, skipping: Shape = ()) -> None:
        """Fills `voxels` through a prologue. Padding comes after the prologue, not before it.

        `skipping` has a register tile's cells along those axes, from the depth on, where it skips dead taps. Padding
        that only they would meet is left unwritten: at a large dilation that is most of a box.
        """
        if self._is_planar:
            # With so few channels, clearing all is quicker than finding the padding.
            with self.task.loop(0, self.voxel_layout.floats, self.task.lanes) as offset:
                self.task.store(self.task.constant(self.task.vector, padding), self.task.offset(self.voxels, offset))
        else:
            self._pad(place, padding, list(map(read_inputs, self.cuts[1:], skipping, IS_WIDTH)))
        self.run(body, place, channels)

    def _pad(self, place: Place, padding: float, read: Sequence[tuple[bool, ...] | None]) -> None:
        task, origin, (extents, _) = self.task, self.origin(place), self.extents(place.cells)
        starts, stops = self.inside(place)
        strides = self.voxel_layout.strides
        depth, height, width = (*read, None, None, None)[:3]
        offsets = [corner + axis.lead for corner, axis in zip(origin, self.cuts, strict=True)]
        first: Index = 0
        last = extents[-1]
        if width:
            first = task.maximum(width.index(True) - offsets[-1], 0)
            last = task.minimum(width.index(True) + sum(width) - offsets[-1], last)
        with task.loops(extents[:-1]) as row, ExitStack() as conditions:
            for axis, places in enumerate((depth, height), 1):
                if places:
                    conditions.enter_context(task.when(task.table(INDEX, places)(row[axis] + offsets[axis]) > 0))
            low, high = starts[-1] - origin[-1], stops[-1] - origin[-1]
            for axis, grids in enumerate(self._grids[:-1], 1):
                coordinate = task.coerce(INDEX, row[axis] + origin[axis])
                is_inside = (coordinate >= starts[axis]) & (coordinate < stops[axis])
                is_inside = is_inside & holds(task, grids, coordinate) if grids else is_inside
                high = task.select(is_inside, task.coerce(INDEX, high), 0)
            pointer = task.offset(self.voxels, dot(row, strides[:-1]))

            def pad(begin: Index, end: Index) -> None:
                with task.loop(begin * strides[-1], end * strides[-1], task.lanes) as offset:
                    task.store(task.constant(task.vector, padding), task.offset(pointer, offset))

            pad(first, task.minimum(low, high))
            pad(task.maximum(high, first), last)
            if grids := self._grids[-1]:
                with each_stretch(task, grids, starts[-1], high + origin[-1]) as stretch:
                    pad(stretch.low - origin[-1], stretch.start - origin[-1])
                    pad(stretch.stop - origin[-1], stretch.high - origin[-1])

    def run(self, body: Body, place: Place, channels: Channels, parts: Parts | None = None) -> None:
        """Evaluates a body on the voxels of the box that lie inside the field."""
        strides = self.voxel_layout.strides
        pointer = self.task.offset(self.voxels, -(dot(self.origin(place), strides) + channels.start))
        axis, apart = (WIDTH, self.voxel_layout.vector_stride) if self._is_planar else (CHANNEL, 1)
        stage = Stage(pointer, (strides[0], apart, *strides[1:]), whole_vectors=not self._is_planar)
        emit_body(self.task, body, self._box(place, channels), axis, stage, parts)

    def upcoming(self, body: Body, place: Place, channels: Channels, wanted: Register | None = None) -> Upcoming:
        return Upcoming(body, self._box(place, channels), self._largest, wanted)

    def _box(self, place: Place, channels: Channels) -> Box:
        starts, stops = self.inside(place)
        return Box(
            [starts[0], channels.start, *starts[1:]],
            [stops[0], channels.stop, *stops[1:]],
            channels.block,
            ahead=(0, 0, 0, self._grids[1].step if self._grids[1] else 1, 0),
            short_rows=self.short_rows and not self._is_planar,
            has_halo=self.inputs,
            grids=self._grids,
        )

    def transform(self, matrices: Sequence[Matrix | None], place: Place, channels: Channels, to_slots: bool) -> None:
        if not self.transformed:
            return
        task, voxel_strides = self.task, self.voxel_layout.strides
        pairs = zip(voxel_strides, self.cuts, strict=True)
        tile_strides = [stride * (self._per_cell(axis) if axis.pieces else 1) for stride, axis in pairs]
        vectors = (channels.count + (task.lanes - 1)) // task.lanes
        (*rows, tiles), layout = self.extents(place.cells)[1], self.slot_layout
        by_rows = self.inputs and all(matrices)
        with task.loops([*rows, 1 if by_rows else tiles, vectors]) as index:
            voxels = Grid(task.offset(self.voxels, dot(index, [*tile_strides, task.lanes])), voxel_strides[1:])
            slot = task.offset(self.slots, dot(index, [*layout.strides, layout.vector_stride]))
            slots = Grid(slot, layout.position_strides)
            if by_rows:
                steps = self.cuts[-1].inputs_per_cell, layout.strides[-1]
                emit_row_of_transforms(task, list(filter(None, matrices)), voxels, slots, tiles, steps)
            else:
                emit_transform(task, matrices, voxels if to_slots else slots, slots, slots if to_slots else voxels)

    def met_by(self, taps: Sequence[Index]) -> Index:
        """Where in `slots` a weight gradient finds the first cell's terms for these taps."""
        places = (self.task.pick(each, tap) for each, tap in zip(self._meetings, taps, strict=True))
        return dot(list(places), self.slot_layout.strides[1:])

    def apart(self, taps: Sequence[int]) -> int:
        """How far beyond that for so many taps more. Where there are phases, it holds only from the first tap on."""
        triples = zip(self._meetings, taps, self.slot_layout.strides[1:], strict=True)
        return sum((places[tap] - places[0]) * stride for places, tap, stride in triples)

    @property
    def _meetings(self) -> list[list[int]]:
        return [[met if self.inputs else phase for met, phase in axis.meetings()] for axis in self.cuts[1:]]

    def _per_cell(self, axis: Cut) -> int:
        return axis.inputs_per_cell if self.inputs else axis.outputs_per_cell

    def extents(self, cells: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The voxels and the slots of so many cells, which are numbers or registers."""
        pairs = list(zip(self.cuts, cells, strict=True))
        if self.inputs:
            return [axis.staged(n) for axis, n in pairs], [axis.input_slots(n) for axis, n in pairs]
        return [n * axis.outputs_per_cell for axis, n in pairs], [n * axis.phases for axis, n in pairs]

    def origin(self, place: Place) -> list[Index]:
        pairs = zip(self.cuts, place.first_cells, strict=True)
        if self.inputs:
            return [first * axis.inputs_per_cell - axis.lead for axis, first in pairs]
        return [first * axis.outputs_per_cell for axis, first in pairs]

    def inside(self, place: Place) -> tuple[list[Index], list[Index]]:
        task, origin = self.task, self.origin(place)
        ends = [first + extent for first, extent in zip(origin, self.extents(place.cells)[0], strict=True)]
        return [task.maximum(first, 0) for first in origin], list(map(task.minimum, ends, self.lengths))


def make_sides(task: Task, kernel: Tiled, gradient: bool) -> tuple[Side, Side]:
    """The two sides, with their memory. Stages that are never needed together share it, to spare the cache."""
    inputs, outputs = Side(task, kernel, inputs=True), Side(task, kernel, inputs=False)

    def reserve(*layouts: Layout) -> Register:
        return task.reserve(max(layout.floats for layout in layouts))

    if not inputs.transformed:
        return inputs.with_own_memory(), outputs.with_own_memory()
    if gradient:
        inputs.slots = reserve(inputs.slot_layout)
        inputs.voxels = outputs.slots = reserve(inputs.voxel_layout, outputs.slot_layout)
        outputs.voxels = reserve(outputs.voxel_layout)
    elif all(axis.phases == 1 for axis in kernel.cuts):
        # Each position's results go over the operands of the one before, which are used up and still in cache.
        _, slots = inputs.extents(kernel.schedule.box)
        channels = max(kernel.schedule.input_block, kernel.schedule.output_block)
        layout = make_layout(slots, channels, [axis.points for axis in kernel.cuts], task.lanes, spare=1)
        inputs.slot_layout = outputs.slot_layout = layout
        outputs.slots = reserve(layout)
        inputs.slots = task.offset(outputs.slots, task.lanes)
        inputs.voxels = outputs.voxels = reserve(inputs.voxel_layout, outputs.voxel_layout)
    else:
        inputs.slots = outputs.voxels = reserve(inputs.slot_layout, outputs.voxel_layout)
        inputs.voxels = outputs.slots = reserve(inputs.voxel_layout, outputs.slot_layout)
    return inputs, outputs
