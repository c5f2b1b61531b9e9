"""The ATen operators that we lower, each as a function of the operator's own arguments."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuseline.compiler.frontend.lowering import DeclinedError, Fields, Lowering, Rule, example_of
from fuseline.ir import normalization
from fuseline.ir.builder import Operand
from fuseline.ir.graph import CHANNEL, DEPTH, Function, Shape, Statistic, Value, Window
from fuseline.ir.layout import as_field
from fuseline.ir.normalization import BATCH_SCOPE, Scope, Statistics
from fuseline.perf.delegation import delegation_saves

aten = torch.ops.aten
RULES: dict[Any, Rule] = {}


def lowers(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


# Convolution


def _window(
    weight: Value, stride: list[int], padding: list[int], dilation: list[int], groups: int, rank: int
) -> Window:
    def per_axis(numbers: list[int], fill: int) -> Shape:
        return as_field((fill, fill, *(numbers * (rank - 2) if len(numbers) == 1 else numbers)), fill)[DEPTH:]

    if groups != 1:
        raise DeclinedError(f"there is no kernel for a convolution with {groups} groups")
    if max(dilation) > 1:
        raise DeclinedError(f"there is no kernel for a convolution with dilation {tuple(dilation)}")
    return Window(weight.shape[DEPTH:], per_axis(stride, 1), per_axis(padding, 0))


@lowers(aten.convolution.default)
def convolution(
    lowering: Lowering,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Fields:
    _require_cpu(lowering)
    filters, shape = lowering.field(weight), lowering.result_shape
    window = _window(filters, stride, padding, dilation, groups, len(shape))
    _require_gain(lowering, window, [(lowering.field(x).shape, as_field(shape), transposed, False)])
    result = lowering.builder.convolve(lowering.field(x), filters, window, transposed, as_field(shape))
    return result if bias is None else lowering.builder.add(result, lowering.field(bias))


@lowers(aten.convolution_backward.default)
def convolution_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    weight: Node,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Fields:
    _require_cpu(lowering)
    builder, filters = lowering.builder, lowering.field(weight)
    window = _window(filters, stride, padding, dilation, groups, example_of(x).dim())
    incoming, source = lowering.field(gradient), lowering.field(x)
    sides = (incoming.shape, source.shape) if transposed else (source.shape, incoming.shape)
    parts = [(incoming.shape, source.shape, not transposed, False), (*sides, False, True)]
    _require_gain(lowering, window, [part for part, keep in zip(parts, wanted, strict=False) if keep])
    bias_gradient = lowering.channel_sums.get(incoming) or builder.reduce(Statistic.TOTAL, incoming, True)[0]
    # A transposed convolution is an ordinary one with its two sides swapped.
    weight_gradient = builder.weight_gradient(*((incoming, source) if transposed else (source, incoming)), window)
    results = builder.convolve(incoming, filters, window, not transposed, source.shape), weight_gradient, bias_gradient
    return _only(wanted, results)


def _require_cpu(lowering: Lowering) -> None:
    if lowering.options.machine.target.is_gpu:
        raise DeclinedError("on a GPU, convolutions stay with cuDNN")


def _require_gain(lowering: Lowering, window: Window, parts: list[tuple[Shape, Shape, bool, bool]]) -> None:
    """Each part is a source, a result, whether it is transposed, and whether it is the weight gradient."""
    options = lowering.options
    if options.force:
        return
    saved = sum(delegation_saves(a, b, window, t, g, options.machine, options.winograd) for a, b, t, g in parts)
    if saved > 0:
        raise DeclinedError(f"PyTorch's kernel is predicted to be {saved * 1e3:.2f} ms faster on this shape")


def _only(wanted: list[bool], results: Sequence[Value]) -> Fields:
    return [result if keep else None for keep, result in zip(wanted, results, strict=True)]


# Normalisation


def _normalized(lowering: Lowering, x: Node, statistics: Statistics, weight: Node | None, bias: Node | None) -> Value:
    scale, shift = lowering.optional_field(weight), lowering.optional_field(bias)
    result = normalization.normalize(lowering.builder, lowering.field(x), statistics, scale, shift)
    lowering.statistics[lowering.node] = statistics
    return result


def _statistics_behind(lowering: Lowering, mean: Node) -> Statistics | None:
    """PyTorch's may be rounded, or have a number for each group where ours have one for each channel."""
    while mean not in lowering.statistics and (mean.target in _ALIASES or mean.target is operator.getitem):
        mean = mean.all_input_nodes[0]
    return lowering.statistics.get(mean)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_running_statistics(
    lowering: Lowering, x: Node, weight: Node | None, bias: Node | None, training: bool, momentum: float, epsilon: float
) -> list[Value]:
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
    statistics = normalization.from_running(lowering.builder, lowering.field(mean), lowering.field(variance), epsilon)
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
    field = lowering.field
    if training:
        statistics = _statistics_behind(lowering, mean) or Statistics(
            field(mean), field(inverse_deviation), BATCH_SCOPE
        )
    else:
        statistics = normalization.from_running(lowering.builder, field(running_mean), field(running_variance), epsilon)
    return _only(wanted, _norm_gradients(lowering, gradient, x, statistics, weight))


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
    return _only(wanted, _norm_gradients(lowering, gradient, x, statistics, weight))


def _norm_gradients(
    lowering: Lowering, gradient: Node, x: Node, statistics: Statistics, weight: Node | None
) -> Sequence[Value]:
    fields = lowering.field(gradient), lowering.field(x)
    results = normalization.gradients(lowering.builder, *fields, statistics, lowering.optional_field(weight))
    if statistics.scope and statistics.scope.group == 1:
        # The norm removes any shift of a channel, so a bias before it has gradient zero. A product keeps NaNs.
        lowering.channel_sums[results[0]] = lowering.builder.multiply(results[1], 0.0)
    return results


# Pointwise


def _operands(lowering: Lowering, *arguments: Node | float) -> list[Operand]:
    if any(isinstance(argument, complex) for argument in arguments):
        raise DeclinedError("the kernels take real numbers")
    rank = len(lowering.result_shape)
    return [lowering.field(a, rank) if isinstance(a, Node) else float(a) for a in arguments]


def _arithmetic(function: Function) -> Rule:
    def rule(lowering: Lowering, *arguments: Node | float, alpha: float = 1) -> Fields:
        operands = _operands(lowering, *arguments[: function.arity])
        # The overloads that take a number pass alpha by position.
        (scale,) = arguments[function.arity :] or (alpha,)
        if scale != 1:
            operands[1] = lowering.builder.multiply(operands[1], *_operands(lowering, scale))
        return lowering.builder.apply(function, *operands)

    return rule


lowers(aten.add.Tensor, aten.add.Scalar)(_arithmetic(Function.ADD))
lowers(aten.sub.Tensor, aten.sub.Scalar)(_arithmetic(Function.SUBTRACT))
lowers(aten.mul.Tensor, aten.mul.Scalar)(_arithmetic(Function.MULTIPLY))
lowers(aten.div.Tensor, aten.div.Scalar)(_arithmetic(Function.DIVIDE))
lowers(aten.neg.default)(_arithmetic(Function.NEGATE))


@lowers(aten.clone.default, aten._to_copy.default)
def clone(lowering: Lowering, x: Node, **_: Any) -> Fields:
    """The lowering gives every result its traced dtype and layout, and declines other devices and dtypes."""
    field = lowering.any_field(x)
    # Our own values never change, so they need no copy. PyTorch's might, which may be why it is cloned.
    return field if field.strides is None else lowering.builder.apply(Function.COPY, field)


@lowers(aten.relu.default)
def relu(lowering: Lowering, x: Node) -> Fields:
    return lowering.builder.relu(lowering.field(x))


@lowers(aten.threshold_backward.default)
def threshold_backward(lowering: Lowering, gradient: Node, output: Node, threshold: float) -> Fields:
    return lowering.builder.relu_gradient(lowering.field(gradient), lowering.field(output), threshold)


@lowers(aten.leaky_relu.default)
def leaky_relu(lowering: Lowering, x: Node, slope: float = 0.01) -> Fields:
    return leaky_relu_backward(lowering, x, x, slope, False)


@lowers(aten.leaky_relu_backward.default)
def leaky_relu_backward(lowering: Lowering, gradient: Node, x: Node, slope: float, x_is_result: bool) -> Fields:
    if x_is_result and slope < 0:
        raise DeclinedError("with a negative slope, the result does not tell the input's sign")
    builder, incoming = lowering.builder, lowering.field(gradient)
    positive = builder.apply(Function.LESS, 0.0, lowering.field(x))
    return builder.select(positive, incoming, builder.multiply(incoming, slope))


# Shapes and reductions

_ALIASES = (aten.detach.default, aten.alias.default)


@lowers(*_ALIASES, aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(lowering: Lowering, x: Node, *_: Any) -> Fields:
    if [size for size in example_of(x).shape if size != 1] != [size for size in lowering.result_shape if size != 1]:
        raise DeclinedError("it changes more than unit axes")
    return lowering.any_field(x)


@lowers(aten.expand.default)
def expand(lowering: Lowering, x: Node, sizes: list[int], implicit: bool = False) -> Fields:
    return lowering.builder.apply(Function.COPY, *_operands(lowering, x), shape=as_field(lowering.result_shape))


def _require_channels(axis: int, rank: int) -> None:
    if rank < 2 or axis % rank != CHANNEL:
        raise DeclinedError(f"only the channel axis is fused, and this is axis {axis} of {rank}")


@lowers(aten.cat.default)
def concatenate(lowering: Lowering, pieces: list[Node], axis: int = 0) -> Fields:
    _require_channels(axis, len(lowering.result_shape))
    return lowering.builder.concatenate([lowering.field(piece) for piece in pieces])


@lowers(aten.slice.Tensor)
def channel_slice(
    lowering: Lowering, x: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Fields:
    _require_channels(axis, len(lowering.result_shape))
    if step != 1:
        raise DeclinedError(f"the slice has step {step}")
    field = lowering.field(x)
    channels = range(field.shape[CHANNEL])[start:end]
    return lowering.builder.channel_slice(field, channels.start, len(channels))


def _reduction(result: int) -> Rule:
    def rule(lowering: Lowering, x: Node, axes: list[int] | None, keepdim: bool = False, dtype: Any = None) -> Fields:
        rank = example_of(x).dim()
        reduced = {axis % max(rank, 1) for axis in axes or range(rank)}
        if rank < 3 or reduced - {0} != set(range(2, rank)):
            raise DeclinedError(f"only reductions over all voxels are fused, and this is over axes {sorted(reduced)}")
        return lowering.builder.reduce(Statistic.TOTAL, lowering.field(x), over_batch=0 in reduced)[result]

    return rule


lowers(aten.sum.dim_IntList)(_reduction(0))
lowers(aten.mean.dim)(_reduction(1))
