"""Evaluates a prologue or an epilogue over a box. Every kernel reads and writes its fields through this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from typing import NamedTuple

from fuseline.codegen.cpu.code import FLOAT, INDEX, POINTER, Index, Register, Type, dot
from fuseline.codegen.cpu.functions import apply
from fuseline.codegen.cpu.grids import count_voxels, each_piece, each_voxel, first_voxel
from fuseline.codegen.cpu.series import Member, Series, series_of
from fuseline.codegen.cpu.statistics import Accumulator, Parts
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.transposing import Planes, places_in_square, read_square, write_square
from fuseline.ir.grids import Grids
from fuseline.ir.kernels import ANCHOR, Access, Apply, Body, Load, Span
from fuseline.ir.layout import LINE_FLOATS, ceil_divide, step_in_planes
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, WIDTH, Constant, Function, Shape

# How often a step's value changes, which is how deep in the loops it is computed.
PER_CHANNEL, PER_SAMPLE, PER_VOXEL = range(3)
LONG_FUNCTIONS = Function.EXP, Function.LOG, Function.DIVIDE
HALF_BITS = Type("i16")


@dataclass(frozen=True)
class Box:
    """Half-open ranges along the five axes of a field."""

    starts: Sequence[Index]
    stops: Sequence[Index]
    channel_block: int | None = None
    """The channel range starts at a multiple of this. None says that it covers all channels."""
    whole_vectors: bool = False
    """Whether the range along the width is known to hold a whole number of vectors."""
    ahead: Shape = (0, 0, 0, 1, 0)
    """How far ahead to prefetch. Short rows end before the hardware's prefetchers notice them."""
    streams: int = 1
    """In how many places each row is walked at once."""
    short_rows: bool = False
    """Whether a row may be summed in float32, which is several times quicker than float64."""
    has_halo: bool = False
    """If so, its rows need not start at a multiple of a vector."""
    grids: Sequence[Grids | None] = (None, None, None)
    """Along depth, height and width. Where they are set, the range is one of their places."""


@dataclass(frozen=True)
class Stage:
    """The anchor's side of a body: scratch memory, addressed with the box's coordinates."""

    pointer: Register
    strides: Shape
    whole_vectors: bool = False
    """Whether each voxel has room up to the end of its last vector of channels, and nothing relies on those lanes."""


def emit_body(
    task: Task, body: Body, box: Box, vector_axis: int = CHANNEL, stage: Stage | None = None, parts: Parts | None = None
) -> None:
    for series in series_of(body):
        with _within(task, box, series.first.span) as own, series.each(task) as member:
            _SegmentWriter(task, series, member, own, vector_axis, stage, parts).emit()


@contextmanager
def _within(task: Task, box: Box, span: Span | None) -> Iterator[Box]:
    """The part of the box that lies in the span, once its numbers are there."""
    if span is None:
        yield box
        return
    starts, stops, grids, axis = list(box.starts), list(box.stops), list(box.grids), span.axis
    if dilated := grids[axis - DEPTH]:
        grids[axis - DEPTH] = dilated._replace(lowest=span.start, voxels=min(span.stop, dilated.voxels))
    else:
        starts[axis], stops[axis] = task.maximum(starts[axis], span.start), task.minimum(stops[axis], span.stop)
    with task.when(task.coerce(INDEX, starts[axis]) < stops[axis]):
        if span.signal is not None:
            wait = task.assign(INDEX, f"load atomic i64, {task.argument(span.signal)} acquire, align 8")
            with task.when(wait > 0):
                task.emit(f"call void {task.convert('inttoptr', wait, POINTER).name}()")
        yield replace(box, starts=starts, stops=stops, grids=grids, has_halo=box.has_halo or axis == WIDTH)


class _Position(NamedTuple):
    in_field: Sequence[Index]
    in_stage: Sequence[Index]
    squares: Mapping[Access, Register] = {}
    """Where its vector is, of the fields that are transposed."""


def _position(sample: Index, channel: Index, voxel: Sequence[tuple[Index, Index]]) -> _Position:
    in_field, in_stage = zip(*voxel, strict=True)
    return _Position((sample, channel, *in_field), (sample, channel, *in_stage))


@dataclass
class _Column:
    """One of the vectors that an iteration over voxels handles."""

    channel: Index
    mask: Register | None
    values: dict[int, Register]
    accumulators: dict[int, Accumulator]


class _SegmentWriter:
    def __init__(
        self,
        task: Task,
        series: Series,
        member: Member,
        box: Box,
        vector_axis: int,
        stage: Stage | None,
        parts: Parts | None,
    ) -> None:
        self.series, self.member, segment = series, member, series.first
        self.task, self.segment, self.box, self.vector_axis, self.parts = task, segment, box, vector_axis, parts
        self.sources: dict[Access, tuple[Register, Shape, Index]] = {}
        for access in segment.accesses:
            if access.argument == ANCHOR:
                assert stage is not None
                self.sources[access] = (
                    task.offset(stage.pointer, member.start * stage.strides[CHANNEL]),
                    stage.strides,
                    0,
                )
            else:
                pointer, offset = member.places[access]
                self.sources[access] = pointer, access.strides, offset
        self.levels: list[int] = []
        for step in segment.steps:
            if isinstance(step, Load):
                strides = self.sources[step.access][1]
                self.levels.append(PER_VOXEL if any(strides[DEPTH:]) else PER_SAMPLE if strides[BATCH] else PER_CHANNEL)
            else:
                operands = step.operands if isinstance(step, Apply) else ()
                self.levels.append(max((self.levels[operand] for operand in operands), default=PER_CHANNEL))
        # A block boundary inside a segment that starts off the vector grid shifts the lanes.
        block = box.channel_block
        fits_block = block is None or gcd(series.grain, block) % task.lanes == 0
        self.on_grid = not box.has_halo if vector_axis == WIDTH else fits_block
        # On a Zen 3, masked stores were a fifth of an RGB stem. The next segment writes over what spills into it.
        self.stages_whole_vectors = (
            stage is not None and stage.whole_vectors and self.on_grid and series.grain % task.lanes == 0
        )
        self._channel_stop: Index | None = None
        """Set if the last vector may be ragged."""

    def emit(self) -> None:
        task, box, segment = self.task, self.box, self.segment
        start = task.maximum(box.starts[CHANNEL], self.member.start)
        stop = task.minimum(box.stops[CHANNEL], self.member.stop)
        width, unroll = (task.lanes, self._unroll()) if self.vector_axis == CHANNEL else (1, 1)
        ragged = width > 1 and not (self.on_grid and (segment.stop - segment.start) % width == 0)
        self._channel_stop = stop if ragged else None
        with task.loop(start, stop, width * unroll) as first:
            channels = [first + index * width for index in range(unroll)]
            columns = [_Column(c, task.lanes_below(stop - c) if ragged else None, {}, {}) for c in channels]
            for column in columns:
                self._evaluate(column.values, PER_CHANNEL, self._first_voxel(box.starts[BATCH], column), column.mask)
                self._begin(column, box.starts[BATCH], per_sample=False)
            with task.loop(box.starts[BATCH], box.stops[BATCH]) as sample:
                for column in columns:
                    self._evaluate(column.values, PER_SAMPLE, self._first_voxel(sample, column), column.mask)
                    self._begin(column, sample, per_sample=True)
                self._voxels(sample, columns)
                self._finish(columns, sample, per_sample=True)
            self._finish(columns, box.starts[BATCH], per_sample=False)

    def _unroll(self) -> int:
        """Neighbouring vectors are taken together, so that memory is walked in order."""
        if not self.on_grid:
            return 1
        lanes, segment, block = self.task.lanes, self.segment, self.box.channel_block
        vectors = ceil_divide(segment.stop - segment.start, lanes)
        if block is not None:
            vectors = gcd(vectors, block // lanes, self.series.grain // lanes)
        return max(unroll for unroll in (1, 2, 3, 4) if vectors % unroll == 0)

    def _voxels(self, sample: Index, columns: list[_Column]) -> None:
        task, box = self.task, self.box
        with (
            each_voxel(task, box.grids[0], box.starts[2], box.stops[2]) as depth,
            each_voxel(task, box.grids[1], box.starts[3], box.stops[3]) as height,
        ):

            def positions(width: tuple[Index, Index]) -> list[_Position]:
                return [_position(sample, column.channel, (depth, height, width)) for column in columns]

            if steps := {access: step for access in self.sources if (step := self._step_in_planes(access))}:
                self._transposed_row(columns, steps, positions)
            else:
                with self._row() as width:
                    self._voxel(columns, positions(width))
            for column in columns:
                for accumulator in column.accumulators.values():
                    accumulator.end_row()

    def _step_in_planes(self, access: Access) -> int:
        """Zero unless it is transposed."""
        if access.argument == ANCHOR or access.packed or access.half or self.vector_axis != CHANNEL:
            return 0
        grids = self.box.grids[-1]
        step = step_in_planes(access.strides) * (grids.step if grids else 1)
        return step if step < self.task.lanes else 0

    def _transposed_row(
        self,
        columns: list[_Column],
        steps: dict[Access, int],
        positions: Callable[[tuple[Index, Index]], list[_Position]],
    ) -> None:
        task, segment, lanes = self.task, self.segment, self.task.lanes
        squares = {access: task.allocate(task.vector, len(columns) * lanes) for access in steps}
        written = {store.access for store in segment.stores}
        read = {step.access for step in segment.steps if isinstance(step, Load)}
        most = min(places_in_square(lanes, step) for step in steps.values())
        with each_piece(task, self.box.grids[-1], self.box.starts[WIDTH], self.box.stops[WIDTH], most) as (
            count,
            voxel,
        ):

            def turn(function: Callable[..., None], access: Access) -> None:
                pointer, element, stride = self._locate(access, positions(voxel(0))[0])
                ahead = dot(self.box.ahead[:WIDTH], access.strides[:WIDTH]) or 4 * LINE_FLOATS
                with task.loop(0, len(columns) * lanes, lanes) as first:
                    stop: Index = lanes
                    if self._channel_stop is not None:
                        is_whole = self.box.channel_block is None and segment.stop - segment.start < lanes
                        stop = (
                            segment.stop - segment.start
                            if is_whole
                            else self._channel_stop - columns[0].channel - first
                        )
                    planes = Planes(task.offset(pointer, element + first * stride), stride, 0, stop)
                    function(task, planes, count, steps[access], ahead, task.offset(squares[access], first * lanes))

            for access in filter(read.__contains__, steps):
                turn(read_square, access)
            with task.loop(0, count) as index:
                places = [
                    position._replace(
                        squares={a: task.offset(squares[a], (column * lanes + index) * lanes) for a in steps}
                    )
                    for column, position in enumerate(positions(voxel(index)))
                ]
                self._voxel(columns, places)
            for access in filter(written.__contains__, steps):
                turn(write_square, access)

    def _voxel(self, columns: list[_Column], positions: Sequence[_Position]) -> None:
        tail = self._width_mask(positions[0].in_field[WIDTH])
        for position in positions[:: max(1, LINE_FLOATS // self.task.lanes)]:
            self._prefetch(position)
        places = [(each, at, each.mask if tail is None else tail) for each, at in zip(columns, positions, strict=True)]
        evaluations = [partial(self._evaluate, each.values, PER_VOXEL, at, mask) for each, at, mask in places]
        if is_long := any(isinstance(step, Apply) and step.function in LONG_FUNCTIONS for step in self.segment.steps):
            self.task.interleave(evaluations)
        for evaluate, (column, position, mask) in zip(evaluations, places, strict=True):
            if not is_long:
                evaluate()
            for store in self.segment.stores:
                self._store(column.values[store.step], store.access, position, mask)
            for index, accumulator in column.accumulators.items():
                accumulator.add(column.values[self.segment.accumulations[index].step], tail)

    @contextmanager
    def _row(self) -> Iterator[tuple[Index, Index]]:
        task, start, stop, streams = self.task, self.box.starts[WIDTH], self.box.stops[WIDTH], self.box.streams
        step = task.lanes if self.vector_axis == WIDTH else 1
        if grids := self.box.grids[-1]:
            with each_voxel(task, grids, start, stop) as voxel:
                yield voxel
        elif streams == 1:
            with task.loop(start, stop, step) as width:
                yield width, width
        else:
            piece = (stop - start + (streams * step - 1)) // (streams * step) * step
            with task.loop(start, start + piece, step) as first, task.loop(first, stop, piece) as width:
                yield width, width

    def _prefetch(self, position: _Position) -> None:
        for access in self.sources:
            if access.argument != ANCHOR and not access.packed and not self._bypasses_cache(access):
                pointer, element, stride = self._locate(access, position)
                if stride == 1 and (distance := dot(self.box.ahead, access.strides)) != 0:
                    self.task.prefetch(self.task.offset(pointer, element + distance, _element(access)), level=1)

    def _bypasses_cache(self, access: Access) -> bool:
        """Such stores must be whole, aligned vectors. Every tensor that we allocate starts on a cache line."""
        if self.vector_axis == WIDTH:
            whole = self.box.whole_vectors
        else:
            whole = (self.segment.stop - self.segment.start) % self.task.lanes == 0
        return access.streamed and whole and self._is_aligned(access)

    def _is_aligned(self, access: Access) -> bool:
        """Whether each vector is a run of elements that starts at a multiple of its length."""
        others = [
            *self.series.offsets(access),
            *(s for axis, s in enumerate(access.strides) if axis != self.vector_axis),
        ]
        return access.strides[self.vector_axis] == 1 and self.on_grid and all(n % self.task.lanes == 0 for n in others)

    def _width_mask(self, width: Index) -> Register | None:
        if self.vector_axis == CHANNEL or self.box.whole_vectors:
            return None
        return self.task.lanes_below(self.box.stops[WIDTH] - width)

    def _first_voxel(self, sample: Index, column: _Column) -> _Position:
        starts = zip(self.box.grids, self.box.starts[DEPTH:], strict=True)
        return _position(sample, column.channel, [first_voxel(self.task, *each) for each in starts])

    def _begin(self, column: _Column, sample: Index, per_sample: bool) -> None:
        for index, accumulation in enumerate(self.segment.accumulations):
            if accumulation.per_sample == per_sample:
                # LLVM drops all of this but the steps that lead to a pivot, if the statistic wants one.
                values, position = dict(column.values), self._first_voxel(sample, column)
                tail = self._width_mask(position.in_field[WIDTH])
                for level in (PER_SAMPLE, PER_VOXEL):
                    self._evaluate(values, level, position, column.mask if tail is None else tail)
                first = values[accumulation.step]
                column.accumulators[index] = Accumulator(
                    self.task, accumulation, first, self.vector_axis == CHANNEL, self.box.short_rows
                )

    def _finish(self, columns: list[_Column], sample: Index, per_sample: bool) -> None:
        for column in columns:
            for accumulator in column.accumulators.values():
                if accumulator.accumulation.per_sample == per_sample:
                    assert self.parts is not None
                    count: Index = 1
                    for axis in range(DEPTH, RANK) if per_sample else (BATCH, *range(DEPTH, RANK)):
                        grids = self.box.grids[axis - DEPTH] if axis >= DEPTH else None
                        count = count * count_voxels(self.task, grids, self.box.starts[axis], self.box.stops[axis])
                    accumulator.write(self.parts, sample, column.channel, count, column.mask)

    def _evaluate(self, values: dict[int, Register], level: int, position: _Position, mask: Register | None) -> None:
        for index, step in enumerate(self.segment.steps):
            if self.levels[index] != level:
                continue
            if isinstance(step, Load):
                values[index] = self._load(step.access, position, mask)
            elif isinstance(step, Constant):
                values[index] = self.task.constant(self.task.vector, step.value)
            else:
                values[index] = apply(self.task, step.function, *(values[operand] for operand in step.operands))

    def _locate(self, access: Access, position: _Position) -> tuple[Register, Index, int]:
        """The base pointer, the first lane's element, and the distance between lanes."""
        pointer, strides, offset = self.sources[access]
        coordinates = position.in_stage if access.argument == ANCHOR else position.in_field
        element = dot(coordinates, strides) + (offset - self.member.start * strides[CHANNEL])
        return pointer, element, strides[self.vector_axis]

    def _load(self, access: Access, position: _Position, mask: Register | None) -> Register:
        task = self.task
        if (square := position.squares.get(access)) is not None:
            return task.load(task.vector, square)
        pointer, element, stride = self._locate(access, position)
        if access.packed:
            return self._load_bits(access, pointer, element, stride, mask)
        kind = _element(access)
        first = task.offset(pointer, element, kind)
        if stride == 0:
            value = task.splat(task.load(kind, first))
        else:
            value = task.load(task.vector.of(kind.element), task.strided(first, stride, kind), mask)
        if access.half:
            return task.convert("fpext", task.convert("bitcast", value, task.vector.of("half")), task.vector)
        return value

    def _load_bits(
        self, access: Access, pointer: Register, element: Index, stride: int, mask: Register | None
    ) -> Register:
        task, lanes = self.task, self.task.lanes
        word, bits = _word(lanes), task.vector.of("i1")
        if self._is_aligned(access):
            value = task.load(word, task.offset(pointer, element // lanes, word))
            return task.convert("bitcast", task.convert("trunc", value, Type(f"i{lanes}")), bits)
        steps = task.constant(task.vector.of("i64"), [lane * stride for lane in range(lanes)])
        elements = task.splat(task.coerce(Type("i64"), element)) + steps
        words = task.load(task.vector.of(word.element), task.offset(pointer, elements // lanes, word), mask)
        return task.convert("trunc", words >> task.convert("trunc", elements % lanes, words.type), bits)

    def _store(self, value: Register, access: Access, position: _Position, mask: Register | None) -> None:
        task = self.task
        pointer, element, stride = self._locate(access, position)
        if (square := position.squares.get(access)) is not None:
            task.store(value, square)
        elif access.packed:
            word = _word(task.lanes)
            bits = task.convert("zext", task.convert("bitcast", value, Type(f"i{task.lanes}")), word)
            task.store(bits, task.offset(pointer, element // task.lanes, word))
        elif self._bypasses_cache(access):
            task.stream(value, task.offset(pointer, element))
        elif access.argument == ANCHOR and self.stages_whole_vectors:
            task.store(value, task.offset(pointer, element))
        else:
            kind = _element(access)
            if access.half:
                value = task.convert("fptrunc", value, task.vector.of("half"))
                value = task.convert("bitcast", value, task.vector.of(kind.element))
            # Only a unit axis has stride zero in an output, and then the mask keeps one lane.
            task.store(value, task.strided(task.offset(pointer, element, kind), stride or 1, kind), mask)


def _element(access: Access) -> Type:
    return HALF_BITS if access.half else FLOAT


def _word(lanes: int) -> Type:
    return Type(f"i{max(lanes, 8)}")
