"""Finds the outputs of a staged box whose window is *flat*: all the voxels that it reads are equal, in each channel."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from math import gcd
from operator import mul, or_

from fuseline.codegen.cpu.boxes import Place
from fuseline.codegen.cpu.code import INDEX, Index, Register, Type, dot
from fuseline.codegen.cpu.staging import Side
from fuseline.codegen.cpu.task import Task
from fuseline.ir.layout import ceil_divide
from fuseline.ir.tiling import Axis, live_taps

BYTE = Type("i8")


class FlatWindows:
    """Lists here run along batch, depth, height and width."""

    def __init__(
        self, task: Task, inputs: Side, outputs: Side, place: Place, channels: int, used: Index | None = None
    ) -> None:
        """`used` are the channels that this task really has, if only the run tells."""
        self._used = channels if used is None else used
        self.task, self.inputs, self.outputs, self.place, self.channels = task, inputs, outputs, place, channels
        self.axes = [Axis(1, 1), *(each.axis for each in inputs.cuts[1:])]
        self._windows = [[_window(axis, phase) for phase in range(axis.spread)] for axis in self.axes]
        self._gaps = [windows[0].step for windows in self._windows]
        self._voxel_floats = inputs.voxel_layout.strides[-1]
        self._steps = [stride // self._voxel_floats for stride in inputs.voxel_layout.strides]
        self._staged = dot([extent - 1 for extent in inputs.extents(place.cells)[0]], self._steps) + 1
        self._counts = [stop - start for start, stop in zip(*outputs.inside(place), strict=True)]
        # Maps with a byte for each staged voxel, and room for a vector of them to run past the end.
        floats = ceil_divide(inputs.voxel_layout.floats // self._voxel_floats, 4) + task.lanes
        long_axes = (axis for axis, windows in enumerate(self._windows) if max(map(len, windows)) > 1)
        self._like_next = {axis: task.reserve(floats) for axis in long_axes}
        self._starts_flat = task.reserve(floats)

    @property
    def output_count(self) -> Index:
        return reduce(mul, self._counts)

    def may_exist(self) -> Register:
        """Compares so few pairs of neighbours that each window within the field just holds one.

        This is all that other data pay: for 3x3x3 taps, one vector of one voxel in eighteen.
        """
        found = self.task.variable(INDEX, 0)
        # A dilated window has only single voxels in a row.
        shortest = [min((len(w) for w in windows if w and w.step == 1), default=1) for windows in self._windows]
        best = max(reversed(range(len(shortest))), key=shortest.__getitem__)
        # The phases of a transposed convolution can have windows that are each long along another axis.
        for axis in [best] if shortest[best] > 1 else self._like_next:
            with self._each_probe(axis, shortest) as position, ExitStack() as conditions:
                voxel = dot(position, self._steps)
                conditions.enter_context(self.when_equal(self._voxel(voxel), self._voxel(voxel + self._to_next(axis))))
                # In a scan of whole numbers, some pair of nearly every box is equal by chance.
                for across, length in enumerate(shortest):
                    if across != axis and length > 1:
                        conditions.enter_context(self.task.when(self._is_like_a_neighbour(position, across)))
                found.set(1)
        return found.get() > 0

    def compare_neighbours(self) -> None:
        """Rows and planes run on into each other here. No window reaches across such a seam."""
        task = self.task
        with task.loop(0, self._staged) as voxel:
            others = [
                self._voxel(task.minimum(voxel + self._to_next(axis), self._staged - 1)) for axis in self._like_next
            ]
            for flags, equal in zip(self._like_next.values(), self._equal(self._voxel(voxel), others), strict=True):
                task.store(task.convert("zext", equal, BYTE), task.offset(flags, voxel, BYTE))

    @contextmanager
    def each(self, phases: Sequence[Index]) -> Iterator[tuple[Register, Register]]:
        """After `compare_neighbours`, the addresses of each such output of these phases, and of its first voxel."""
        task, pairs = self.task, list(zip(self._windows, phases, strict=True))
        self._mark([task.pick([len(window) for window in windows], phase) for windows, phase in pairs])
        firsts = [task.pick([window.start for window in windows], phase) for windows, phase in pairs]
        with ExitStack() as loops:
            output: list[Index] = []
            corner: list[Index] = []
            for axis, phase, count, first in zip(self.axes, phases, self._counts, firsts, strict=True):
                output.append(loops.enter_context(task.loop(phase, count, axis.spread)))
                corner.append(output[-1] // axis.spread * axis.stride + first)
            voxel = dot(corner, self._steps)
            with task.when(task.load(BYTE, task.offset(self._starts_flat, voxel, BYTE)) > 0):
                yield (
                    task.offset(self.outputs.voxels, dot(output, self.outputs.voxel_layout.strides)),
                    self._voxel(voxel),
                )

    @contextmanager
    def when_equal(self, first: Register, second: Register) -> Iterator[None]:
        """Voxels that differ nearly always do so in their first vector of channels."""
        task, lanes = self.task, self.task.lanes
        with (
            task.when(self._equal(first, [second], range(min(lanes, self.channels)))[0]),
            task.when(self._equal(first, [second], range(lanes, self.channels))[0]),
        ):
            yield

    @contextmanager
    def _each_probe(self, along: int, lengths: Sequence[int]) -> Iterator[list[Index]]:
        """The staged positions of the pairs' first voxels."""
        task, inputs = self.task, self.inputs
        with ExitStack() as loops:
            position = []
            ranges = zip(*inputs.inside(self.place), inputs.origin(self.place), lengths, strict=True)
            for axis, (start, stop, origin, length) in enumerate(ranges):
                step, first = length, start + (length - 1)
                if axis == along:
                    # For three taps the pairs start at odd places, so upsampling by two does not make them equal.
                    step = max(length - 1, 1)
                    first, stop = start // step * step + (step - 1), stop - self._gaps[axis]
                position.append(loops.enter_context(task.loop(first - origin, stop - origin, step)))
            yield position

    def _is_like_a_neighbour(self, position: Sequence[Index], axis: int) -> Register:
        """In its first vector of channels. A probe always has a voxel before it, but not always one after."""
        task, voxel, step = self.task, dot(position, self._steps), self._steps[axis]
        has_next = task.coerce(INDEX, position[axis] + 1) < self.inputs.extents(self.place.cells)[0][axis]
        after = task.select(has_next, task.coerce(INDEX, voxel + step), voxel - step)
        neighbours = [self._voxel(voxel - step), self._voxel(after)]
        return reduce(or_, self._equal(self._voxel(voxel), neighbours, range(min(task.lanes, self.channels))))

    def _mark(self, lengths: Sequence[Index]) -> None:
        """Grows a window from each voxel, an axis at a time. It is flat if its slices are, and their corners equal."""
        task, flags = self.task, Type("i8", 4 * self.task.lanes)
        with task.loop(0, self._staged, 4 * task.lanes) as voxel:
            task.store(task.constant(flags, 1), task.offset(self._starts_flat, voxel, BYTE))
        for axis, like_next in self._like_next.items():
            step = self._to_next(axis)
            reach = task.maximum(lengths[axis] - 1, 0) * step
            with task.loop(0, self._staged - reach, 4 * task.lanes) as voxel:
                address = task.offset(self._starts_flat, voxel, BYTE)
                flat = task.variable(flags, task.load(flags, address))
                with task.loop(0, reach, step) as distance:
                    joined = task.load(flags, task.offset(like_next, voxel + distance, BYTE))
                    flat.set(flat.get() & joined & task.load(flags, task.offset(address, distance + step, BYTE)))
                task.store(flat.get(), address)

    def _equal(self, voxel: Register, others: Sequence[Register], channels: range | None = None) -> list[Register]:
        """A NaN equals nothing. Nor do the lanes past the last channel hold anything, so they are left out."""
        task, lanes, words = self.task, self.task.lanes, self.task.vector.of("i32")
        channels = range(self.channels) if channels is None else channels
        whole = channels.start + len(channels) // lanes * lanes
        # As words, because AVX2 would pack and unpack a vector of bits in every iteration.
        agreed = [task.variable(words, -1) for _ in others]
        for start, stop in ((channels.start, whole), (whole, channels.stop)):
            if start < stop:
                unused = task.convert("sext", ~task.lanes_below(task.minimum(stop, self._used) - start), words)
                with task.loop(start, stop, lanes) as channel:
                    value = task.load(task.vector, task.offset(voxel, channel))
                    for other, so_far in zip(others, agreed, strict=True):
                        same = task.compare("eq", value, task.load(task.vector, task.offset(other, channel)))
                        so_far.set(so_far.get() & (task.convert("sext", same, words) | unused))
        return [task.compare("eq", task.convert("bitcast", a.get() < 0, Type(f"i{lanes}")), -1) for a in agreed]

    def _to_next(self, axis: int) -> int:
        """In staged voxels, from one of a window's to the next."""
        return self._gaps[axis] * self._steps[axis]

    def _voxel(self, number: Index) -> Register:
        return self.task.offset(self.inputs.voxels, number * self._voxel_floats)


def _window(axis: Axis, phase: int) -> range:
    """The staged inputs that this phase's first output reads."""
    met, gap = list(live_taps(axis, phase).values()), axis.dilation // gcd(axis.spread, axis.dilation)
    return range(met[0], met[-1] + 1, gap) if met else range(0, 0, gap)
