"""Batch and group norm. Instance norm arrives as the latter."""

from collections.abc import Sequence

from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.rules.registry import aten, lowers, only, source_of
from fuseline.ir import normalization
from fuseline.ir.normalization import BATCH_SCOPE, Scope, Statistics
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import Value


def _require_vectors(*operands: Node | None) -> None:
    """PyTorch only counts their numbers, where we would broadcast their axes."""
    if any(operand is not None and example_of(operand).dim() != 1 for operand in operands):
        raise DeclinedError("a weight, a bias or a running statistic is no vector")


def _normalized(lowering: Lowering, x: Node, statistics: Statistics, weight: Node | None, bias: Node | None) -> Value:
    scale, shift = lowering.optional_field(weight), lowering.optional_field(bias)
    result = normalization.normalize(lowering.builder, lowering.field(x), statistics, scale, shift)
    lowering.statistics[lowering.node] = statistics
    return result


def _statistics_behind(lowering: Lowering, mean: Node) -> Statistics | None:
    """PyTorch's may be rounded, or have a number for each group where ours have one for each channel."""
    return lowering.statistics.get(source_of(mean))


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_running_statistics(
    lowering: Lowering, x: Node, weight: Node | None, bias: Node | None, training: bool, momentum: float, epsilon: float
) -> list[Value]:
    _require_vectors(weight, bias)
    statistics = normalization.measure(lowering.builder, lowering.field(x), BATCH_SCOPE, epsilon)
    return [_normalized(lowering, x, statistics, weight, bias), statistics.mean, statistics.inverse_deviation]


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(
    lowering: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    momentum: float,
    epsilon: float,
) -> Fields:
    _require_vectors(weight, bias, mean, variance)
    statistics = normalization.from_moments(lowering.builder, lowering.field(mean), lowering.field(variance), epsilon)
    return [_normalized(lowering, x, statistics, weight, bias), None, None]


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm_in_training(
    lowering: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Fields:
    if not training:
        raise DeclinedError("this form of batch norm is only lowered in training")
    _require_vectors(mean, variance)
    builder = lowering.builder
    results = batch_norm_without_running_statistics(lowering, x, weight, bias, training, momentum, epsilon)
    pairs = zip(normalization.batch_moments(builder, lowering.field(x)), (mean, variance), strict=True)
    updated = [
        builder.multiply_add(new, momentum, builder.multiply(lowering.field(old), 1 - momentum)) for new, old in pairs
    ]
    return [*results, *updated]  # type: ignore[misc]


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node,
    running_variance: Node,
    mean: Node,
    inverse_deviation: Node,
    training: bool,
    epsilon: float,
    wanted: list[bool],
) -> Fields:
    _require_vectors(weight, running_mean, running_variance)
    field = lowering.field
    if training:
        statistics = _statistics_behind(lowering, mean) or Statistics(
            field(mean), field(inverse_deviation), BATCH_SCOPE
        )
    else:
        statistics = normalization.from_moments(lowering.builder, field(running_mean), field(running_variance), epsilon)
    return only(wanted, _norm_gradients(lowering, gradient, x, statistics, weight))


@lowers(aten.native_group_norm.default)
def group_norm(
    lowering: Lowering,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: int,
    channels: int,
    voxels: int,
    groups: int,
    epsilon: float,
) -> Fields:
    statistics = normalization.measure(lowering.builder, lowering.field(x), Scope(False, channels // groups), epsilon)
    return [_normalized(lowering, x, statistics, weight, bias), None, None]


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    mean: Node,
    inverse_deviation: Node,
    weight: Node | None,
    batch: int,
    channels: int,
    voxels: int,
    groups: int,
    wanted: list[bool],
) -> Fields:
    if (statistics := _statistics_behind(lowering, mean)) is None:
        raise DeclinedError("its forward pass was left to PyTorch")
    return only(wanted, _norm_gradients(lowering, gradient, x, statistics, weight))


def _norm_gradients(
    lowering: Lowering, gradient: Node, x: Node, statistics: Statistics, weight: Node | None
) -> Sequence[Value]:
    fields = lowering.field(gradient), lowering.field(x)
    results = normalization.gradients(lowering.builder, *fields, statistics, lowering.optional_field(weight))
    if statistics.scope and statistics.scope.group == 1:
        # The norm removes any shift of a channel, so a bias before it has gradient zero. A product keeps NaNs.
        lowering.channel_sums[results[0]] = lowering.builder.multiply(results[1], 0.0)
    return results
