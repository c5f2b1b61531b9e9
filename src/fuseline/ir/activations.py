"""Activations and their gradients, from the few functions that the back ends know.

A NaN fails every comparison, so each `select` is turned the way that gives PyTorch's result for one.
"""

import math
from collections.abc import Sequence

from fuseline.ir.builder import Builder, Operand
from fuseline.ir.terms import Function, Value

# The normal distribution function is 1/2 + x P(x²) / Q(x²), to within 2e-7 in float32. This is a minimax fit up to the
# square at which it rounds to one. It takes half the instructions of a formula with an exponential.
_NORMAL_NUMERATOR = (0.39894223, 0.034376167, 0.0047072633, 0.00017385138, 6.3565412e-06, 2.2145299e-08)
_NORMAL_DENOMINATOR = (1.0, 0.252834, 0.028940123, 0.0019129819, 7.510216e-05, 1.1802123e-06)
_NORMAL_LAST_SQUARE = 5.6**2
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def relu(builder: Builder, x: Value) -> Value:
    return clamp(builder, x, 0.0, None)


def relu_gradient(builder: Builder, gradient: Value, output: Value, threshold: float = 0.0) -> Value:
    # Selecting, not multiplying, keeps an infinite gradient out of closed positions.
    return builder.select(builder.less_equal(output, threshold), 0.0, gradient)


def clamp(builder: Builder, x: Value, low: float | None, high: float | None) -> Value:
    if low is not None:
        x = builder.select(builder.less(x, low), low, x)
    return x if high is None else builder.select(builder.less(high, x), high, x)


def between(builder: Builder, x: Value, low: float, high: float, inside: Operand) -> Value:
    """`inside` where x lies strictly between the two, and zero elsewhere. It takes one mask, to keep for backward."""
    return builder.select(builder.less(low, builder.select(builder.less(x, high), x, low)), inside, 0.0)


def leaky(builder: Builder, x: Value, value: Value, slope: Operand) -> Value:
    """`value`, times the slope where x is not positive."""
    return builder.select(builder.less(0.0, x), value, builder.multiply(value, slope))


def absolute(builder: Builder, x: Value) -> Value:
    return builder.select(builder.less_equal(x, 0.0), builder.subtract(0.0, x), x)


def sigmoid(builder: Builder, x: Value) -> Value:
    return builder.divide(1.0, builder.add(exp(builder, builder.apply(Function.NEGATE, x)), 1.0))


def hardsigmoid(builder: Builder, x: Value) -> Value:
    return builder.multiply(clamp(builder, builder.add(x, 3.0), 0.0, 6.0), 1 / 6)


def hardswish(builder: Builder, x: Value) -> Value:
    return builder.multiply(x, hardsigmoid(builder, x))


def silu(builder: Builder, x: Value) -> Value:
    return builder.multiply(x, sigmoid(builder, x))


def elu(builder: Builder, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    below = scaled(builder, expm1(builder, scaled(builder, x, input_scale)), alpha * scale)
    return builder.select(builder.less(0.0, x), scaled(builder, x, scale), below)


def scaled(builder: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else builder.multiply(x, factor)


def exp(builder: Builder, x: Value) -> Value:
    return builder.apply(Function.EXP, x)


def expm1(builder: Builder, x: Value) -> Value:
    """Near zero, subtracting one from the exponential would cancel its digits."""
    series = builder.multiply(x, _polynomial(builder, x, [1 / math.factorial(power) for power in range(1, 6)]))
    return builder.select(builder.less(builder.multiply(x, x), 0.01), series, builder.subtract(exp(builder, x), 1.0))


def tanh(builder: Builder, x: Value) -> Value:
    # From ten on the result is one, and much later the exponential overflows.
    grown = expm1(builder, builder.multiply(clamp(builder, x, None, 10.0), 2.0))
    return builder.divide(grown, builder.add(grown, 2.0))


def log1p(builder: Builder, x: Value) -> Value:
    """From zero up. Adding one would round a small number's digits away."""
    series = builder.multiply(x, _polynomial(builder, x, [(-1) ** power / (power + 1) for power in range(6)]))
    return builder.select(builder.less(x, 0.05), series, builder.apply(Function.LOG, builder.add(x, 1.0)))


def softplus(builder: Builder, x: Value) -> Value:
    small = exp(builder, builder.apply(Function.NEGATE, absolute(builder, x)))
    return builder.add(relu(builder, x), log1p(builder, small))


def erf(builder: Builder, x: Value) -> Value:
    ratio = _normal_ratio(builder, builder.multiply(builder.multiply(x, x), 2.0))
    return clamp(builder, builder.multiply(builder.multiply(x, 2 * math.sqrt(2)), ratio), -1.0, 1.0)


def _normal_ratio(builder: Builder, square: Value) -> Value:
    """Beyond the fit it stays as it is, so that its product with x runs into the caller's limits."""
    square = clamp(builder, square, None, _NORMAL_LAST_SQUARE)
    return builder.divide(*(_polynomial(builder, square, each) for each in (_NORMAL_NUMERATOR, _NORMAL_DENOMINATOR)))


def gelu(builder: Builder, x: Value, approximate: bool) -> tuple[Value, Value]:
    """The result and its derivative."""
    square = builder.multiply(x, x)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        inner = builder.multiply(x, builder.multiply_add(square, 2 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE))
        share = sigmoid(builder, inner)
        slope = builder.multiply_add(square, 6 * _GELU_SCALE * _GELU_CUBIC, 2 * _GELU_SCALE)
        density = builder.multiply(builder.multiply(share, builder.subtract(1.0, share)), slope)
    else:
        share = clamp(builder, builder.multiply_add(x, _normal_ratio(builder, square), 0.5), 0.0, 1.0)
        density = builder.multiply(exp(builder, builder.multiply(square, -0.5)), 1 / math.sqrt(2 * math.pi))
    return builder.multiply(x, share), builder.multiply_add(x, density, share)


def _polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = builder.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = builder.multiply_add(result, x, coefficient)
    return result
