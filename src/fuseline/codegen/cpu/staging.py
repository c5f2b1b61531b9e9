"""A box of a convolution in a thread's scratch memory, as voxels and in the Winograd domain."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

from fuseline.codegen.cpu.body import Box, Stage, emit_body
from fuseline.codegen.cpu.code import INDEX, Index, Register, dot, unravel
from fuseline.codegen.cpu.lookahead import Upcoming
from fuseline.codegen.cpu.statistics import Parts
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import Grid, Matrix, emit_transform
from fuseline.ir.kernels import Body, CorrelateGradient, Tiled
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, dense_strides, round_up
from fuseline.ir.terms import Shape
from fuseline.ir.tiling import Axis, Cut, cut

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


def make_layout(slots: Sequence[int], channels: int, points: Sequence[int], lanes: int) -> Layout:
    vector_stride = _odd_lines(prod(points) * lanes)
    slot = _odd_lines(ceil_divide(channels, lanes) * vector_stride)
    strides = tuple(stride * slot for stride in dense_strides(slots))
    return Layout(strides, vector_stride, tuple(s * lanes for s in dense_strides(points)), prod(slots) * slot)


def _odd_lines(floats: int) -> int:
    """Strides of a power of two would map a register tile's rows to the same few cache sets."""
    return floats if floats <= 2 * LINE_FLOATS else (round_up(floats, LINE_FLOATS) // LINE_FLOATS | 1) * LINE_FLOATS


@dataclass(frozen=True)
class Channels:
    """The block of channels that a task takes."""

    start: Index
    stop: Index
    block: int | None
    """What its start is a multiple of; None if it takes them all."""
    group: Index = 0
    start_in_group: Index = 0

    @property
    def count(self) -> Index:
        return self.stop - self.start


def channel_block(task: Task, number: Index, block: int, channels: int, groups: int = 1) -> Channels:
    """`channels` is for one group, and blocks are numbered through all groups."""
    if block >= channels and groups == 1:
        return Channels(0, channels, None)
    group, within = unravel(number, [ceil_divide(channels, block)]) if groups > 1 else (0, number)
    start, stop = within * block, task.minimum((within + 1) * block, channels)
    multiple = block if groups == 1 else channels if block >= channels else gcd(block, channels)
    return Channels(group * channels + start, group * channels + stop, multiple, group, start)


@dataclass(frozen=True)
class Place:
    """Where a box lies, along batch, depth, height and width."""

    first_cells: list[Index]
    cells: list[Index]
    """Fewer than the schedule's at the far edges."""
    number: Index
    """Within its sample."""


def batched_cuts(kernel: Tiled) -> tuple[Cut, ...]:
    """The batch is one more direct axis, with a single tap. Its length is only known at run time."""
    return (cut(Axis(0, 0), 1), *kernel.cuts)


def locate_box(task: Task, kernel: Tiled, number: Index) -> Place:
    box = kernel.schedule.box
    totals: list[Index] = [task.batch, *(axis.cells for axis in kernel.cuts)]
    position = unravel(number, [ceil_divide(axis.cells, size) for axis, size in zip(kernel.cuts, box[1:], strict=True)])
    first = [index * size for index, size in zip(position, box, strict=True)]
    cells = [
        size if size == 1 or (isinstance(total, int) and total % size == 0) else task.minimum(size, total - start)
        for size, total, start in zip(box, totals, first, strict=True)
    ]
    return Place(first, cells, number % kernel.boxes_per_sample)


class Side:
    """The inputs or the outputs of a box. Without Winograd axes, `slots` and `voxels` are the same memory."""

    def __init__(self, task: Task, kernel: Tiled, inputs: bool) -> None:
        self.task, self.inputs, self.cuts = task, inputs, batched_cuts(kernel)
        self.lengths: list[Index] = [task.batch, *(c.axis.inputs if inputs else c.axis.outputs for c in kernel.cuts)]
        self.transformed = max(kernel.schedule.tile) > 1
        channels = kernel.schedule.input_block if inputs else kernel.schedule.output_block
        voxels, slots = self.extents(kernel.schedule.box)
        self._largest = (voxels[0], channels, *voxels[1:])
        self.short_rows = voxels[-1] <= SHORT_ROW
        self.voxel_layout = make_layout(voxels, channels, (1, 1, 1), task.lanes)
        self.slot_layout = make_layout(slots, channels, [axis.points for axis in kernel.cuts], task.lanes)
        self.voxels = self.slots = task.scratch
        # The distance between neighbouring cells in `slots`.
        self.cell_strides = [
            stride * (1 if axis.pieces else self._per_cell(axis))
            for axis, stride in zip(self.cuts, self.slot_layout.strides, strict=True)
        ]

    def with_own_memory(self) -> "Side":
        """For a side that is not transformed."""
        self.voxels = self.slots = self.task.reserve(self.slot_layout.floats)
        return self

    def load(self, body: Body, place: Place, channels: Channels, padding: float = 0) -> None:
        """Fills `voxels` through a prologue. Padding comes after the prologue, not before it."""
        task, origin, (extents, _) = self.task, self.origin(place), self.extents(place.cells)
        starts, stops = self.inside(place)
        strides = self.voxel_layout.strides
        with task.loops(extents[:-1]) as row:
            low, high = starts[-1] - origin[-1], stops[-1] - origin[-1]
            for index, first, start, stop in zip(row[1:], origin[1:], starts[1:], stops[1:], strict=False):
                coordinate = task.coerce(INDEX, index + first)
                high = task.select((coordinate >= start) & (coordinate < stop), task.coerce(INDEX, high), 0)
            pointer = task.offset(self.voxels, dot(row, strides[:-1]))
            for begin, end in ((0, task.minimum(low, high)), (task.maximum(high, 0), extents[-1])):
                with task.loop(begin * strides[-1], end * strides[-1], task.lanes) as offset:
                    task.store(task.constant(task.vector, padding), task.offset(pointer, offset))
        self.run(body, place, channels)

    def run(self, body: Body, place: Place, channels: Channels, parts: Parts | None = None) -> None:
        """Evaluates a body on the voxels of the box that lie inside the field."""
        strides = self.voxel_layout.strides
        pointer = self.task.offset(self.voxels, -(dot(self.origin(place), strides) + channels.start))
        stage = Stage(pointer, (strides[0], 1, *strides[1:]), whole_vectors=True)
        emit_body(self.task, body, self._box(place, channels), stage=stage, parts=parts)

    def upcoming(self, body: Body, place: Place, channels: Channels, wanted: Register | None = None) -> Upcoming:
        return Upcoming(body, self._box(place, channels), self._largest, wanted)

    def _box(self, place: Place, channels: Channels) -> Box:
        starts, stops = self.inside(place)
        return Box(
            [starts[0], channels.start, *starts[1:]],
            [stops[0], channels.stop, *stops[1:]],
            channels.block,
            short_rows=self.short_rows,
        )

    def transform(self, matrices: Sequence[Matrix | None], place: Place, channels: Channels, to_slots: bool) -> None:
        if not self.transformed:
            return
        task, voxel_strides = self.task, self.voxel_layout.strides
        pairs = zip(voxel_strides, self.cuts, strict=True)
        tile_strides = [stride * (self._per_cell(axis) if axis.pieces else 1) for stride, axis in pairs]
        vectors = (channels.count + (task.lanes - 1)) // task.lanes
        with task.loops([*self.extents(place.cells)[1], vectors]) as index:
            voxels = Grid(task.offset(self.voxels, dot(index, [*tile_strides, task.lanes])), voxel_strides[1:])
            layout = self.slot_layout
            slot = task.offset(self.slots, dot(index, [*layout.strides, layout.vector_stride]))
            slots = Grid(slot, layout.position_strides)
            emit_transform(task, matrices, voxels if to_slots else slots, slots, slots if to_slots else voxels)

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
    else:
        inputs.slots = outputs.voxels = reserve(inputs.slot_layout, outputs.voxel_layout)
        inputs.voxels = outputs.slots = reserve(inputs.voxel_layout, outputs.slot_layout)
    return inputs, outputs


@contextmanager
def each_tap(task: Task, cuts: Sequence[Cut], phases: Sequence[Index]) -> Iterator[tuple[list[Index], list[Index]]]:
    """Loops over the taps that these output phases use. It yields them, and the staged inputs that they meet."""
    with ExitStack() as loops:
        taps, inputs = [], []
        for axis, phase in zip(cuts, phases, strict=True):
            used = [axis.phase_taps(each) for each in range(axis.phases)]
            columns = zip(*((len(pairs), *(pairs or [(0, 0)])[0]) for pairs in used), strict=True)
            count, tap, first = (task.pick(column, phase) for column in columns)
            index, common = loops.enter_context(task.loop(0, count)), gcd(axis.axis.spread, axis.axis.dilation)
            taps.append(tap + index * (axis.axis.spread // common))
            inputs.append(first + index * (axis.axis.dilation // common))
        yield taps, inputs


@contextmanager
def each_box_of_share(task: Task, kernel: Tiled, share: Index) -> Iterator[tuple[Index, Register]]:
    """The boxes that one share of a weight gradient sums, and whether one has gone before."""
    shares = task.tasks // (kernel.input_blocks * kernel.output_blocks)
    boxes = (task.batch + (kernel.schedule.box[0] - 1)) // kernel.schedule.box[0] * kernel.boxes_per_sample
    first = boxes * share // shares
    with task.loop(first, boxes * (share + 1) // shares) as number:
        yield number, task.coerce(INDEX, number) > first


def next_box_of_share(
    task: Task, kernel: CorrelateGradient, number: Index, *sides: tuple[Side, Channels]
) -> list[Upcoming]:
    """What the two prologues, of the inputs and then of the outputs, will read after this box."""
    place, bodies = locate_box(task, kernel, number + 1), (kernel.prologue, kernel.gradient_prologue)
    return [side.upcoming(body, place, channels) for body, (side, channels) in zip(bodies, sides, strict=True)]


def add_to_share(task: Task, sums: Sequence[tuple[Register, Register]], has_sums: Register) -> None:
    """A box is summed from zero and added once, which keeps rounding errors from growing with the volume."""
    with task.when(has_sums):
        for value, address in sums:
            task.store(value + task.load(task.vector, address), address)
    with task.when(task.assign(has_sums.type, f"xor {has_sums}, 1")):
        for value, address in sums:
            task.store(value, address)
