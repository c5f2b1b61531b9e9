"""What a kernel evaluates to get a value: the elementwise nodes between it and the stored values behind it."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from fuseline.ir.graph import ChannelSlice, Concatenate, Elementwise, Extend, Graph, Node
from fuseline.ir.terms import CHANNEL, Value


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]
    """In the graph's order."""
    leaves: tuple[Value, ...]
    """What is read from memory, or from the kernel's own anchor."""

    @cached_property
    def shifted(self) -> frozenset[Value]:
        """The leaves that are read at other channels or voxels than the result's."""
        shifted: set[Value] = set()
        for node in reversed(self.nodes):
            if isinstance(node.operation, Concatenate | ChannelSlice | Extend) or node.output in shifted:
                shifted.update(node.inputs)
        return frozenset(shifted.intersection(self.leaves))

    @cached_property
    def breaks(self) -> tuple[int, ...]:
        """The channels at which the expression passes from one concatenated piece to the next."""
        return _breaks(self.nodes) if self.nodes else ()


class Expressions:
    """A view of a graph under a choice of which elementwise values are stored."""

    def __init__(self, graph: Graph, stored: Set[Value]) -> None:
        self.graph, self.stored = graph, stored
        self._elementwise = {node.output for node in graph.nodes if isinstance(node.operation, Elementwise)}

    def is_inlined(self, value: Value) -> bool:
        return value in self._elementwise and value not in self.stored

    def reading(self, value: Value) -> Expression:
        """What it takes to use the value."""
        return self.computing(value) if self.is_inlined(value) else Expression((), (value,))

    def computing(self, root: Value) -> Expression:
        """What it takes to make the value, whether or not it is then stored."""
        nodes, leaves, pending = {self.graph.producers[root]}, set(), list(self.graph.producers[root].inputs)
        while pending:
            value = pending.pop()
            node = self.graph.producers[value]
            if not self.is_inlined(value):
                leaves.add(value)
            elif node not in nodes:
                nodes.add(node)
                pending.extend(node.inputs)
        ordered = sorted(nodes, key=self.graph.order.__getitem__)
        return Expression(tuple(ordered), tuple(sorted(leaves, key=lambda value: value.number)))


def _breaks(nodes: tuple[Node, ...]) -> tuple[int, ...]:
    known: dict[Value, set[int]] = {}
    for node in nodes:
        start = -node.operation.start if isinstance(node.operation, ChannelSlice) else 0
        found: set[int] = set()
        for value in node.inputs:
            found.update(start + channel for channel in (0, *known.get(value, ())))
            if isinstance(node.operation, Concatenate):
                start += value.shape[CHANNEL]
        known[node.output] = {channel for channel in found if 0 < channel < node.output.shape[CHANNEL]}
    return tuple(sorted(known[nodes[-1].output]))
