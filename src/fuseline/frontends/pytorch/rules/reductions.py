"""Sums, means, softmax and the negative log-likelihood."""

from typing import Any

import torch
from torch.fx import Node

from fuseline.frontends.pytorch import fallbacks
from fuseline.frontends.pytorch.lowering import Fields, Lowering, Rule, example_of
from fuseline.frontends.pytorch.rules.registry import aten, lowers, require_cpu, rows_of
from fuseline.frontends.pytorch.torch_internals import MEAN, NO_REDUCTION
from fuseline.ir import activations, operators
from fuseline.ir.arrangements import Arranged, total_along
from fuseline.ir.builder import Operand
from fuseline.ir.layout import dense_strides
from fuseline.ir.operators import DeclinedError, field_axis
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, External, Statistic, Value


def _reduction(mean: bool) -> Rule:
    def rule(
        lowering: Lowering, x: Node, axes: list[int] | None = None, keepdim: bool = False, dtype: Any = None
    ) -> Fields:
        rank = example_of(x).dim()
        known = lowering.computed(x)
        # As for the bias of a linear layer.
        is_free = not (known and known.arrangement.is_in_order)
        if is_free and rank > 1 and sorted(axis % rank for axis in axes or ()) == list(range(rank - 1)):
            known = Arranged(lowering.field_as(x, rows := rows_of(lowering, x)), rows)
        if known and not known.arrangement.is_in_order:
            field, arrangement = total_along(lowering.builder, known, axes or range(rank), mean)
            return Arranged(field, arrangement.reshaped(lowering.result_shape))
        reduced = [field_axis(axis, rank) for axis in axes] if axes else range(RANK)
        return operators.total(lowering.builder, lowering.field(x), reduced, mean)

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
    operators.require_softmax_across_channels(axis, len(lowering.result_shape))


@lowers(aten._softmax.default, aten._log_softmax.default)
def softmax(lowering: Lowering, x: Node, axis: int, widens: bool) -> Fields:
    _require_channels(lowering, axis)
    return operators.softmax(lowering.builder, lowering.field(x), lowering.node.target is aten._log_softmax.default)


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
        return [operators.total(lowering.builder, losses, [CHANNEL]), None]
    loss, total = (
        operators.total(lowering.builder, terms, range(RANK)) for terms in (losses, builder.select(hits, weights, 0.0))
    )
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

    if (key := (target, ignored, shape)) not in lowering.labels:
        tensors = [
            builder.tensor(sizes, dense_strides(sizes)) for sizes in ((shape[BATCH], 1, *shape[DEPTH:]), shape[1:2])
        ]
        reason = "labels are torch.int64, which the kernels read as float32"
        call = fallbacks.Call(fallbacks.Named("labels"), (fallbacks.Operand(0), ignored, shape), {}, (True, True))
        builder.external(External("labels", reason, call), [lowering.tensor(target)], tensors)
        lowering.labels[key] = builder.equal(*map(builder.field, tensors))
    return lowering.labels[key], lowering.optional_field(weight) or 1.0
