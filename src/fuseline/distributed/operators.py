"""Takes over the operators that DTensor gets wrong, lacks, or would gather a whole activation for.

The rules sit below autograd and the tracers, so they hold for any module or function, eager or compiled. A rule takes
the operator and then its arguments. If it returns `NotImplemented`, PyTorch goes on to DTensor's own.
"""

import math
import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuseline.distributed import batch_norm, lists, losses, randomness, reductions, samplewise, spatial
from fuseline.distributed.cuts import spatial_meshes
from fuseline.distributed.pieces import piece_as, tensors_in, without_terms, wrap
from fuseline.distributed.placements import is_member, is_ours, placement
from fuseline.distributed.sbp import broadcast, partial_sum
from fuseline.distributed.spatial.copies import check_use
from fuseline.distributed.spatial.gathering import on_copies

Rule = Callable[..., Any]


def register() -> None:
    """Gives PyTorch the rules that it does not have yet.

    They are for DTensor itself. A subclass would lose them in `redistribute` and `from_local`, which return the base
    class, and PyTorch 2.11 never asks a subclass.
    """
    _register(_RULES)


def keep_volumes_split(mesh: DeviceMesh) -> None:
    """A split volume must pass no operator unseen, so all the others get a rule too."""
    if not spatial_meshes:
        _register(dict.fromkeys(spatial.operator_names(), on_copies) | _RULES)
    spatial_meshes.add(mesh)


def _register(rules: dict[str, Rule]) -> None:
    with _registering:
        for name in rules.keys() - _registered:
            operator: Any = reduce(getattr, name.split("."), torch.ops)
            torch.library.register_torch_dispatch(operator, DTensor, partial(_on_our_meshes, rules[name]))
            _registered.add(name)


def _rules() -> dict[str, Rule]:
    rules = samplewise.RULES | batch_norm.RULES | losses.RULES | reductions.RULES | randomness.RULES
    rules |= {"aten._local_scalar_dense.default": _item, "aten.fill_.Scalar": _fill}
    rules = {name: partial(_in_one_place, rule) for name, rule in rules.items()} | lists.RULES
    if str(torch.__version__).startswith(("2.11.", "2.12.")):
        rules["aten.div.Tensor"] = _divide
    return rules


def _on_our_meshes(
    rule: Rule, _class: type, operator: Any, _types: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    ours = [leaf for leaf in tensors_in(arguments, keywords) if isinstance(leaf, DTensor) and is_ours(leaf.device_mesh)]
    check_use(operator, arguments, keywords, ours)
    if spatial_meshes and spatial.is_one_hot(operator, arguments):
        labels, classes = arguments
        return operator(
            labels, wrap(classes, classes.shape, labels.device_mesh, (broadcast,) * labels.device_mesh.ndim)
        )
    if spatial_meshes and spatial.takes(operator, arguments, ours):
        _require_one_place(operator, arguments, keywords, numbers_pass=True)
        return spatial.apply(rule, operator, arguments, keywords)
    return rule(operator, *arguments, **keywords) if ours else NotImplemented


def _in_one_place(rule: Rule, operator: Any, *arguments: Any, **keywords: Any) -> Any:
    _require_one_place(operator, arguments, keywords)
    return rule(operator, *arguments, **keywords)


def _require_one_place(operator: Any, arguments: Any, keywords: dict[str, Any], numbers_pass: bool = False) -> None:
    tensors = [
        leaf for leaf in tensors_in(arguments, keywords) if isinstance(leaf, DTensor) or leaf.dim() or not numbers_pass
    ]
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


def _divide(operator: Any, dividend: Any, divisor: Any) -> Any:
    """PyTorch 2.11 divides by each term of a pending sum, if that has more axes than the dividend. 2.13 does not."""
    if isinstance(divisor, DTensor) and (sbp := without_terms(divisor.placements)) != divisor.placements:
        return operator(dividend, wrap(piece_as(divisor, sbp), divisor.shape, divisor.device_mesh, sbp))
    return NotImplemented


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


_RULES = _rules()
_registered: set[str] = set()
_registering = threading.Lock()
