"""Passes from graph to graph, which run before anything is decided."""

from dataclasses import replace

from fuseline.ir.graph import Anchor, Elementwise, Graph, Node, Pointwise, View
from fuseline.ir.layout import is_channels_last
from fuseline.ir.terms import CHANNEL, External, Function, Value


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

    An anchor wants channels-last on both sides, so next to one a copy into another layout stays. So does
    one that the caller may overwrite while backward still needs y.
    """
    beside_anchors = feeding_prologues(graph)
    beside_anchors.update(value for node in graph.nodes if isinstance(node.operation, Anchor) for value in node.outputs)
    volatile = {graph.base(value) for value in graph.volatile}
    renamed: dict[Value, Value] = {}
    copies = set()
    for node in graph.nodes:
        if node.operation != Pointwise(Function.COPY) or node.output.strides is None:
            continue
        (source,) = node.inputs
        unplaced = source.strides is None and source not in renamed
        suits = source not in beside_anchors or is_channels_last(source.shape, node.output.strides)
        at_risk = node.output in volatile and any(user.backward for user in graph.users[source])
        if unplaced and suits and not at_risk and graph.producers[source].backward == node.backward:
            renamed[source] = node.output
            copies.add(node)

    def rename(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    nodes = (replace(n, inputs=rename(n.inputs), outputs=rename(n.outputs)) for n in graph.nodes if n not in copies)
    return replace(graph, nodes=tuple(nodes))


def copy_volatile_vectors(graph: Graph) -> Graph:
    """f(bias)  ->  f(copy(bias)), for per-channel inputs that may change before backward.

    Backward can then recompute a large activation from a small copy. A copy that it does not need is not stored.
    """
    vectors = [
        node
        for node in graph.nodes
        if isinstance(node.operation, View)
        and node.inputs[0] in graph.volatile
        and node.inputs[0] not in graph.producers
        and node.output.elements == node.output.shape[CHANNEL]
        and any(isinstance(user.operation, Elementwise) for user in graph.users[node.output])
    ]
    # All come first, and those of one length together, so that they share a kernel and delay no fusion.
    vectors.sort(key=lambda node: node.output.elements)
    numbers = graph.unused_numbers()
    copies = {node.output: Value(next(numbers), node.output.shape) for node in vectors}
    nodes = [replace(node, backward=False) for node in vectors]
    nodes += [Node(Pointwise(Function.COPY), (source,), (copy,)) for source, copy in copies.items()]
    for node in graph.nodes:
        if isinstance(node.operation, Elementwise):
            nodes.append(replace(node, inputs=tuple(copies.get(value, value) for value in node.inputs)))
        elif copies.keys().isdisjoint(node.outputs):
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), snapshots=frozenset(copies.values()))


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


def feeding_prologues(graph: Graph) -> set[Value]:
    """The fields that a prologue may come to read."""
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        passes_on = isinstance(node.operation, Elementwise) and node.output in feeding
        feeding.update(node.inputs if passes_on else node.staged)
    return feeding
