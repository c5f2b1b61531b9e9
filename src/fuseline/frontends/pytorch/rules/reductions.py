"""Sums, means, softmax and the negative log-likelihood."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from fuseline.frontends.pytorch.lowering import DeclinedError, Fields, Lowering, Rule, example_of
from fuseline.frontends.pytorch.rules.registry import aten, field_axis, lowers, require_cpu, resample
from fuseline.frontends.pytorch.torch_internals import MEAN, NO_REDUCTION
from fuseline.ir import activations, maps
from fuseline.ir.builder import Operand
from fuseline.ir.graph import BATCH, CHANNEL, DEPTH, RANK, External, Function, Statistic, Value
from fuseline.ir.layout import dense_strides


def _sum(lowering: Lowering, field: Value, axes: Collection[int], mean: bool = False) -> Value:
    builder, shape = lowering.builder, field.shape
    longer = {axis for axis in range(RANK) if shape[axis] > 1}
    reduced = longer.intersection(axes)
    if longer - reduced <= {BATCH, CHANNEL} and reduced - {CHANNEL}:
        group = shape[CHANNEL] if CHANNEL in reduced else 1
        total, average = builder.reduce(Statistic.TOTAL, field, BATCH in reduced, group)
        result = average if mean else total
        return builder.channel_slice(result, 0, 1) if group > 1 else result
    if BATCH in reduced:
        raise DeclinedError("a sum over the batch is only fused together with all voxels")
    if CHANNEL in reduced:
        require_cpu(lowering, "sums across channels alone stay with PyTorch")
        field = builder.reduce_channels(field)
    field = resample(lowering, field, [maps.total(shape[a]) if a in reduced else None for a in range(DEPTH, RANK)])
    return builder.divide(field, math.prod(shape[axis] for axis in reduced)) if mean else field


def _reduction(mean: bool) -> Rule:
    def rule(
        lowering: Lowering, x: Node, axes: list[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Fields:
        reduced = [field_axis(axis, example_of(x).dim()) for axis in axes] if axes else range(RANK)
        return _sum(lowering, lowering.field(x), reduced, mean)

    return rule


lowers(aten.sum.dim_IntList, aten.sum.default)(_reduction(mean=False))
lowers(aten.mean.dim, aten.mean.default)(_reduction(mean=True))


@lowers(aten.var_mean.correction)
def moments(
    lowering: Lowering, x: Node, axes: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> Fields:
    field = lowering.field(x)
    reduced = {field_axis(axis, example_of(x).dim()) for axis in axes} if axes else set(range(RANK))
    kept = {axis for axis in range(RANK) if field.shape[axis] > 1} - reduced
    if CHANNEL in reduced or not kept <= {BATCH, CHANNEL} or correction != 0:
        raise DeclinedError("only the biased variance of each channel, over all voxels, is fused")
    mean, variance, _ = lowering.builder.reduce(Statistic.MOMENTS, field, BATCH in reduced)
    return [variance, mean]


def _require_channels(lowering: Lowering, axis: int) -> None:
    require_cpu(lowering, "softmax stays with PyTorch")
    if field_axis(axis, len(lowering.result_shape)) != CHANNEL:
        raise DeclinedError(f"softmax is only fused across channels, and this is across axis {axis}")


@lowers(aten._softmax.default, aten._log_softmax.default)
def softmax(lowering: Lowering, x: Node, axis: int, widens: bool) -> Fields:
    _require_channels(lowering, axis)
    builder, field = lowering.builder, lowering.field(x)
    shifted = builder.subtract(field, builder.reduce_channels(field, maximum=True))
    total = builder.reduce_channels(grown := activations.exp(builder, shifted))
    if lowering.node.target is aten._softmax.default:
        return builder.divide(grown, total)
    return builder.subtract(shifted, builder.apply(Function.LOG, total))


@lowers(aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(lowering: Lowering, gradient: Node, output: Node, axis: int, dtype: torch.dtype) -> Fields:
    _require_channels(lowering, axis)
    builder, incoming, result = lowering.builder, lowering.field(gradient), lowering.field(output)
    if lowering.node.target is aten._softmax_backward_data.default:
        return builder.multiply(
            result, builder.subtract(incoming, builder.reduce_channels(builder.multiply(incoming, result)))
        )
    return builder.subtract(
        incoming, builder.multiply(activations.exp(builder, result), builder.reduce_channels(incoming))
    )


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def likelihood(lowering: Lowering, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int) -> Fields:
    builder, (hits, weights) = lowering.builder, _targets(lowering, x, target, weight, ignored)
    losses = builder.select(hits, builder.multiply(lowering.field(x), builder.multiply(weights, -1.0)), 0.0)
    if reduction == NO_REDUCTION:
        return [_sum(lowering, losses, [CHANNEL]), None]
    loss, total = (_sum(lowering, terms, range(RANK)) for terms in (losses, builder.select(hits, weights, 0.0)))
    return [builder.divide(loss, total) if reduction == MEAN else loss, total]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def likelihood_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    target: Node,
    weight: Node | None,
    reduction: int,
    ignored: int,
    total: Node,
) -> Fields:
    builder, (hits, weights) = lowering.builder, _targets(lowering, x, target, weight, ignored)
    lowering.require_field(example_of(gradient))
    incoming = builder.field(builder.with_channel_axis(lowering.tensor(gradient)))
    if reduction == MEAN:
        incoming = builder.divide(incoming, lowering.field(total))
    return builder.select(hits, builder.multiply(incoming, builder.multiply(weights, -1.0)), 0.0)


def _targets(lowering: Lowering, x: Node, target: Node, weight: Node | None, ignored: int) -> tuple[Value, Operand]:
    """The mask of each voxel's own class, and the classes' weights."""
    require_cpu(lowering, "losses stay with PyTorch")
    builder, shape = lowering.builder, lowering.field(x).shape
    if example_of(x).dim() < 2 or shape[CHANNEL] > 1 << 24:
        raise DeclinedError("it needs a batch axis, and class numbers that float32 can hold")

    def convert(labels: torch.Tensor) -> list[torch.Tensor]:
        # In uint8, the default of -100 for `ignored` would stand for class 156.
        labels = labels.long()
        counted = labels != ignored
        if (wrong := labels[counted & ((labels < 0) | (labels >= shape[CHANNEL]))]).numel():
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        numbers = torch.where(counted, labels, -1).float().reshape(shape[BATCH], 1, *shape[DEPTH:])
        return [numbers, torch.arange(shape[CHANNEL], dtype=torch.float32, device=labels.device)]

    if (key := (target, ignored, shape)) not in lowering.labels:
        tensors = [
            builder.tensor(sizes, dense_strides(sizes)) for sizes in ((shape[BATCH], 1, *shape[DEPTH:]), shape[1:2])
        ]
        reason = "labels are torch.int64, which the kernels read as float32"
        builder.external(External("labels", reason, convert), [lowering.tensor(target)], tensors)
        lowering.labels[key] = builder.equal(*map(builder.field, tensors))
    return lowering.labels[key], lowering.optional_field(weight) or 1.0
