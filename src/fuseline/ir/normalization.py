"""Batch, instance and group norm as one thing: moments, then a pointwise affine map.

They differ only in which moments are merged, which a `Scope` says.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir.builder import Builder
from fuseline.ir.terms import CHANNEL, Function, Statistic, Value


@dataclass(frozen=True)
class Scope:
    over_batch: bool
    group: int = 1
    """Channels that share their statistics."""


BATCH_SCOPE = Scope(over_batch=True)


@dataclass(frozen=True)
class Statistics:
    mean: Value
    inverse_deviation: Value
    scope: Scope | None
    """None for running statistics, which do not depend on the input, and for a layer norm's."""


def measure(builder: Builder, x: Value, scope: Scope, epsilon: float) -> Statistics:
    mean, variance, _ = builder.reduce(Statistic.MOMENTS, x, scope.over_batch, scope.group)
    return from_moments(builder, mean, variance, epsilon, scope)


def from_moments(
    builder: Builder, mean: Value, variance: Value, epsilon: float, scope: Scope | None = None
) -> Statistics:
    return Statistics(mean, builder.apply(Function.RSQRT, builder.add(variance, epsilon)), scope)


def batch_moments(builder: Builder, x: Value) -> tuple[Value, Value]:
    """The mean and the unbiased variance, which running statistics follow."""
    mean, _, unbiased = builder.reduce(Statistic.MOMENTS, x, over_batch=True)
    return mean, unbiased


def normalize(builder: Builder, x: Value, statistics: Statistics, weight: Value | None, bias: Value | None) -> Value:
    # Centre first: folding the mean into the shift would cancel digits when it is large.
    centred, scale = builder.subtract(x, statistics.mean), _scale(builder, statistics, weight)
    return builder.multiply(centred, scale) if bias is None else builder.multiply_add(centred, scale, bias)


def gradients(
    builder: Builder, gradient: Value, x: Value, statistics: Statistics, weight: Value | None
) -> tuple[Value, Value, Value]:
    """The gradients of the input, the weight and the bias."""
    # Whatever is the same for all voxels of a channel is applied to the sums, and not to each term.
    inverse, centred = statistics.inverse_deviation, builder.subtract(x, statistics.mean)
    product, scale = builder.multiply(gradient, centred), _scale(builder, statistics, weight)
    bias_gradient, _ = builder.reduce(Statistic.TOTAL, gradient, over_batch=True)
    if statistics.scope is None or statistics.scope.over_batch:
        weight_gradient = builder.multiply(builder.reduce(Statistic.TOTAL, product, over_batch=True)[0], inverse)
    else:
        by_sample = builder.multiply(builder.reduce(Statistic.TOTAL, product, over_batch=False)[0], inverse)
        weight_gradient, _ = builder.reduce(Statistic.TOTAL, by_sample, over_batch=True)
    if (scope := statistics.scope) is None:
        return builder.multiply(gradient, scale), weight_gradient, bias_gradient

    def correction(term: Value) -> Value:
        mean = builder.multiply(builder.reduce(Statistic.TOTAL, term, scope.over_batch)[1], scale)
        if scope.group > 1:
            _, mean = builder.reduce(Statistic.TOTAL, mean, scope.over_batch, scope.group)
        return builder.apply(Function.NEGATE, mean)

    slope = builder.multiply(builder.multiply(correction(product), inverse), inverse)
    through_statistics = builder.multiply_add(centred, slope, correction(gradient))
    return builder.multiply_add(gradient, scale, through_statistics), weight_gradient, bias_gradient


def input_gradient(
    builder: Builder,
    gradient: Value,
    x: Value,
    statistics: Statistics,
    weight: Value | None,
    sums: Sequence[Value],
    count: int,
) -> Value:
    """For a batch of which `x` is only a part, from the weight's and the bias's gradients over all `count` numbers."""
    (weight_gradient, bias_gradient), scale = sums, _scale(builder, statistics, weight)
    share = builder.multiply(scale, -1 / count)
    slope = builder.multiply(builder.multiply(weight_gradient, statistics.inverse_deviation), share)
    shift = builder.multiply(bias_gradient, share)
    return builder.multiply_add(
        gradient, scale, builder.multiply_add(builder.subtract(x, statistics.mean), slope, shift)
    )


def measure_voxels(builder: Builder, x: Value, epsilon: float) -> Statistics:
    """Layer norm's: each voxel's own, across its channels."""
    mean = _channel_mean(builder, x)
    centred = builder.subtract(x, mean)
    return from_moments(builder, mean, _channel_mean(builder, builder.multiply(centred, centred)), epsilon)


def normalize_voxels(
    builder: Builder, x: Value, statistics: Statistics, weight: Value | None, bias: Value | None
) -> Value:
    result = normalize(builder, x, statistics, None, None)
    if weight is None:
        return result if bias is None else builder.add(result, bias)
    return builder.multiply(result, weight) if bias is None else builder.multiply_add(result, weight, bias)


def voxel_gradients(
    builder: Builder, gradient: Value, x: Value, statistics: Statistics, weight: Value | None
) -> tuple[Value, Value, Value]:
    """As `gradients`, of a layer norm."""
    standard = normalize(builder, x, statistics, None, None)
    scaled = gradient if weight is None else builder.multiply(gradient, weight)
    slope = _channel_mean(builder, builder.multiply(scaled, standard))
    through_statistics = builder.multiply_add(standard, slope, _channel_mean(builder, scaled))
    result = builder.multiply(builder.subtract(scaled, through_statistics), statistics.inverse_deviation)
    of_weight, of_bias = (
        builder.reduce(Statistic.TOTAL, terms, over_batch=True)[0]
        for terms in (builder.multiply(gradient, standard), gradient)
    )
    return result, of_weight, of_bias


def _channel_mean(builder: Builder, x: Value) -> Value:
    return builder.divide(builder.reduce_channels(x), x.shape[CHANNEL])


def _scale(builder: Builder, statistics: Statistics, weight: Value | None) -> Value:
    inverse = statistics.inverse_deviation
    return inverse if weight is None else builder.multiply(inverse, weight)
