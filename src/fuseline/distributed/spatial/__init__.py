"""Rules under which a volume that is split along a spatial axis stays split. What has none is gathered.

DTensor gets only those operators that leave the split axis alone. Of the others, it would move a whole volume in
silence for some, and is wrong on uneven pieces for some.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuseline.distributed import batch_norm, lists, losses, randomness, samplewise
from fuseline.distributed.cuts import spatial_meshes
from fuseline.distributed.pieces import tensors_in
from fuseline.distributed.placements import is_member
from fuseline.distributed.spatial import (
    convolution,
    copies,
    group_norm,
    local,
    pooling,
    products,
    reductions,
    resampling,
    views,
)
from fuseline.distributed.spatial.gathering import CannotStaySplitError, cut_axes, on_gathered
from fuseline.frontends.pytorch import torch_internals

_MODULES = convolution, group_norm, local, pooling, products, reductions, resampling, views
_RULES: dict[str, Callable[..., Any]] = {name: rule for module in _MODULES for name, rule in module.RULES.items()}
_AS_FOR_SAMPLES = {*batch_norm.RULES, *losses.RULES, *randomness.RULES, "aten._local_scalar_dense.default"}
"""Their rules for a split batch hold for a split volume too."""
_READ_NO_NUMBERS = (
    "aten.new_empty_strided",
    "aten.sym_",
    "aten.is_",
    "aten.size",
    "aten.stride",
    "aten.dim.",
    "aten.numel",
)


def operator_names() -> list[str]:
    names = (name for name in torch_internals.operator_names() if name.startswith("aten."))
    return [name for name in names if not name.startswith(_READ_NO_NUMBERS)]


def is_one_hot(operator: Any, arguments: Sequence[Any]) -> bool:
    """`one_hot` compares the labels with a range that it makes itself, so the caller cannot make that global."""
    if operator is not torch.ops.aten.eq.Tensor or isinstance(arguments[1], DTensor):
        return False
    labels, classes = arguments
    is_range = classes.dim() == 1 and classes.dtype == labels.dtype == torch.int64
    return bool(is_range and labels.shape[-1:] == (1,) and labels.device_mesh in spatial_meshes)


def takes(operator: Any, arguments: Sequence[Any], tensors: Sequence[DTensor]) -> bool:
    if not any(map(cut_axes, tensors)) and not (tensors and views.makes_volume(operator, arguments)):
        return False
    return tensors[0].device_mesh in spatial_meshes and str(operator) not in lists.RULES


def apply(usual: Callable[..., Any], operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """`usual` is the operator's rule for a split batch."""
    name, tensors = str(operator), [each for each in tensors_in(arguments, keywords) if isinstance(each, DTensor)]
    # Only in inference mode do operators arrive that are made of others.
    if name not in _RULES and (in_parts := torch_internals.in_parts(operator)):
        return in_parts(*arguments, **keywords)
    if name not in _RULES and torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(
            f"{operator.overloadpacket} cannot change the shape of a split volume in place; use the form that returns "
            "a view, such as squeeze for squeeze_"
        )
    rule = usual if name in _AS_FOR_SAMPLES else _RULES.get(name)
    rule = rule or (local.pointwise if torch.Tag.pointwise in operator.tags else None)
    try:
        # Gathering itself begins with a detach.
        if name != "aten.detach.default" and any(len(cut_axes(tensor)) > 1 for tensor in tensors):
            raise CannotStaySplitError("it is split along two axes of the grid", keeping=1)
        if rule is None or not is_member(tensors[0].device_mesh):
            raise CannotStaySplitError(f"{operator.overloadpacket} has no rule for its pieces")
        result = rule(operator, *arguments, **keywords)
        # The others are weights, whose split is no cut.
        volumes = tensors[: 2 if "backward" in name else 1]
        if result is NotImplemented and name in samplewise.RULES and any(map(cut_axes, volumes)):
            raise CannotStaySplitError("it is split along axis 1; give it an axis of channels with unsqueeze(1)")
    except CannotStaySplitError as reason:
        result = on_gathered(reason, operator, arguments, keywords)
    if result is NotImplemented:
        return usual(operator, *arguments, **keywords)
    if operator.is_view:
        copies.note_views(tensors[0], result)
    return result
