"""Decides which pairs of convolutions become one kernel."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseline.ir.graph import Convolve, Node, WeightGradient
from fuseline.ir.layout import planned
from fuseline.ir.operators import ONE_VOXEL
from fuseline.ir.terms import BATCH, DEPTH, Value
from fuseline.ir.tiling import has_idle_outputs
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import expanding_pays, sharing_pays
from fuseline.plan.expressions import Expressions
from fuseline.plan.fusion import Group
from fuseline.plan.layout import Form, Layout
from fuseline.plan.pruning import gradient_sources


class Partner(NamedTuple):
    group: Group
    other: Value
    """Its operand that the correlation does not stage: the layer's input, shaped like the correlation's result."""


@dataclass(frozen=True)
class Joined:
    """By the group whose kernel takes the other."""

    partners: dict[Group, Partner] = field(default_factory=dict)
    """Weight gradients, in their layer's input gradient."""
    expansions: dict[Group, Group] = field(default_factory=dict)
    """Layers with a single tap, in the depthwise layer after them."""
    forms: dict[Node, Form] = field(default_factory=dict)
    """Of their anchors, in place of the layout's."""

    def within(self, group: Group) -> list[Group]:
        taken = self.partners[group].group if group in self.partners else self.expansions.get(group)
        return [taken] if taken else []

    def remaining(self, groups: list[Group]) -> list[Group]:
        taken = {each for group in groups for each in self.within(group)}
        return [group for group in groups if group not in taken]


def join_kernels(groups: list[Group], expressions: Expressions, layout: Layout, machine: Machine) -> Joined:
    joined, typical = Joined(), expressions.graph.typical_batch
    for group, partner in _partners(groups, expressions).items():
        node, summing = _anchor(group), _anchor(partner.group)
        (own, steps), batch = layout.forms[node], planned(node.output.shape, typical)[BATCH]
        # Unpacking a flipped weight cannot fill in the zeros of dead taps.
        has_all_taps = tuple(axis.taps for axis in own.axes) == summing.output.shape[DEPTH:]
        # What the layer never reads may be NaN, and would be multiplied with the zeros around its output's gradient.
        is_possible = has_all_taps and not own.planar and not any(map(has_idle_outputs, own.axes))
        if is_possible and sharing_pays(own, layout.forms[summing].convolution, batch, machine):
            joined.partners[group], joined.forms[node] = partner, Form(own._replace(with_gradient=True), steps)
    for group, maker in _expansions(groups, expressions, layout).items():
        node, first = _anchor(group), layout.forms[_anchor(maker)].convolution
        (own, steps), batch = layout.forms[node], planned(node.output.shape, typical)[BATCH]
        if expanding_pays(first, own, batch, machine):
            joined.expansions[group] = maker
            joined.forms[node] = Form(own._replace(expanded_from=first.input_channels), steps)
    return joined


def _anchor(group: Group) -> Node:
    assert group.anchor is not None
    return group.anchor


def _partners(groups: list[Group], expressions: Expressions) -> dict[Group, Partner]:
    """A weight gradient is also that of the transposed convolution, with its sides swapped. So either can take it."""
    graph, waiting, partners = expressions.graph, dict[object, Group](), {}
    sources = gradient_sources(graph)
    for group in groups:
        if not group.backward or (node := group.anchor) is None:
            continue
        if isinstance(operation := node.operation, Convolve):
            # An epilogue that also serves other outputs runs even when this layer has no gradient to sum.
            if len({sources.get(value.number) for value in group.results}) == 1:
                waiting[node.inputs[0], operation.window, operation.transposed, node.output.shape] = group
        elif isinstance(operation, WeightGradient):
            for transposed, (staged, other) in ((False, node.inputs), (True, node.inputs[::-1])):
                producers = (graph.producers.get(graph.base(leaf)) for leaf in expressions.reading(other).leaves)
                key = staged, operation.window, transposed, other.shape
                if key in waiting and not any(producer and producer.backward for producer in producers):
                    partners[waiting.pop(key)] = Partner(group, other)
                    break
    return partners


def _expansions(groups: list[Group], expressions: Expressions, layout: Layout) -> dict[Group, Group]:
    """The depthwise layer's prologue must be the only reader. In training, backward is another."""
    readers, found = Counter(value for group in groups for value in group.reads), {}
    makers = {value: group for group in groups if _has_one_tap(group, layout) for value in group.results}
    for group in groups:
        if not _is_plain_depthwise(group, layout):
            continue
        staged = expressions.reading(x := _anchor(group).inputs[0])
        beside = [*map(expressions.computing, group.stores), *(expressions.reading(v) for v, _ in group.statistics)]
        maker = next((makers[leaf] for leaf in staged.leaves if leaf in makers), None)
        if maker and maker.shape == x.shape and not staged.breaks:
            written = [value for value in maker.results if value in layout.placements]
            is_private = all(v.strides is None and readers[v] == (v in staged.leaves) for v in written)
            is_aligned = not any(value in staged.shifted for value in written)
            if is_private and is_aligned and not any(value in each.leaves for value in written for each in beside):
                found[group] = maker
    return found


def _has_one_tap(group: Group, layout: Layout) -> bool:
    node = group.anchor
    if node is None or not isinstance(node.operation, Convolve) or group.statistics or group.breaks:
        return False
    return node.operation.window == ONE_VOXEL and not layout.forms[node].convolution.planar


def _is_plain_depthwise(group: Group, layout: Layout) -> bool:
    if group.anchor is None or not isinstance(group.anchor.operation, Convolve) or group.backward:
        return False
    convolution, steps = layout.forms[group.anchor]
    is_dense = max(steps) == 1 and all(axis.dilation == axis.spread == 1 for axis in convolution.axes)
    return convolution.channelwise and not convolution.planar and is_dense
