"""Operators that treat each sample on its own."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from fuseline.distributed.batches import Batch
from fuseline.frontends.pytorch import interpolation  # noqa: F401  It defines two operators that are named here.


@dataclass(frozen=True)
class Roles:
    """Positions among an operator's arguments. Any other tensor has the batch as its first axis."""

    shared: tuple[int, ...] = ()
    """Tensors that all samples use. In backward their gradients are the results after the first."""
    size: int | None = None
    """The batch size, or a shape that starts with it."""
    backward: bool = False
    first_cut_axis: int = 2
    """A volume that is split along this axis or a later one may stay so."""


def on_each_sample(roles: Roles, operator: Any, *arguments: Any, **keywords: Any) -> Any:
    batch, local = localized(roles, arguments)
    results = operator(*local, **keywords)
    if not isinstance(results, tuple | list):
        return batch.from_samples(results)
    first, *others = results
    if not roles.backward:
        return tuple(map(batch.from_samples, results))
    weights = [arguments[place] for place in roles.shared if arguments[place] is not None]
    return batch.from_samples(first), *(batch.from_gradient(each, weights) for each in others)


def localized(roles: Roles, arguments: tuple[Any, ...]) -> tuple[Batch, list[Any]]:
    places = [i for i, argument in enumerate(arguments) if isinstance(argument, DTensor) and i not in roles.shared]
    batch, local = (
        Batch.of(*(arguments[place] for place in places), first_cut_axis=roles.first_cut_axis),
        list(arguments),
    )
    if any(arguments[place].shape[0] != batch.shape[0] for place in places):
        shapes = " and ".join(str(tuple(arguments[place].shape)) for place in places)
        raise ValueError(f"global tensors of shapes {shapes} were expected to hold the same samples")
    for place in places:
        local[place] = batch.own_samples(arguments[place])
    for place in roles.shared:
        local[place] = batch.all_of(arguments[place])
    if roles.size is not None:
        own, given = local[places[0]].shape[0], arguments[roles.size]
        local[roles.size] = [own, *given[1:]] if isinstance(given, list | tuple) else own
    return batch, local


def _attention(operator: Any, *arguments: Any, attn_mask: Any = None, **keywords: Any) -> Any:
    batch = Batch.of(*(argument for argument in arguments if isinstance(argument, DTensor)))
    if attn_mask is not None:
        attn_mask = batch.own_samples(attn_mask.expand(*arguments[0].shape[:2], -1, -1))
    return on_each_sample(Roles(), operator, *arguments, attn_mask=attn_mask, **keywords)


_WINDOWS = [
    *(f"{pool}{axes}d" for pool in ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool") for axes in (2, 3)),
    *(f"max_pool{axes}d_with_indices" for axes in (2, 3)),
    *(f"{mode}_pad{axes}d" for mode in ("reflection", "replication") for axes in (1, 2, 3)),
]
_RESAMPLINGS = [
    *(f"{mode}{axes}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
]
_ROLES = {
    "aten.convolution": Roles(shared=(1, 2)),
    "aten.convolution_backward": Roles(shared=(2,), backward=True),
    "aten.native_group_norm": Roles(shared=(1, 2), size=3),
    "aten.native_group_norm_backward": Roles(shared=(4,), size=5, backward=True),
    "aten._prelu_kernel": Roles(shared=(1,)),
    # Its weight gradient has the input's shape, and is summed afterwards.
    "aten._prelu_kernel_backward": Roles(shared=(2,)),
    "fuseline.interpolate": Roles(),
    "fuseline.interpolate_backward": Roles(size=1),
    **{f"aten.{name}{suffix}": Roles() for name in _WINDOWS for suffix in ("", "_backward")},
    **{f"aten.{name}": Roles() for name in _RESAMPLINGS},
    **{f"aten.{name}_backward": Roles(size=2) for name in _RESAMPLINGS},
}
RULES: dict[str, Any] = {f"{name}.default": partial(on_each_sample, roles) for name, roles in _ROLES.items()}
RULES |= {f"aten._scaled_dot_product_flash_attention_for_cpu{end}.default": _attention for end in ("", "_backward")}
