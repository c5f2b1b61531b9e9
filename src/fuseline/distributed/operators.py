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
from fuseline.distributed import batch_norm, lists, losses, randomness, reductions, samplewise
from fuseline.distributed.pieces import piece_as, without_terms, wrap
from fuseline.distributed.placements import is_member, is_ours, placement
from fuseline.distributed.sbp import broadcast, partial_sum


def install() -> None:
    """A rule takes the operator and then its arguments. It may return `NotImplemented`, to leave a call to DTensor."""
    handlers = torch_internals.global_operator_handlers()

    def take_over(name: str, handle: Any) -> None:
        operator = reduce(getattr, name.split("."), torch.ops)
        usual = handlers.get(operator, _as_dtensor_would)
        handlers[operator] = partial(_on_our_meshes, partial(handle, usual), usual)

    rules = samplewise.RULES | batch_norm.RULES | losses.RULES | reductions.RULES | randomness.RULES
    rules |= {"aten._local_scalar_dense.default": _item, "aten.fill_.Scalar": _fill}
    for name, rule in rules.items():
        take_over(name, partial(_by_rule, rule))
    for name in torch_internals.operator_names():
        if name.startswith(lists.PREFIXES):
            take_over(name, _on_lists)
    if str(torch.__version__).startswith(("2.11.", "2.12.")):
        take_over("aten.div.Tensor", _divide)


def _on_our_meshes(ours: Any, usual: Any, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    leaves = (leaf for a in (*arguments, *keywords.values()) for leaf in (a if isinstance(a, list | tuple) else (a,)))
    first = next(leaf for leaf in leaves if isinstance(leaf, DTensor))
    return (ours if is_ours(first.device_mesh) else usual)(operator, arguments, keywords)


def _on_lists(usual: Any, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    if name.startswith("_fused") and name.endswith("_"):
        return lists.by_placement(partial(lists.on_own_pieces, operator), *arguments, **keywords)
    return lists.by_placement(lambda *own, **named: usual(operator, own, named), *arguments, **keywords)


def _divide(usual: Any, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """PyTorch 2.11 divides by each term of a pending sum, if that has more axes than the dividend. 2.13 does not."""
    dividend, divisor = arguments
    if isinstance(divisor, DTensor) and (sbp := without_terms(divisor.placements)) != divisor.placements:
        divisor = wrap(piece_as(divisor, sbp), divisor.shape, divisor.device_mesh, sbp)
    return usual(operator, (dividend, divisor), keywords)


def _by_rule(rule: Any, usual: Any, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    tensors = [argument for argument in (*arguments, *keywords.values()) if isinstance(argument, Tensor)]
    first = next(tensor for tensor in tensors if isinstance(tensor, DTensor))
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
    result = rule(operator, *arguments, **keywords)
    return usual(operator, arguments, keywords) if result is NotImplemented else result


def _as_dtensor_would(operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Python can only reach DTensor's own rules by stepping aside."""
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


def _fill(_: Any, tensor: DTensor, value: Any) -> DTensor:
    """DTensor would fill every term of a sum."""
    place = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    is_later_term = any(index and each == partial_sum for index, each in place)
    piece_as(tensor, tensor.placements).fill_(0 if is_later_term else value)
    return tensor
