"""Decides where each stored field lies in memory: along the vectors of the kernel that writes it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from fuseline.ir.dtypes import INT16, UINT8
from fuseline.ir.graph import Anchor, Convolve, MaxPool, MaxPoolGradient, Node, Reduce, View, WeightGradient
from fuseline.ir.layout import channels_last, dense_strides, planned, round_up, significant, step_in_planes
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, WIDTH, Shape, Value
from fuseline.ir.tiling import Convolution, describe_convolution, without_unread_end
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import filling_vectors
from fuseline.plan.bodies import Placement
from fuseline.plan.expressions import Expressions
from fuseline.plan.fusion import Group
from fuseline.plan.simplify import feeding_prologues
from fuseline.plan.sweeps import Walk, choose_walk

Windowed = Convolve | WeightGradient | MaxPool | MaxPoolGradient


class Form(NamedTuple):
    """How a kernel with a window fills its vectors, and the step at which it reads each axis."""

    convolution: Convolution
    steps: Shape


@dataclass(frozen=True)
class Layout:
    placements: Mapping[Value, Placement]
    """Of the fields that reach memory, and of no others."""
    walks: Mapping[Group, Walk]
    """Of the groups that have no anchor, or a planar one."""
    forms: Mapping[Node, Form]
    """Of the anchors that have a window."""


def choose_layout(expressions: Expressions, groups: list[Group], machine: Machine, numbers: Iterator[int]) -> Layout:
    """`numbers` are for the buffers of masks."""
    graph = expressions.graph
    # A field that we compute for the caller is allocated as the tensor that the caller is to see.
    views = (node for node in graph.nodes if isinstance(node.operation, View))
    exported = {node.inputs[0]: node.output for node in views if graph.is_ours(node.inputs[0])}
    placements = {
        value: Placement(exported.get(base := graph.base(value), base), significant(value.shape, value.strides))
        for value in graph.users
        if value.strides is not None
    }
    read, feeding = {value for group in groups for value in group.reads}, feeding_prologues(graph)
    walks: dict[Group, Walk] = {}
    forms: dict[Node, Form] = {}

    def place(value: Value, walk: Walk) -> None:
        if value not in placements:
            placements[value] = _bits(walk, machine, next(numbers)) if value.is_mask else _numbers(value, walk)

    for group in groups:
        if (anchor := group.anchor) is None:
            assert group.shape is not None
            for value in group.stores:
                if value in feeding and not value.is_mask:
                    place(value, _along_channels(value))
            settled = [placements[value].strides for value in (*group.reads, *group.stores) if value in placements]
            walk = choose_walk(planned(group.shape, graph.typical_batch), settled, machine)
            walks[group] = replace(walk, shape=group.shape)
        else:
            if isinstance(anchor.operation, Windowed):
                staged = [placements[leaf] for leaf in expressions.reading(anchor.inputs[0]).leaves]
                forms[anchor] = form_of(anchor, staged, graph.typical_batch, machine)
                if forms[anchor].convolution.planar:
                    walks[group] = Walk(anchor.output.shape, False, WIDTH)
            for value in anchor.outputs:
                # An anchor's own result is not written at all while only its epilogue reads it.
                is_stored = isinstance(anchor.operation, Anchor) and value in read
                if is_stored or isinstance(anchor.operation, Reduce | WeightGradient):
                    place(value, walks.get(group) or _along_channels(value))
        for value in group.stores:
            place(value, walks.get(group) or _along_channels(value))
    return Layout(placements, walks, forms)


def form_of(node: Node, read: list[Placement], batch: int, machine: Machine) -> Form:
    """`read` are the fields from which its first operand is staged."""
    operation, source, result = node.operation, node.inputs[0].shape, node.outputs[0].shape
    gradient = isinstance(operation, WeightGradient)
    assert isinstance(operation, Windowed)
    transposed = operation.transposed if isinstance(operation, Convolve) else isinstance(operation, MaxPoolGradient)
    pooling = isinstance(operation, MaxPool | MaxPoolGradient)
    convolution, steps = describe_convolution(
        source, node.inputs[1].shape if gradient else result, operation.window, transposed, pooling
    )
    if gradient:
        # What the layer never reads may be NaN, and a run of outputs past the last would multiply it with their zeros.
        convolution = convolution._replace(axes=tuple(map(without_unread_end, convolution.axes)))
    in_planes = convolution._replace(steps_in_planes=(longest_step(read) * steps[-1], 0))
    # A planar kernel would have to gather a field that is channels-last.
    is_mixed = any(each.strides[CHANNEL] == 1 and each.strides[WIDTH] > 0 for each in read)
    chosen = filling_vectors(convolution if is_mixed else in_planes, planned(source, batch)[BATCH], gradient, machine)
    return Form(chosen._replace(steps_in_planes=in_planes.steps_in_planes), steps)


def longest_step(placements: Iterable[Placement]) -> int:
    """Of those that lie in planes."""
    return max((step_in_planes(each.strides) for each in placements if not each.packed), default=0)


def _along_channels(value: Value) -> Walk:
    return Walk(value.shape, False, CHANNEL)


def _numbers(value: Value, walk: Walk) -> Placement:
    strides = dense_strides(value.shape) if walk.vector_axis == WIDTH else channels_last(value.shape)
    return Placement(replace(value, strides=strides), significant(value.shape, strides))


def _bits(walk: Walk, machine: Machine, number: int) -> Placement:
    """Each vector gets a word of its own, so the axis along the vectors is padded to whole ones."""
    lanes, padded = machine.target.lanes, [*walk.shape[:DEPTH], *walk.extent]
    padded[walk.vector_axis] = round_up(padded[walk.vector_axis], lanes)
    strides = dense_strides(padded) if walk.vector_axis == WIDTH else channels_last(tuple(padded))
    if walk.flat:
        strides = (*strides[:DEPTH], *(strides[WIDTH] * stride for stride in dense_strides(walk.shape[DEPTH:])))
    buffer = Value(number, (prod(padded) // lanes,), INT16 if lanes > 8 else UINT8, (1,))
    return Placement(buffer, significant(walk.shape, strides), packed=True)
