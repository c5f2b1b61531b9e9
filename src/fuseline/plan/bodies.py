"""Turns expressions into the straight-line code of a prologue or an epilogue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from fuseline.ir.dtypes import FLOAT16
from fuseline.ir.graph import ChannelSlice, Concatenate, Extend, Node, Pointwise
from fuseline.ir.kernels import ANCHOR, Access, Accumulate, Apply, Body, Load, Segment, Span, Step, Store
from fuseline.ir.layout import ceil_divide
from fuseline.ir.terms import CHANNEL, RANK, Constant, Function, Shape, Statistic, Value
from fuseline.plan.expressions import Expressions


@dataclass(frozen=True)
class Placement:
    """Where a field lies in memory."""

    buffer: Value
    strides: Shape
    packed: bool = False


@dataclass(frozen=True)
class Partial:
    """The buffer into which a statistic's parts go."""

    operand: Value
    statistic: Statistic
    buffer: Value
    per_sample: bool


@dataclass
class Signature:
    """A kernel's arguments, numbered in the order of their first use."""

    positions: dict[Value, int] = field(default_factory=dict)

    def position(self, buffer: Value) -> int:
        return self.positions.setdefault(buffer, len(self.positions))


@dataclass(frozen=True)
class _Use:
    """A value as one segment sees it."""

    value: Value
    channel: int
    """The value's channel at the segment's first."""
    moves: bool
    """False under a broadcast along channels."""


@dataclass
class BodyWriter:
    expressions: Expressions
    placements: Mapping[Value, Placement]
    signature: Signature
    restride: Callable[[Shape], Shape] = tuple
    """From a field's strides to those along the kernel's own axes."""
    streams: bool = False
    shift: tuple[int, int] = (0, 0)
    """An axis, and the place along it at which the fields that are read begin."""

    def prologue(self, value: Value, made: Sequence[Value] = ()) -> Body:
        """`made` are not in memory: the result of an anchor within the kernel, and then what follows from it."""
        if isinstance((node := self.expressions.graph.producers[value]).operation, Extend):
            return self._with_halos(node, node.operation)
        breaks = self.expressions.reading(value).breaks
        segments = []
        for start, stop in pairwise((0, *breaks, value.shape[CHANNEL])):
            steps: dict[Step, int] = {}
            result = self._evaluate(_use(value, start), steps, {}, made, made[0] if made else None)
            segments.append(Segment(start, stop, tuple(steps), (Store(result, Access(ANCHOR)),)))
        return tuple(segments)

    def _with_halos(self, node: Node, operation: Extend) -> Body:
        axis, shape, count = operation.axis, node.output.shape, len(operation.places)
        signal = next((self.signature.position(self.placements[each].buffer) for each in node.inputs[count:]), None)
        step, segments = self.restride((1,) * RANK)[axis], list[Segment]()

        def add(body: Body, start: int, stop: int, is_halo: bool, signal: int | None = None) -> None:
            span = Span(
                axis, ceil_divide(max(start, 0), step), ceil_divide(min(stop, shape[axis]), step), is_halo, signal
            )
            segments.extend(segment._replace(span=span) for segment in body if span.start < span.stop)

        covered = [
            (place, place + part.shape[axis]) for place, part in zip(operation.places, node.inputs, strict=False)
        ]
        for number, (part, (start, stop)) in enumerate(zip(node.inputs, covered, strict=False)):
            add(replace(self, shift=(axis, start)).prologue(part), start, stop, number > 0, signal if number else None)
        filler = Segment(0, shape[CHANNEL], (Constant(operation.fill),), (Store(0, Access(ANCHOR)),))
        for (_, start), (stop, _) in pairwise([(0, 0), *sorted(covered), (shape[axis], 0)]):
            add((filler,), start, stop, is_halo=True)
        return tuple(segments)

    def epilogue(
        self, bounds: Sequence[int], anchor: Value | None, stores: Sequence[Value], partials: Sequence[Partial]
    ) -> Body:
        segments = []
        for start, stop in pairwise(bounds):
            steps: dict[Step, int] = {}
            known: dict[_Use, int] = {}
            roots = [*stores, *(partial.operand for partial in partials)]
            results = {root: self._evaluate(_use(root, start), steps, known, stores, anchor) for root in roots}
            written = tuple(Store(results[value], self._access(_use(value, start), self.streams)) for value in stores)
            accumulations = tuple(
                Accumulate(results[p.operand], self.signature.position(p.buffer), p.statistic, p.per_sample)
                for p in partials
            )
            segments.append(Segment(start, stop, tuple(steps), written, accumulations))
        return tuple(segments)

    def _evaluate(
        self, root: _Use, steps: dict[Step, int], known: dict[_Use, int], own: Sequence[Value], anchor: Value | None
    ) -> int:
        """Adds the steps that the root needs. It keeps its own stack, as chains can be thousands of nodes long."""
        pending = [root]
        while pending:
            use = pending[-1]
            computed = use.value is not anchor and (use.value in own or self.expressions.is_inlined(use.value))
            operands = self._operands(use) if computed else []
            if missing := [operand for operand in operands if operand not in known]:
                pending.extend(reversed(missing))
                continue
            pending.pop()
            operation = self.expressions.graph.producers[use.value].operation
            step: Step
            if not computed:
                step = Load(Access(ANCHOR) if use.value is anchor else self._access(use))
            elif isinstance(operation, Constant):
                step = operation
            elif isinstance(operation, Pointwise) and operation.function is not Function.COPY:
                step = Apply(operation.function, tuple(known[operand] for operand in operands))
            else:
                known[use] = known[operands[0]]
                continue
            known[use] = steps.setdefault(step, len(steps))
        return known[root]

    def _operands(self, use: _Use) -> list[_Use]:
        node, channel = self.expressions.graph.producers[use.value], use.channel
        inputs = node.inputs
        if isinstance(node.operation, ChannelSlice):
            channel += node.operation.start
        elif isinstance(node.operation, Concatenate):
            while channel >= inputs[0].shape[CHANNEL]:
                channel, inputs = channel - inputs[0].shape[CHANNEL], inputs[1:]
            inputs = inputs[:1]
        return [_use(value, channel, use.moves) for value in inputs]

    def _access(self, use: _Use, streamed: bool = False) -> Access:
        placement = self.placements[use.value]
        strides = list(self.restride(placement.strides))
        offset = use.channel * strides[CHANNEL] - self.shift[1] * placement.strides[self.shift[0]]
        strides[CHANNEL] *= use.moves
        position, is_half = self.signature.position(placement.buffer), placement.buffer.dtype == FLOAT16
        return Access(position, tuple(strides), offset, placement.packed, streamed and not is_half, is_half)


def _use(value: Value, channel: int, moves: bool = True) -> _Use:
    return _Use(value, 0, False) if value.shape[CHANNEL] == 1 else _Use(value, channel, moves)
