"""Batch norm over a split batch, with one small collective each way.

It is written with operators that the compiler fuses, so that only the collective is left between kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuseline.distributed.batches import Batch
from fuseline.distributed.collectives import merge_moments, merge_sums
from fuseline.distributed.pieces import piece_as

aten = torch.ops.aten


def forward(
    _: Any,
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """After the operator, it takes and returns what `native_batch_norm` does."""
    batch = Batch.of(x)
    own, scale, shift = batch.own_samples(x), batch.all_of(weight), batch.all_of(bias)
    wide = torch.promote_types(own.dtype, torch.float32)
    if training:
        if count := own.numel() // x.shape[1]:
            variance, mean = torch.var_mean(own.to(wide), [0, *range(2, own.dim())], correction=0)
        else:
            variance = mean = own.new_zeros(x.shape[1], dtype=wide)
        mean, variance, unbiased = merge_moments(mean, variance, count, batch.ranks)
        for running, moment in ((running_mean, mean), (running_variance, unbiased)):
            if running is not None:
                average, latest = (piece_as(each, running.placements) for each in (running, batch.from_copy(moment)))
                average.copy_(average * (1 - momentum) + latest * momentum)
    else:
        mean, variance = batch.all_of(running_mean).to(wide), batch.all_of(running_variance).to(wide)
    if own.numel():
        result = aten.native_batch_norm(own, *_as(wide, scale, shift), mean, variance, False, 0.0, eps)[0]
    else:
        # It must depend on the collective, or a tracer would drop that on this rank alone.
        result = own + mean.sum().to(own.dtype)
    saved = (mean, (variance + eps).rsqrt()) if training else (mean.new_empty(0), mean.new_empty(0))
    return batch.from_samples(result), *map(batch.from_copy, saved)


def backward(
    _: Any,
    gradient: Any,
    x: Any,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    saved_mean: Any,
    saved_inverse_deviation: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    """After the operator, it takes and returns what `native_batch_norm_backward` does."""
    batch = Batch.of(x, gradient)
    incoming, own = batch.own_samples(gradient), batch.own_samples(x)
    wide = torch.promote_types(own.dtype, torch.float32)
    if training:
        mean, inverse = batch.all_of(saved_mean), batch.all_of(saved_inverse_deviation)
    else:
        mean, inverse = batch.all_of(running_mean).to(wide), (batch.all_of(running_variance).to(wide) + eps).rsqrt()
    sums = [torch.zeros_like(mean), torch.zeros_like(mean)]
    if own.numel():
        # The weight has no part in these two sums, so any vector will do in its place.
        operands = incoming, own, inverse, None, None, mean, inverse
        _, *sums = aten.native_batch_norm_backward(*operands, True, eps, [False, True, True])

    def per_channel(vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (own.dim() - 2))

    scale = inverse if weight is None else inverse * batch.all_of(weight)
    if training:
        weight_gradient, bias_gradient = sums = list(merge_sums(sums[0], sums[1], batch.ranks))
        share = scale * (-x.shape[1] / x.numel())
        slope, shift = per_channel(weight_gradient * inverse * share), per_channel(bias_gradient * share)
        result = shift.addcmul(own - per_channel(mean), slope).addcmul(incoming, per_channel(scale))
    else:
        result = incoming * per_channel(scale)
    # Sums over the whole batch are the parameters' gradients already. As partial sums they would count twice.
    results = batch.from_samples(result.to(own.dtype)), *map(batch.from_copy if training else batch.from_term, sums)
    return tuple(each if keep else None for each, keep in zip(results, wanted, strict=True))


def _as(dtype: torch.dtype, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.to(dtype) for vector in vectors]


def _cudnn_forward(_: Any, x: Any, *arguments: Any) -> tuple[Any, ...]:
    return *forward(_, x, *arguments), x.new_empty(0, dtype=torch.uint8)


def _cudnn_backward(_: Any, x: Any, gradient: Any, weight: Any, *arguments: Any) -> tuple[Any, ...]:
    running_mean, running_variance, mean, inverse, eps, _reserve = arguments
    return backward(_, gradient, x, weight, running_mean, running_variance, mean, inverse, True, eps, [True] * 3)


def _without_running_statistics(_: Any, x: Any, weight: Any, bias: Any, *numbers: Any) -> tuple[Any, ...]:
    return forward(_, x, weight, bias, None, None, *numbers)


def _in_evaluation(_: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *numbers: Any) -> tuple[Any, ...]:
    return forward(_, x, weight, bias, mean, variance, False, *numbers)


RULES: dict[str, Any] = {
    "aten.native_batch_norm.default": forward,
    "aten._native_batch_norm_legit.default": forward,
    "aten._native_batch_norm_legit.no_stats": _without_running_statistics,
    "aten._native_batch_norm_legit_no_training.default": _in_evaluation,
    "aten.cudnn_batch_norm.default": _cudnn_forward,
    "aten.native_batch_norm_backward.default": backward,
    "aten.cudnn_batch_norm_backward.default": _cudnn_backward,
}
