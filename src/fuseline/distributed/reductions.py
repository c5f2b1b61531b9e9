"""Reductions that DTensor gets wrong. It fails at maxima and minima on a rank with an empty piece or none."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from fuseline.distributed.batches import Batch
from fuseline.distributed.samplewise import Roles, on_each_sample
from fuseline.frontends.pytorch import torch_internals


def _extreme(place: int, operator: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """`place` is that of the axes among the arguments. An extreme across samples takes the whole tensor."""
    axes = arguments[place] if place < len(arguments) else None
    axes = [axes] if isinstance(axes, int) else axes
    if x.dim() and axes and all(axis % x.dim() for axis in axes):
        return on_each_sample(Roles(), operator, x, *arguments, **keywords)
    batch = Batch(x.device_mesh, x.placements, x.shape)
    return torch_internals.tree_map_only(Tensor, batch.from_copy, operator(batch.all_of(x), *arguments, **keywords))


def _norm(operator: Any, x: Any, *arguments: Any, **keywords: Any) -> Any:
    return (
        _extreme(1, operator, x, *arguments, **keywords) if arguments and math.isinf(arguments[0]) else NotImplemented
    )


def _over_all_axes(operator: Any, x: Any, axes: Any = None, *arguments: Any, **keywords: Any) -> Any:
    """An empty list means all axes. DTensor takes it for none, and so keeps each rank's own sum."""
    return operator(x, None, *arguments, **keywords) if axes is not None and not axes else NotImplemented


_NAMES = [f"{name}.default" for name in ("max", "min", "amax", "amin", "argmax", "argmin")] + ["max.dim", "min.dim"]
RULES: dict[str, Any] = {f"aten.{name}": partial(_extreme, 0) for name in _NAMES}
RULES["aten.linalg_vector_norm.default"] = _norm
RULES |= dict.fromkeys(("aten.sum.dim_IntList", "aten.mean.dim"), _over_all_axes)
