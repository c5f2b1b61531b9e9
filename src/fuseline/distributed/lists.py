"""The operators on lists of tensors that optimizers use.

DTensor takes the whole list to be where its first tensor is, so ranks outside that placement would update nothing.
"""

from collections import defaultdict
from typing import Any

from torch.distributed.tensor import DTensor

from fuseline.distributed.pieces import piece_as
from fuseline.distributed.placements import is_member
from fuseline.frontends.pytorch import torch_internals

_FUSED_STEPS = ("aten._fused_adam", "aten._fused_adagrad", "aten._fused_sgd")


def _by_placement(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls the operator once for each placement, with its part of every list."""
    length, places = len(leading := next(a for a in arguments if isinstance(a, list | tuple))), defaultdict(list)
    for index, tensor in enumerate(leading):
        places[getattr(tensor, "device_mesh", None)].append(index)
    if len(places) == 1:
        is_step = str(operator).startswith(_FUSED_STEPS) and operator.overloadpacket.__name__.endswith("_")
        return _on_own_pieces(operator, *arguments, **keywords) if is_step else NotImplemented
    results: dict[int, Any] = {}
    for indices in places.values():
        own = [[a[i] for i in indices] if isinstance(a, list | tuple) and len(a) == length else a for a in arguments]
        results.update(zip(indices, operator(*own, **keywords) or (), strict=False))
    return [results[index] for index in range(length)] if results else None


def _on_own_pieces(operator: Any, parameters: Any, gradients: Any, *others: Any, **keywords: Any) -> Any:
    """A fused step treats each number on its own. Only the gradients may be in another sbp than the parameters."""
    if not isinstance(parameters[0], DTensor):
        return NotImplemented
    if is_member(parameters[0].device_mesh):
        gradients = [piece_as(g, p.placements) for g, p in zip(gradients, parameters, strict=True)]
        parameters, others = torch_internals.tree_map_only(DTensor, torch_internals.piece_of, (parameters, others))
        operator(parameters, gradients, *others, **keywords)
    return None


RULES: dict[str, Any] = {
    name: _by_placement
    for name in torch_internals.operator_names()
    if name.startswith(("aten._foreach_", *_FUSED_STEPS))
}
