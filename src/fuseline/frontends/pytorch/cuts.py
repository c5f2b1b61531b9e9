"""Cuts Dynamo's graph into the pieces that we compile, and the single steps that PyTorch takes between them.

To autograd a piece is one operator, which reads its inputs and makes new, unrelated outputs. A model is cut
wherever its caller could tell that from what eager does. Most are one piece.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.frontends.pytorch import torch_internals

Step = fx.Node | list[fx.Node]
"""A node that runs as it is, or a piece."""

# They raise on a singular matrix, a check that PyTorch 2.11 drops from a trace.
_CHECKED = {"inverse", "cholesky", *(f"linalg_{name}" for name in ("inv", "cholesky", "solve", "lu_factor"))}
_DRAWS = re.compile("dropout|^rand|bernoulli|^normal$|multinomial|poisson|rrelu|gumbel")


def cut(
    module: fx.GraphModule,
    compile_piece: Callable[[fx.GraphModule], Callable[..., Any]],
    replaced: Mapping[fx.Node, Callable[..., Any]],
) -> Callable[..., Any]:
    """What the module computes. The nodes in `replaced` call another function, and are steps of their own."""
    steps = _choose_steps(module.graph, set(replaced))
    if len(steps) == 1 and isinstance(steps[0], list):
        return compile_piece(module)
    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")}
    for step in steps:
        if isinstance(step, fx.Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            if step in replaced:
                copies[step].target = _as_target(replaced[step])
            continue
        piece, inputs, results = _extract(module, step)
        call = graph.call_function(_as_target(compile_piece(piece)), tuple(copies[node] for node in inputs))
        copies |= {node: graph.call_function(operator.getitem, (call, index)) for index, node in enumerate(results)}
    graph.node_copy(module.graph.output_node(), copies.__getitem__)
    return fx.GraphModule(module, graph).forward


def _as_target(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX calls only what has a name."""

    def step(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    return step


def tensors_of(nodes: Iterable[fx.Node]) -> list[Tensor]:
    """Dynamo's stand-ins, which are the same object, or share memory, wherever the real tensors do."""
    examples = torch_internals.tree_leaves([node.meta.get("example_value") for node in nodes])
    return [example for example in examples if isinstance(example, Tensor)]


def is_written(example: Tensor) -> bool:
    """Anywhere in the graph."""
    return not example.is_inference() and torch_internals.version_of(example) > 0


def _choose_steps(graph: fx.Graph, alone: set[fx.Node]) -> list[Step]:
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    facts = {node: _Facts(node) for node in nodes}
    alone |= {node for node in nodes if _name(node) in _CHECKED} | _unused_draws(graph, facts)
    returned = {id(tensor) for tensor in tensors_of(graph.output_node().all_input_nodes) if tensor.requires_grad}
    modes = [node.args[0] for node in nodes if torch_internals.sets_grad_mode(node)]
    changes_mode = bool(modes) and modes[-1] != torch.is_grad_enabled()
    while True:
        steps = _split(nodes, facts, alone, returned)
        found = {node for step in steps if isinstance(step, list) for node in _misfits(step, facts)}
        if len(steps) > 1 or changes_mode:
            # A piece must end in the mode in which it began, with or without gradients and autocast.
            found |= {node for node in nodes if facts[node].only_sets_state} - alone
        if not found:
            return steps
        alone |= found


class _Facts:
    def __init__(self, node: fx.Node) -> None:
        operands, self.results = tensors_of(node.all_input_nodes), tensors_of([node])
        read, made = _memory(operands), _memory(self.results)
        # An assignment to a slice has no result.
        assigns = bool(operands) and node.meta.get("example_value") is None
        self.same = operands[:1] if assigns else [r for r in self.results if any(r is o for o in operands)]
        """The operands that it writes to, or returns as they are."""
        self.new_memory = made - read
        self.reads = read - made - _memory(self.same)
        """The memory from which it computes other memory."""
        self.learns = any(tensor.requires_grad for tensor in (*self.results, *self.same))
        self.is_view = bool(made & read) and not self.same
        self.only_sets_state = not operands and not self.results and not _is_number(node)


def _unused_draws(graph: fx.Graph, facts: dict[fx.Node, _Facts]) -> set[fx.Node]:
    """A trace would drop them, and all later random numbers would differ from eager's."""
    used = set(graph.output_node().all_input_nodes)
    visible = _memory(tensors_of([*used, *graph.find_nodes(op="placeholder")]))
    for node in reversed(facts):
        if node in used or _memory(filter(is_written, facts[node].same)) & visible:
            used.update([node, *node.all_input_nodes])
            visible |= _memory(tensors_of(node.all_input_nodes))
    return {node for node in facts if node not in used and _DRAWS.search(_name(node))}


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _split(nodes: list[fx.Node], facts: dict[fx.Node, _Facts], alone: set[fx.Node], returned: set[int]) -> list[Step]:
    """A tensor that the caller gets must receive the gradient of all that is computed from it, so its piece ends."""
    steps: list[Step] = []
    exposed: set[int] = set()
    for node in nodes:
        if _origin(node) in alone:
            steps.append(node)
            continue
        follows_exposed = _origin(node) is node and facts[node].learns and facts[node].reads & exposed
        if not steps or isinstance(steps[-1], fx.Node) or follows_exposed:
            steps.append([])
            exposed = set()
        steps[-1].append(node)
        exposed |= _memory(t for t in facts[node].results if id(t) in returned and not facts[node].same)
    return steps


def _misfits(piece: list[fx.Node], facts: dict[fx.Node, _Facts]) -> list[fx.Node]:
    """The nodes that tie a piece's results to each other or to its inputs."""
    own = {memory for node in piece for memory in facts[node].new_memory}
    if not own:
        return [_origin(node) for node in piece]
    # Counters and running statistics are updated in every norm, and must not part it from its neighbours.
    writes = [
        node
        for node in piece
        for tensor in facts[node].same
        if is_written(tensor) and not _memory([tensor]) & own and (tensor.requires_grad or tensor.dim() > 1)
    ]
    handed_on: dict[int, set[int]] = defaultdict(set)
    for tensor in tensors_of(_results(piece)):
        if tensor.requires_grad:
            handed_on[torch_internals.memory_identity(tensor)].add(id(tensor))
    tied = {key for memory, keys in handed_on.items() if memory not in own or len(keys) > 1 for key in keys}
    views = [node for node in piece if facts[node].is_view and any(id(t) in tied for t in facts[node].results)]
    return [_origin(node) for node in (*writes, *views)]


def _extract(module: fx.GraphModule, nodes: list[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module of their own, with the nodes that are its inputs and its results."""
    graph, inside = fx.Graph(), set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs, results = [source for source in sources if source.op != "get_attr"], _results(nodes)
    copies = {source: graph.placeholder(f"input_{index}") for index, source in enumerate(inputs)}
    for source, placeholder in copies.items():
        placeholder.meta = dict(source.meta)
    for node in (*(source for source in sources if source.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return fx.GraphModule(module, graph), inputs, results


def _results(piece: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(piece)
    return [node for node in piece if not inside.issuperset(node.users)]


def _origin(node: fx.Node) -> fx.Node:
    """One of several results stays with the node that makes them."""
    source = node.args[0] if node.target is operator.getitem else None
    is_item = isinstance(source, fx.Node) and isinstance(source.meta.get("example_value"), Sequence)
    return _origin(source) if is_item and source.op != "placeholder" else node  # type: ignore[arg-type,union-attr]


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _memory(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(torch_internals.memory_identity, tensors))
