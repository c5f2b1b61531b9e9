"""Passes from graph to graph, which run before anything is decided."""

from dataclasses import replace

from fuseline.ir.graph import (
    Convolve,
    Elementwise,
    External,
    Function,
    Graph,
    Node,
    Pointwise,
    Value,
    WeightGradient,
)
from fuseline.ir.layout import is_channels_last


def remove_dead_nodes(graph: Graph) -> Graph:
    needed = {*graph.outputs, *graph.input_gradients}
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or (isinstance(node.operation, External) and node.operation.has_effect):
            kept.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(reversed(kept)))


def write_exports_in_place(graph: Graph) -> Graph:
    """y = f(x); tensor = copy(y)  ->  tensor = f(x), which y's other users then read.

    A convolution wants channels-last on both sides, so next to one a copy into another layout stays.
    """
    beside_convolutions = feeding_convolutions(graph)
    beside_convolutions.update(node.output for node in graph.nodes if isinstance(node.operation, Convolve))
    renamed: dict[Value, Value] = {}
    copies = set()
    for node in graph.nodes:
        if node.operation != Pointwise(Function.COPY) or node.output.strides is None:
            continue
        (source,) = node.inputs
        unplaced = source.strides is None and source not in renamed
        suits = source not in beside_convolutions or is_channels_last(source.shape, node.output.strides)
        if unplaced and suits and graph.producers[source].backward == node.backward:
            renamed[source] = node.output
            copies.add(node)

    def rename(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    nodes = (replace(n, inputs=rename(n.inputs), outputs=rename(n.outputs)) for n in graph.nodes if n not in copies)
    return replace(graph, nodes=tuple(nodes))


def hoist_into_forward(graph: Graph) -> Graph:
    """Lets forward compute what backward derives from it alone, such as a ReLU's mask.

    This only widens the choice: a hoisted value that is not stored is still evaluated where it is used.
    """
    available = set(graph.inputs)
    nodes: list[Node] = []
    for node in graph.nodes:
        movable = isinstance(node.operation, Elementwise) and node.output.strides is None
        early = not node.backward or (movable and available.issuperset(node.inputs))
        if early:
            available.update(node.outputs)
        nodes.append(replace(node, backward=not early))
    return replace(graph, nodes=tuple(sorted(nodes, key=lambda node: node.backward)))


def feeding_convolutions(graph: Graph) -> set[Value]:
    """The fields that a convolution's prologue may come to read."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.operation, Convolve):
            feeding.add(node.inputs[0])
        elif isinstance(node.operation, WeightGradient) or (
            isinstance(node.operation, Elementwise) and node.output in feeding
        ):
            feeding.update(node.inputs)
    return feeding
