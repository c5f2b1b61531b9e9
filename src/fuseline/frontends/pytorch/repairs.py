"""Undoes what Dynamo's graph does otherwise than the model."""

import operator

from torch import fx
from torch.nn import functional

from fuseline.frontends.pytorch import torch_internals

_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
)


def repair(module: fx.GraphModule) -> None:
    """In place, and in its subgraphs too."""
    for inner in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in list(inner.graph.nodes):
            if torch_internals.is_custom_function(node):
                _let_backward_learn(operator.attrgetter(node.args[1].target)(inner))
            elif node.target in _DROPOUTS and _drops_nothing(node):
                # Traced, it would copy its input, and the two would get different gradients.
                node.replace_all_uses_with(node.args[0])
                inner.graph.erase_node(node)
        inner.recompile()


def _drops_nothing(node: fx.Node) -> bool:
    given: dict[str, object] = {**dict(zip(("input", "p", "training"), node.args, strict=False)), **node.kwargs}
    return bool(node.args) and (given.get("training") is False or given.get("p") == 0)


def _let_backward_learn(backward: fx.GraphModule) -> None:
    """Dynamo switches gradients off around it, which leaves it out of a second derivative."""
    switches = list(filter(torch_internals.sets_grad_mode, backward.graph.nodes))
    if [node.args[0] for node in switches] == [False, True]:
        for node in switches:
            backward.graph.erase_node(node)
        backward.recompile()
