"""Activations. Each rule here takes fields in place of nodes."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, Rule, example_of
from fuseline.frontends.pytorch.rules.registry import aten, pointwise
from fuseline.ir import activations
from fuseline.ir.builder import Builder, Operand
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import Value

Formula = TypeVar("Formula", bound=Rule)


def activation(*operators: Any) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        @pointwise(*operators)
        def rule(lowering: Lowering, *arguments: Any, **keywords: Any) -> Fields:
            rank = max(example_of(argument).dim() for argument in arguments if isinstance(argument, Node))
            fields = (lowering.field(a, rank) if isinstance(a, Node) else a for a in arguments)
            return function(lowering.builder, *fields, **keywords)

        return function

    return register


activation(aten.relu.default)(activations.relu)
activation(aten.threshold_backward.default)(activations.relu_gradient)
activation(aten.sigmoid.default)(activations.sigmoid)
activation(aten.tanh.default)(activations.tanh)
activation(aten.hardsigmoid.default)(activations.hardsigmoid)
activation(aten.hardswish.default)(activations.hardswish)
activation(aten.silu.default)(activations.silu)
activation(aten.elu.default)(activations.elu)


@activation(aten.leaky_relu.default, aten._prelu_kernel.default)
def leaky_relu(builder: Builder, x: Value, slope: Operand = 0.01) -> Fields:
    return activations.leaky(builder, x, x, slope)


@activation(aten.leaky_relu_backward.default)
def leaky_relu_backward(builder: Builder, gradient: Value, x: Value, slope: float, x_is_result: bool) -> Fields:
    if x_is_result and slope < 0:
        raise DeclinedError("with a negative slope, the result does not tell the input's sign")
    return activations.leaky(builder, x, gradient, slope)


@activation(aten._prelu_kernel_backward.default)
def prelu_backward(builder: Builder, gradient: Value, x: Value, slope: Value) -> Fields:
    terms = builder.select(builder.less(0.0, x), 0.0, builder.multiply(x, gradient))
    return [activations.leaky(builder, x, gradient, slope), terms]


@activation(aten.hardtanh.default)
def hardtanh(builder: Builder, x: Value, low: float = -1, high: float = 1) -> Fields:
    return clamp(builder, x, low, high)


@activation(aten.clamp.default, aten.clamp_min.default)
def clamp(builder: Builder, x: Value, low: float | None = None, high: float | None = None) -> Fields:
    if any(limit is not None and math.isnan(limit) for limit in (low, high)):
        raise DeclinedError("a limit is NaN")
    return activations.clamp(builder, x, low, high)


@activation(aten.clamp_max.default)
def clamp_max(builder: Builder, x: Value, high: float) -> Fields:
    return clamp(builder, x, high=high)


@activation(aten.hardtanh_backward.default)
def hardtanh_backward(builder: Builder, gradient: Value, x: Value, low: float, high: float) -> Fields:
    return activations.between(builder, x, low, high, gradient)


@activation(aten.hardsigmoid_backward.default)
def hardsigmoid_backward(builder: Builder, gradient: Value, x: Value) -> Fields:
    return activations.between(builder, x, -3.0, 3.0, builder.multiply(gradient, 1 / 6))


@activation(aten.hardswish_backward.default)
def hardswish_backward(builder: Builder, gradient: Value, x: Value) -> Fields:
    rising = builder.multiply(gradient, builder.multiply_add(x, 1 / 3, 0.5))
    return builder.select(builder.less_equal(x, -3.0), 0.0, builder.select(builder.less(x, 3.0), rising, gradient))


@activation(aten.sigmoid_backward.default)
def sigmoid_backward(builder: Builder, gradient: Value, result: Value) -> Fields:
    return builder.multiply(builder.multiply(gradient, builder.subtract(1.0, result)), result)


@activation(aten.tanh_backward.default)
def tanh_backward(builder: Builder, gradient: Value, result: Value) -> Fields:
    return builder.multiply(gradient, builder.subtract(1.0, builder.multiply(result, result)))


@activation(aten.silu_backward.default)
def silu_backward(builder: Builder, gradient: Value, x: Value) -> Fields:
    share = activations.sigmoid(builder, x)
    return builder.multiply(
        builder.multiply(gradient, share), builder.multiply_add(x, builder.subtract(1.0, share), 1.0)
    )


@activation(aten.gelu.default)
def gelu(builder: Builder, x: Value, approximate: str = "none") -> Fields:
    return activations.gelu(builder, x, approximate == "tanh")[0]


@activation(aten.gelu_backward.default)
def gelu_backward(builder: Builder, gradient: Value, x: Value, approximate: str = "none") -> Fields:
    return builder.multiply(gradient, activations.gelu(builder, x, approximate == "tanh")[1])


@activation(aten.elu_backward.default)
def elu_backward(
    builder: Builder, gradient: Value, alpha: float, scale: float, input_scale: float, x_is_result: bool, x: Value
) -> Fields:
    if not x_is_result:
        slope = activations.scaled(
            builder, activations.exp(builder, activations.scaled(builder, x, input_scale)), alpha * scale
        )
    elif alpha >= 0:
        slope = builder.add(x, alpha * scale)
    else:
        raise DeclinedError("with a negative alpha, the result does not tell the input's sign")
    return builder.multiply(
        gradient, builder.select(builder.less_equal(x, 0.0), activations.scaled(builder, slope, input_scale), scale)
    )
