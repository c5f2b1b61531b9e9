"""Resampling and reductions across channels. A task stages the inputs that its box of outputs draws on."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy

from fuseline.codegen.cpu.body import Box, Stage, emit_body
from fuseline.codegen.cpu.boxes import Channels, channel_block
from fuseline.codegen.cpu.code import FLOAT, INDEX, Index, Register, dot, unravel
from fuseline.codegen.cpu.statistics import Parts
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Body, Remap
from fuseline.ir.layout import ceil_divide, dense_strides, round_up
from fuseline.ir.maps import source_ranges
from fuseline.ir.terms import AxisMap, ReduceChannels

# Minus zero is the one number that leaves every other as it is.
NOTHING = -0.0


class _Axis:
    """One axis of a task's box."""

    def __init__(self, task: Task, matrix: AxisMap | None, length: int, size: int, box: Index) -> None:
        self.task, self.matrix = task, matrix
        self.start, self.stop = box * size, task.minimum((box + 1) * size, length)
        self.low, self.high, self.staged = self.start, self.stop, size
        self.interpolates = False
        if matrix:
            ranges = source_ranges(matrix, size)
            self.low, self.high = (task.table(INDEX, ends)(box) for ends in zip(*ranges, strict=True))
            self.staged = max(high - low for low, high in ranges)
            rows = [
                list(zip(matrix.weights[a:b], matrix.sources[a:b], strict=True)) for a, b in pairwise(matrix.starts)
            ]
            self.interpolates = any(map(_is_blend, rows))
            entries = [entry for row in rows for entry in (_keeping_constants(row) if _is_blend(row) else row)]
            self._starts = task.table(INDEX, matrix.starts)
            self._sources = task.table(INDEX, [source for _, source in entries])
            self._weights = task.table(FLOAT, [weight for weight, _ in entries])

    @contextmanager
    def entries(self, output: Index) -> Iterator[tuple[Index, Register | float]]:
        """The staged inputs that an output sums, with their weights."""
        if self.matrix is None:
            yield output - self.low, 1
            return
        with self.task.loop(self._starts(output), self._starts(output + 1)) as entry:
            yield self._sources(entry) - self.low, self._weights(entry)

    def has_sources(self, output: Index) -> Register:
        if self.matrix is None:
            return self.task.constant(INDEX.of("i1"), 1)
        return self._starts(output) < self._starts(output + 1)


def _is_blend(row: list[tuple[float, int]]) -> bool:
    """Whether these weights and sources give a point between two inputs, other than their plain average."""
    return len(row) == 2 and row[0][0] != row[1][0] and math.isclose(row[0][0] + row[1][0], 1)


def _keeping_constants(blend: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """A blend that gives equal inputs back exactly, so that no norm finds rounding to magnify in a constant region.

    Its weights add up to one in float32, and the smaller goes first, whose product is too small for its error to show.
    """
    (smaller, far), (larger, near) = sorted(blend)
    larger = float(numpy.float32(larger))
    # A weight of zero would turn an infinity into a NaN.
    return [(1 - larger or smaller, far), (larger, near)]


class _Staged:
    """Scratch memory, as [depth][height][width][channel]."""

    def __init__(self, task: Task, extent: list[int], channels: int) -> None:
        self.task, self.strides = task, dense_strides([*extent, channels])[:-1]
        self.pointer = task.reserve(math.prod(extent) * channels)

    def at(self, voxel: list[Index]) -> Register:
        return self.task.offset(self.pointer, dot(voxel, self.strides))

    def run(self, body: Body, sample: Index, channels: Channels, ends: list[tuple[Index, Index]], parts: Parts) -> None:
        starts, stops = zip(*ends, strict=True)
        box = Box([sample, channels.start, *starts], [sample + 1, channels.stop, *stops], channels.block)
        origin = self.task.offset(self.pointer, -(dot(starts, self.strides) + channels.start))
        emit_body(self.task, body, box, stage=Stage(origin, (0, 1, *self.strides)), parts=parts)


def generate_remap(task: Task, kernel: Remap) -> None:
    counts = list(map(ceil_divide, kernel.extent, kernel.box))
    sample, *position, block = unravel(task.index, [*counts, ceil_divide(kernel.channels, kernel.channel_block)])
    channels = results = channel_block(task, block, kernel.channel_block, kernel.channels)
    axes = [_Axis(task, *each) for each in zip(kernel.maps, kernel.extent, kernel.box, position, strict=True)]
    width = round_up(kernel.channel_block, task.lanes)
    if reduces := isinstance(kernel.operation, ReduceChannels):
        results = Channels(0, 1, None)
    inputs = _Staged(task, [axis.staged for axis in axes], width)
    outputs = _Staged(task, list(kernel.box), task.lanes if reduces else width)
    parts = Parts(dot(position, dense_strides(counts)), kernel.boxes_per_sample, 1, kernel.epilogue[-1].stop)

    inputs.run(kernel.prologue, sample, channels, [(axis.low, axis.high) for axis in axes], parts)
    if isinstance(kernel.operation, ReduceChannels):
        _reduce(task, kernel.channels, kernel.operation.maximum, axes, inputs, outputs)
    else:
        _resample(task, width, kernel.operation.fill, axes, inputs, outputs)
    outputs.run(kernel.epilogue, sample, results, [(axis.start, axis.stop) for axis in axes], parts)


def _resample(task: Task, channels: int, fill: float, axes: list[_Axis], inputs: _Staged, outputs: _Staged) -> None:
    """Depth and height together make a row, in long loops. The map along the width then reads that row."""
    depth, height, width = axes
    row, floats = task.reserve(width.staged * channels), (width.high - width.low) * channels
    with _each_row(task, depth, height, inputs, row, floats) as (z, y):
        row_has_sources = depth.has_sources(z) & height.has_sources(y)
        with task.loop(width.start, width.stop) as x:
            sums = {offset: task.variable(task.vector, NOTHING) for offset in range(0, channels, task.lanes)}
            with width.entries(x) as (column, third):
                weight, source = task.splat(task.coerce(FLOAT, third)), task.offset(row, column * channels)
                for offset, running in sums.items():
                    number = task.load(task.vector, task.offset(source, offset))
                    running.set(task.multiply_add(number, weight, running.get()))
            has_sources = row_has_sources & width.has_sources(x)
            destination = outputs.at([z - depth.start, y - height.start, x - width.start])
            for offset, running in sums.items():
                task.store(task.select(has_sources, running.get(), fill), task.offset(destination, offset))


@contextmanager
def _each_row(
    task: Task, depth: _Axis, height: _Axis, inputs: _Staged, row: Register, floats: Index
) -> Iterator[tuple[Index, Index]]:
    """Fills `row` for each depth and height of the outputs."""
    plane_stride, line_stride, _ = inputs.strides
    with task.loop(depth.start, depth.stop) as z:
        # Two blends in turn each keep a constant, which a sum with the products of their weights would not.
        if in_turn := depth.interpolates and height.interpolates:
            blended, plane_floats = task.reserve(plane_stride), (height.high - height.low) * line_stride
            add = _start_sums(task, blended, plane_floats)
            with depth.entries(z) as (plane, weight):
                add(inputs.at([plane, 0, 0]), weight)
        with task.loop(height.start, height.stop) as y:
            add = _start_sums(task, row, floats)
            if in_turn:
                with height.entries(y) as (line, weight):
                    add(task.offset(blended, line * line_stride), weight)
            else:
                with depth.entries(z) as (plane, first), height.entries(y) as (line, second):
                    add(inputs.at([plane, line, 0]), task.coerce(FLOAT, first) * second)
            yield z, y


def _start_sums(task: Task, sums: Register, floats: Index) -> Callable[[Register, Register | float], None]:
    """Clears the sums, and returns a function that adds the numbers at an address times a weight."""
    with task.loop(0, floats, task.lanes) as offset:
        task.store(task.constant(task.vector, NOTHING), task.offset(sums, offset))

    def add(source: Register, weight: Register | float) -> None:
        weights = task.splat(task.coerce(FLOAT, weight))
        with task.loop(0, floats, task.lanes) as offset:
            number, total = (task.load(task.vector, task.offset(pointer, offset)) for pointer in (source, sums))
            task.store(task.multiply_add(number, weights, total), task.offset(sums, offset))

    return add


def _reduce(task: Task, channels: int, maximum: bool, axes: list[_Axis], inputs: _Staged, outputs: _Staged) -> None:
    lanes, neutral = task.lanes, -math.inf if maximum else 0
    combine: Callable[[Register, Register], Register] = Register.__add__
    if maximum:
        combine = lambda left, right: task.select(left > right, left, right)  # noqa: E731
    with task.loops([axis.stop - axis.start for axis in axes]) as voxel:
        source, last = inputs.at(voxel), round_up(channels, lanes) - lanes
        tail = task.load(task.vector, task.offset(source, last))
        running = task.variable(task.vector, task.select(task.lanes_below(channels - last), tail, neutral))
        with task.loop(0, last, lanes) as channel:
            running.set(combine(running.get(), task.load(task.vector, task.offset(source, channel))))
        result, distance = running.get(), 1
        while distance < min(channels, lanes):
            partners = task.constant(task.vector.of("i32"), [lane ^ distance for lane in range(lanes)])
            result = combine(
                result, task.assign(task.vector, f"shufflevector {result}, {task.vector} poison, {partners}")
            )
            distance *= 2
        task.store(result, outputs.at(voxel))
