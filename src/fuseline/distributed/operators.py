"""Takes over the operators that DTensor gets wrong, lacks, or would gather a whole activation for.

The rules sit below autograd and the tracers, so they hold for any module or function, eager or compiled.
"""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fuseline import torch_internals
from fuseline.distributed import batch_norm, losses, randomness, samplewise
from fuseline.distributed.pieces import piece_as
from fuseline.distributed.placements import is_member, is_ours, placement
from fuseline.distributed.sbp import broadcast


def install() -> None:
    handlers = torch_internals.global_operator_handlers()
    rules = samplewise.RULES | batch_norm.RULES | losses.RULES | randomness.RULES
    for name, rule in (rules | {"aten._local_scalar_dense.default": _item}).items():
        operator = reduce(getattr, name.split("."), torch.ops)
        handlers[operator] = partial(_handle, rule, handlers.get(operator))


def _handle(rule: Any, earlier: Any, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, DTensor))
    if not is_ours(first.device_mesh):
        return (earlier or _as_dtensor_would)(operator, arguments, keywords)
    for tensor in tensors:
        if not isinstance(tensor, DTensor):
            raise RuntimeError(
                f"{operator.overloadpacket} got a local tensor of shape {tuple(tensor.shape)} beside a global one; "
                "convert the model, its input and the labels with to_global"
            )
        if tensor.device_mesh != first.device_mesh:
            raise RuntimeError(
                f"{operator.overloadpacket} got tensors on {placement.of(first)} and on {placement.of(tensor)}; "
                "move one with to_global(tensor, placement)"
            )
    return rule(operator, *arguments, **keywords)


def _as_dtensor_would(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Other libraries' tensors keep DTensor's behaviour, which Python can only reach by stepping aside."""
    handlers = torch_internals.global_operator_handlers()
    ours = handlers.pop(operator)
    try:
        return operator(*arguments, **keywords)
    finally:
        handlers[operator] = ours


def _item(operator: Any, tensor: DTensor) -> Any:
    """DTensor would answer with this rank's own term of a sum, or with zero where it has no piece."""
    if is_member(tensor.device_mesh):
        return operator(piece_as(tensor, (broadcast,) * tensor.device_mesh.ndim))
    if tensor.is_floating_point():
        return math.nan
    raise RuntimeError(
        f"this rank is outside {placement.of(tensor)} and cannot read a number from there; "
        "first move the tensor with to_global(tensor, placement.all(...), sbp.broadcast)"
    )
