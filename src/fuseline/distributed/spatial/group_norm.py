"""Group and instance norm, with one small collective each way, in operators that the compiler fuses."""

import math
from typing import Any

import torch
from torch import Tensor

from fuseline.distributed.batches import Batch
from fuseline.distributed.collectives import merge_groups, merge_sums
from fuseline.frontends.pytorch import torch_internals

_CHANNEL_SUMS = "_fuseline_channel_sums"


def known_channel_sums(gradient: Tensor) -> Tensor | None:
    """Instance norm removes any shift of a channel, so a bias before it has gradient zero, and needs no pass."""
    return None if torch_internals.version_of(gradient) else getattr(gradient, _CHANNEL_SUMS, None)


def _forward(
    _: Any, x: Any, weight: Any, bias: Any, _samples: int, channels: int, _voxels: int, groups: int, eps: float
) -> Any:
    if not (cut := (batch := Batch.of(x)).cut):
        return NotImplemented
    own = batch.own_samples(x).to(wide := torch.promote_types(x.dtype, torch.float32))
    if own.numel():
        variance, mean = torch.var_mean(own, list(range(2, x.dim())), correction=0)
    else:
        variance = mean = own.sum(list(range(2, x.dim())))
    mean, inverse = merge_groups(mean, variance, math.prod(own.shape[2:]), groups, eps, cut.ranks)
    centred, scale = own - _spread(mean, x), _scale(batch, inverse, x, weight)
    result = centred * scale if bias is None else _vector(batch.all_of(bias).to(wide), x).addcmul(centred, scale)
    samples, saved = batch.uncut, x.dtype if weight is None else weight.dtype
    return batch.from_samples(result.to(x.dtype)), *(samples.from_samples(each.to(saved)) for each in (mean, inverse))


def _backward(_: Any, gradient: Any, x: Any, mean: Any, inverse: Any, weight: Any, *numbers: Any) -> Any:
    if not (cut := (batch := Batch.of(x, gradient)).cut):
        return NotImplemented
    _, channels, voxels, groups, wanted = numbers
    samples, wide, axes = batch.uncut, torch.promote_types(x.dtype, torch.float32), list(range(2, x.dim()))
    mean, inverse = (samples.own_samples(each).to(wide) for each in (mean, inverse))
    incoming, centred = batch.own_samples(gradient).to(wide), batch.own_samples(x).to(wide) - _spread(mean, x)
    sums = merge_sums((incoming * centred).sum(axes, keepdim=True), incoming.sum(axes, keepdim=True), cut.ranks)
    scale, inverse = _scale(batch, inverse, x, weight), _spread(inverse, x)
    slope, shift = (_group_sums(each * scale, groups) * (-groups / (channels * voxels)) for each in sums)
    result = batch.from_samples(shift.addcmul(centred, slope * inverse * inverse).addcmul(incoming, scale).to(x.dtype))
    of_weight, of_bias = (each.sum([0, *axes]) for each in (sums[0] * inverse, sums[1]))
    if groups == channels:
        # A product keeps NaNs.
        setattr(result, _CHANNEL_SUMS, (of_weight * 0).to(x.dtype))
    shared = (samples.from_term(each.to(x.dtype if weight is None else weight.dtype)) for each in (of_weight, of_bias))
    return tuple(each if keep else None for each, keep in zip((result, *shared), wanted, strict=True))


def _vector(channels: Tensor, x: Tensor) -> Tensor:
    return channels.view(*channels.shape, *[1] * (x.dim() - 2))


def _spread(groups: Tensor, x: Tensor) -> Tensor:
    """From [sample, group] to a number for each channel of each sample."""
    members = x.shape[1] // groups.shape[1]
    return _vector(groups.repeat_interleave(members, 1) if members > 1 else groups, x)


def _scale(batch: Batch, inverse: Tensor, x: Tensor, weight: Any) -> Tensor:
    return _spread(inverse, x) if weight is None else _spread(inverse, x) * _vector(batch.all_of(weight), x)


def _group_sums(channels: Tensor, groups: int) -> Tensor:
    members = channels.shape[1] // groups
    return channels if members == 1 else _spread(channels.reshape(len(channels), groups, members).sum(-1), channels)


RULES = {"aten.native_group_norm.default": _forward, "aten.native_group_norm_backward.default": _backward}
