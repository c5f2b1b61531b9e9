"""Activations and their gradients, from the few functions that the back ends know.

A NaN fails every comparison, so each `select` is turned the way that gives PyTorch's result for one.
"""

import math
from collections.abc import Sequence

from fuseline.ir.builder import Builder, Operand
from fuseline.ir.terms import Function, Value

# Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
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
    """Near zero, one less the complement would cancel its digits."""
    square = builder.multiply(x, x)
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(5)]
    far = builder.multiply_add(_half_erfc(builder, x, 1, exp(builder, builder.apply(Function.NEGATE, square))), -2, 1)
    signed = builder.select(builder.less(x, 0.0), builder.apply(Function.NEGATE, far), far)
    return builder.select(builder.less(square, 0.16), builder.multiply(x, _polynomial(builder, square, terms)), signed)


def _half_erfc(builder: Builder, x: Value, divisor: float, bell: Value) -> Value:
    """Of u = |x| / divisor, given exp(-u²)."""
    t = builder.divide(1.0, builder.multiply_add(absolute(builder, x), _ERFC_SCALE / divisor, 1.0))
    return builder.multiply(builder.multiply(t, _polynomial(builder, t, [c / 2 for c in _ERFC_SERIES])), bell)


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
        bell = exp(builder, builder.multiply(square, -0.5))
        tail = _half_erfc(builder, x, math.sqrt(2), bell)
        share = builder.select(builder.less(x, 0.0), tail, builder.subtract(1.0, tail))
        density = builder.multiply(bell, 1 / math.sqrt(2 * math.pi))
    return builder.multiply(x, share), builder.multiply_add(x, density, share)


def _polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = builder.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = builder.multiply_add(result, x, coefficient)
    return result
