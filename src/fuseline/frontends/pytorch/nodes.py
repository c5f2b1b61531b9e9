"""What the nodes of an ATen graph say of themselves: their operator, their pass, and the memory of their results."""

from collections.abc import Sequence

import torch
from torch import fx

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.operators import DeclinedError

_SAME_START = frozenset(
    ("view", "_unsafe_view", "t", "transpose", "permute", "unsqueeze", "squeeze", "expand", "alias", "detach")
)
"""Views whose first element is their operand's."""
_COLLECTIVES = ("fuseline.merge_", "fuseline.from_first", "fuseline.exchange", torch_internals.COLLECTIVES)


def operator_name(node: fx.Node) -> str:
    target = node.args[1] if is_in_effect_order(node) else node.target
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def is_in_effect_order(node: fx.Node) -> bool:
    """Such a node wraps an operator, as the check after `linalg.inv`, and passes a token on to the next."""
    return getattr(node.target, "__name__", "") == "with_effects"


def is_collective(node: fx.Node) -> bool:
    return str(node.target).startswith(_COLLECTIVES)


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def only_changes_strides(node: fx.Node) -> bool:
    is_listed = operator_name(node).removeprefix("aten.") in _SAME_START
    return is_listed and node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype


def is_tangent(placeholder: fx.Node) -> bool:
    return "tangent" in str(placeholder.target)


def require_static(node: fx.Node) -> None:
    if node.op in ("output", "get_attr"):
        results = torch_internals.tree_leaves(node.args)
        if not all(result is None or isinstance(result, fx.Node) for result in results):
            raise DeclinedError("the graph returns something other than tensors")
        return
    if torch_internals.mutates(node.target):
        raise DeclinedError(f"{node.target} has an effect whose order matters")
    example = node.meta.get("val")
    for item in example if isinstance(example, Sequence) else [example]:
        if torch_internals.is_opaque(item) if node.op == "placeholder" else item is None:
            continue
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_nested:
            raise DeclinedError(f"{node.name} is not a dense tensor")
        if not all(isinstance(number, int) for number in (*item.shape, *item.stride())):
            raise DeclinedError(f"the shape of {node.name} depends on the data")


def backward_nodes(nodes: list[fx.Node], tangents: list[fx.Node], outputs: list[fx.Node | None]) -> set[fx.Node]:
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    late = set(tangents)
    for node in nodes[:-1]:
        if node not in needed and (
            torch_internals.is_tagged_backward(node) or not late.isdisjoint(node.all_input_nodes)
        ):
            late.add(node)
    return late


def memory_of(nodes: Sequence[fx.Node | None]) -> set[int]:
    examples = (node.meta.get("val") for node in nodes if node is not None)
    return {torch_internals.memory_identity(example) for example in examples if isinstance(example, torch.Tensor)}
