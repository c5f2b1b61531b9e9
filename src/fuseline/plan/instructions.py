"""Turns groups into instructions: describes each kernel, and chooses its schedule."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from math import prod

from fuseline.ir.dtypes import FLOAT32, FLOAT64, DType
from fuseline.ir.graph import Convolve, Graph, MaxPool, MaxPoolGradient, Node, Reduce, WeightGradient
from fuseline.ir.kernels import (
    Access,
    Attend,
    Body,
    Correlate,
    CorrelateGradient,
    Kernel,
    Merge,
    Pack,
    Pool,
    Remap,
    Sweep,
    Tiled,
    Unpack,
)
from fuseline.ir.layout import (
    ceil_divide,
    dense_strides,
    planned,
    planned_bytes,
)
from fuseline.ir.program import Fallback, Instruction, Launch
from fuseline.ir.terms import (
    BATCH,
    CHANNEL,
    DEPTH,
    Attention,
    Constant,
    External,
    Origin,
    ReduceChannels,
    Resample,
    Shape,
    Statistic,
    Value,
)
from fuseline.perf.census import gradient_shares
from fuseline.perf.machine import Machine
from fuseline.perf.register_tiles import expansion_beside, gradient_beside
from fuseline.perf.remapping import choose_remap_box
from fuseline.perf.schedule import Scheduler, packing_rows
from fuseline.plan.bodies import BodyWriter, Partial, Signature
from fuseline.plan.expressions import Expressions
from fuseline.plan.fusion import Group
from fuseline.plan.joining import Joined, join_kernels
from fuseline.plan.layout import Layout, longest_step
from fuseline.plan.sweeps import Walk

# A convolution's result passes the caches by if it would take more of the last one than this. Its operands and
# its neighbours' need the rest. On a Zen 3 that took a twentieth off the 3D U-Net's and MobileNet's training steps.
CACHED_SHARE = 0.25


def write_instructions(
    graph: Graph,
    stored: Set[Value],
    groups: list[Group],
    layout: Layout,
    machine: Machine,
    scheduler: Scheduler,
    numbers: Iterator[int],
) -> tuple[tuple[Instruction, ...], tuple[Instruction, ...]]:
    """Forward's and backward's. `numbers` are for packed weights and the parts of sums."""
    expressions = Expressions(graph, stored)
    joined = join_kernels(groups, expressions, layout, machine)
    writer = _Writer(expressions, layout, machine, scheduler, numbers, joined)
    for group in joined.remaining(groups):
        writer.write(group)
    return tuple(writer.instructions[False]), tuple(writer.instructions[True])


class _Writer:
    """Takes groups in the order in which they run."""

    def __init__(
        self,
        expressions: Expressions,
        layout: Layout,
        machine: Machine,
        scheduler: Scheduler,
        numbers: Iterator[int],
        joined: Joined,
    ) -> None:
        self.graph, self.expressions, self.machine, self.scheduler = expressions.graph, expressions, machine, scheduler
        self.instructions: dict[bool, list[Instruction]] = {False: [], True: []}
        """By whether they belong to backward."""
        self._backward, self._origins = False, tuple[Origin, ...]()
        self._placements, self._walks, self._numbers = layout.placements, layout.walks, numbers
        self._forms, self._batch = {**layout.forms, **joined.forms}, self.graph.typical_batch
        self._merges: dict[tuple[Value, Statistic], tuple[Value, Merge]] = {}
        self._joined = joined

    def write(self, group: Group) -> None:
        origins = (origin for each in (group, *self._joined.within(group)) for origin in self._origins_of(each))
        self._backward, self._origins = group.backward, tuple(dict.fromkeys(origins))
        if group.anchor is None:
            self._sweep(group)
            return
        match group.anchor.operation:
            case External() as operation:
                self.instructions[self._backward].append(
                    Fallback(operation, group.anchor.inputs, group.anchor.outputs, self._origins)
                )
            case Attention() as operation:
                self._attend(group.anchor, operation)
            case Reduce() as operation:
                self._merge(group.anchor, operation)
            case Convolve() as operation:
                self._correlate(group, group.anchor, operation)
            case WeightGradient():
                self._weight_gradient(group.anchor)
            case MaxPool() | MaxPoolGradient():
                self._pool(group, group.anchor)
            case Resample() | ReduceChannels() as operation:
                self._remap(group, group.anchor, operation)

    def _origins_of(self, group: Group) -> tuple[Origin, ...]:
        anchor, expressions = group.anchor, self.expressions
        nodes = [node for value in group.stores for node in expressions.computing(value).nodes]
        operands = [operand for operand, _ in group.statistics]
        nodes += [
            user for operand in operands for user in self.graph.users[operand] if isinstance(user.operation, Reduce)
        ]
        operands += anchor.staged if anchor else ()
        nodes += [node for operand in operands for node in expressions.reading(operand).nodes]
        # A constant is shared by all who use it, so its origin says nothing.
        nodes = sorted((n for n in nodes if not isinstance(n.operation, Constant)), key=self.graph.order.__getitem__)
        return tuple(dict.fromkeys(node.origin for node in ([anchor, *nodes] if anchor else nodes) if node.origin))

    def _sweep(self, group: Group) -> None:
        shape = (walk := self._walks[group]).shape
        if self.machine.target.is_gpu:
            per_sample = any(self._is_per_sample(*statistic) for statistic in group.statistics)
            box, channel_block = walk.gpu_box(self.machine, bool(group.statistics), per_sample)
        else:
            box, channel_block = walk.box(self.machine)
        kernel = Sweep(shape[CHANNEL], walk.extent, box, channel_block, walk.vector_axis, ())
        moved = sum(planned_bytes(value, self._batch) for value in (*group.reads, *group.stores))
        streams = moved > self.machine.level3_bytes
        writer = BodyWriter(self.expressions, self._placements, Signature(), walk.restride, streams)
        body, outputs = self._epilogue(group, writer, walk, box[0], kernel.boxes_per_sample)
        self._launch(replace(kernel, body=body), writer.signature, outputs, shape[BATCH])

    def _epilogue(
        self, group: Group, writer: BodyWriter, walk: Walk, samples_per_box: int, boxes_per_sample: int
    ) -> tuple[Body, list[Value]]:
        shape, anchor = walk.shape, group.anchor.outputs[0] if group.anchor else None
        raw = [anchor] if anchor and anchor in self._placements else []
        stores = [*raw, *group.stores]
        outputs = [self._placements[value].buffer for value in stores]
        partials = []
        for operand, statistic in group.statistics:
            per_sample = self._is_per_sample(operand, statistic)
            samples = 1 if per_sample else samples_per_box
            sizes = (ceil_divide(shape[BATCH], samples), boxes_per_sample, statistic.partials, shape[CHANNEL])
            buffer = self._buffer(sizes, FLOAT64)
            partials.append(Partial(operand, statistic, buffer, per_sample))
            merge = Merge(statistic, shape[CHANNEL], prod(shape[DEPTH:]), boxes_per_sample, samples)
            self._merges[operand, statistic] = buffer, merge
            outputs.append(buffer)
        return writer.epilogue((0, *(group.breaks or ()), shape[CHANNEL]), anchor, stores, partials), outputs

    def _is_per_sample(self, operand: Value, statistic: Statistic) -> bool:
        operations = (user.operation for user in self.graph.users[operand])
        return any(isinstance(o, Reduce) and o.statistic is statistic and not o.over_batch for o in operations)

    def _merge(self, node: Node, operation: Reduce) -> None:
        parts, kernel = self._merges[node.inputs[0], operation.statistic]
        results = [self._placements[value].buffer for value in node.outputs]
        strides = tuple(self._placements[value].strides[:DEPTH] for value in node.outputs)
        kernel = replace(kernel, over_batch=operation.over_batch, group=operation.group, result_strides=strides)
        if not self.machine.target.is_gpu:
            kernel = replace(kernel, groups_per_task=self.machine.target.lanes)
        self._launch(kernel, _signature(parts, *results), results, node.inputs[0].shape[BATCH])

    def _correlate(self, group: Group, node: Node, operation: Convolve) -> None:
        partner, expansion = self._joined.partners.get(group), self._joined.expansions.get(group)
        x, result, (tiled, steps) = node.inputs[0], node.output, self._tiled(node, self._beside(group))
        convolution, schedule, batch = tiled.convolution, tiled.schedule, x.shape[BATCH]
        signature = _signature(self._pack(node.inputs[1], tiled, operation.transposed))
        inner = self._expansion(expansion.anchor, tiled, signature) if expansion and expansion.anchor else None
        streams = planned_bytes(result, self._batch) > self.machine.level3_bytes * CACHED_SHARE
        writer = BodyWriter(self.expressions, self._placements, signature, streams=streams)
        prologue = self._prologue(x, signature, steps, expansion.results if expansion else ())
        walk = Walk(result.shape, False, CHANNEL)
        epilogue, written = self._epilogue(group, writer, walk, schedule.box[0], tiled.boxes_per_sample)
        kernel = Correlate(convolution, schedule, tiled.lanes, prologue, epilogue, expansion=inner)
        if partner:
            sums = self._launch_with_gradient(kernel, partner.other, signature, written, batch)
            self._unpack(sums, partner.group.results[0], tiled, operation.transposed)
        else:
            self._launch(kernel, signature, written, batch)

    def _expansion(self, node: Node, depthwise: Tiled, signature: Signature) -> Correlate:
        """The layer before a depthwise one, as a part of its kernel."""
        assert isinstance(node.operation, Convolve)
        schedule = expansion_beside(depthwise.convolution, depthwise.schedule, self.machine.target)
        own = Tiled(self._forms[node].convolution, schedule, depthwise.lanes)
        argument = signature.position(self._pack(node.inputs[1], own, node.operation.transposed))
        prologue = self._prologue(node.inputs[0], signature)
        return Correlate(own.convolution, schedule, own.lanes, prologue, (), argument=argument)

    def _launch_with_gradient(
        self, kernel: Correlate, other: Value, signature: Signature, written: list[Value], batch: int
    ) -> Value:
        """The sums of the weight gradient, whose second operand is `other`."""
        sums, schedule = (
            self._sums(kernel, batch),
            gradient_beside(kernel.convolution, kernel.schedule, self.machine.target),
        )
        prologues = kernel.prologue, self._prologue(other, signature)
        part = CorrelateGradient(
            kernel.convolution, schedule, kernel.lanes, *prologues, argument=signature.position(sums)
        )
        self._launch(replace(kernel, weight_gradient=part), signature, [*written, sums], batch, sums.shape[0])
        return sums

    def _pack(self, weight: Value, tiled: Tiled, transposed: bool) -> Value:
        placement, filters = self._placements[weight], self._buffer((tiled.filters.elements,))
        access = _weight_access(0, placement.strides, weight.shape, tiled, transposed)
        pack = Pack(tiled.filters, *access, packing_rows(tiled.filters, 1, self.machine.threads))
        self._launch(pack, _signature(placement.buffer, filters), [filters], 1)
        return filters

    def _weight_gradient(self, node: Node) -> None:
        x, gradient = node.inputs
        batch, (tiled, steps) = x.shape[BATCH], self._tiled(node, self.expressions.reading(gradient).leaves)
        signature = _signature(sums := self._sums(tiled, batch))
        prologues = self._prologue(x, signature, steps), self._prologue(gradient, signature)
        kernel = CorrelateGradient(tiled.convolution, tiled.schedule, tiled.lanes, *prologues)
        self._launch(kernel, signature, [sums], batch, sums.shape[0])
        self._unpack(sums, node.output, tiled, transposed=False)

    def _sums(self, tiled: Tiled, batch: int) -> Value:
        shares = gradient_shares(tiled.convolution, batch, tiled.schedule, self.machine.threads)
        return self._buffer((shares, tiled.filters.elements))

    def _unpack(self, sums: Value, gradient: Value, tiled: Tiled, transposed: bool) -> None:
        placement = self._placements[gradient]
        access = _weight_access(1, placement.strides, gradient.shape, tiled, transposed)
        rows = packing_rows(tiled.filters, sums.shape[0], self.machine.threads)
        unpack = Unpack(tiled.filters, *access, gradient.shape[DEPTH:], rows)
        self._launch(unpack, _signature(sums, placement.buffer), [placement.buffer], sums.shape[0])

    def _pool(self, group: Group, node: Node) -> None:
        x, result, gradient = node.inputs[0], node.outputs[0], isinstance(node.operation, MaxPoolGradient)
        (tiled, steps), signature = self._tiled(node, self._beside(group)), Signature()
        writer, walk = BodyWriter(self.expressions, self._placements, signature), Walk(result.shape, False, CHANNEL)
        prologue = self._prologue(x, signature, steps)
        epilogue, written = self._epilogue(group, writer, walk, tiled.schedule.box[0], tiled.boxes_per_sample)
        winners = self._prologue(node.inputs[1], signature, steps) if gradient else ()
        if not gradient and (taps := node.outputs[1]) in self._placements:
            written.append(self._placements[taps].buffer)
            winners = writer.epilogue((0, result.shape[CHANNEL]), taps, [taps], [])
        kernel = Pool(tiled.convolution, tiled.schedule, tiled.lanes, gradient, prologue, epilogue, winners)
        self._launch(kernel, signature, written, x.shape[BATCH])

    def _remap(self, group: Group, node: Node, operation: Resample | ReduceChannels) -> None:
        (x,), result, signature = node.inputs, node.output, Signature()
        kernel = Remap(operation, x.shape[CHANNEL], result.shape[DEPTH:], (), 0, self._prologue(x, signature), ())
        kernel = choose_remap_box(kernel, planned(x.shape, self._batch)[BATCH], self.machine)
        writer, walk = BodyWriter(self.expressions, self._placements, signature), Walk(result.shape, False, CHANNEL)
        epilogue, written = self._epilogue(group, writer, walk, 1, kernel.boxes_per_sample)
        self._launch(replace(kernel, epilogue=epilogue), signature, written, x.shape[BATCH])

    def _attend(self, node: Node, operation: Attention) -> None:
        signature, target = Signature(), self.machine.target
        places = ([self._placements[value] for value in values] for values in (node.inputs, node.outputs))
        read, written = ([Access(signature.position(p.buffer), p.strides) for p in each] for each in places)
        first = 1 if operation.parts else 0
        (*batch, queries, features), keys, values = (value.shape for value in node.inputs[first : first + 3])
        sizes = tuple(batch), queries, keys[-2], features, values[-1]
        block = target.lanes * min(2, ceil_divide(queries, target.lanes))
        accesses, sums = (tuple(read[first:]), tuple(written)), min(16, target.registers * 3 // 4)
        kernel = Attend(*sizes, operation.scale, *accesses, block, sums, read[0] if first else None, operation.parts)
        self._launch(kernel, signature, [self._placements[value].buffer for value in node.outputs], 1)

    def _beside(self, group: Group) -> list[Value]:
        """What its epilogue reads and writes."""
        return [*group.results, *(leaf for value in group.stores for leaf in self.expressions.computing(value).leaves)]

    def _tiled(self, node: Node, others: Iterable[Value]) -> tuple[Tiled, Shape]:
        """With the steps of its `Form`. `others` are the fields on the side of its outputs."""
        convolution, steps = self._forms[node]
        step = longest_step(self._placements[field] for field in others if field in self._placements)
        convolution = convolution._replace(steps_in_planes=(convolution.steps_in_planes[0], step))
        batch, gradient = planned(node.inputs[0].shape, self._batch)[BATCH], isinstance(node.operation, WeightGradient)
        schedule = self.scheduler(convolution, batch, gradient, self.machine)
        return Tiled(convolution, schedule, self.machine.target.lanes), steps

    def _prologue(
        self, value: Value, signature: Signature, steps: Shape = (1, 1, 1), made: Sequence[Value] = ()
    ) -> Body:
        def restride(strides: Shape) -> Shape:
            return (*strides[:DEPTH], *map(int.__mul__, strides[DEPTH:], steps))

        return BodyWriter(self.expressions, self._placements, signature, restride).prologue(value, made)

    def _buffer(self, shape: Shape, dtype: DType = FLOAT32) -> Value:
        return Value(next(self._numbers), shape, dtype, dense_strides(shape))

    def _launch(self, kernel: Kernel, signature: Signature, outputs: list[Value], batch: int, shares: int = 1) -> None:
        arguments, tasks = tuple(signature.positions), shares * kernel.tasks(batch)
        launch = Launch(kernel, arguments, tuple(outputs), batch, tasks, self._backward, self._origins)
        self.instructions[self._backward].append(launch)


def _weight_access(argument: int, strides: Shape, shape: Shape, tiled: Tiled, transposed: bool) -> tuple[Access, int]:
    """From the first live tap, as `Pack` and `Unpack` have it. With the stride between groups."""
    (first, second, *taps), offset = strides, 0
    group_stride = first * shape[0] // tiled.filters.weight_shape[0]
    if transposed:
        offset = sum((size - 1) * stride for size, stride in zip(shape[DEPTH:], taps, strict=True))
        first, second = (first, second) if tiled.convolution.channelwise else (second, first)
        taps = [-stride for stride in taps]
    offset += sum(axis.dropped * stride for axis, stride in zip(tiled.convolution.axes, taps, strict=True))
    return Access(argument, (first, second, *taps), offset), group_stride


def _signature(*buffers: Value) -> Signature:
    return Signature({buffer: position for position, buffer in enumerate(buffers)})
