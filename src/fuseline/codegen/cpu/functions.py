"""The pointwise functions on vectors. LLVM would call the C library for `exp` and `log`, a number at a time."""

import math
from collections.abc import Sequence

from fuseline.codegen.cpu.code import Code, Register
from fuseline.ir.terms import Function

MANTISSA_BITS, EXPONENT_BIAS = 23, 127
# The logarithm of two in two parts. The first has so few bits that its product with any exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this rounds a number to a whole one, and leaves that in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS


def apply(code: Code, function: Function, first: Register, *rest: Register) -> Register:
    match function:
        case Function.COPY:
            return first
        case Function.NEGATE:
            return -first
        case Function.SQRT:
            return code.call(first.type, f"llvm.sqrt.{first.type.suffix}", first)
        case Function.RSQRT:
            return code.constant(first.type, 1) / apply(code, Function.SQRT, first)
        case Function.EXP:
            return _exp(code, first)
        case Function.LOG:
            return _log(code, first)
        case Function.ROUND_TO_FLOAT16:
            return code.convert("fpext", code.convert("fptrunc", first, first.type.of("half")), first.type)
        case Function.ADD:
            return first + rest[0]
        case Function.SUBTRACT:
            return first - rest[0]
        case Function.MULTIPLY:
            return first * rest[0]
        case Function.DIVIDE:
            return first / rest[0]
        case Function.LESS:
            return first < rest[0]
        case Function.LESS_EQUAL:
            return first <= rest[0]
        case Function.EQUAL:
            return code.compare("eq", first, rest[0])
        case Function.MULTIPLY_ADD:
            return code.multiply_add(first, *rest)
        case Function.SELECT:
            return code.select(first, *rest)
    raise NotImplementedError(f"the CPU's kernels have no {function.value}")


def _exp(code: Code, x: Register) -> Register:
    """2ⁿ e^r, with a whole n that leaves |r| at most half of ln 2."""
    kind, bits = x.type, x.type.of("i32")
    # Beyond these the result is zero or infinite anyway. A NaN fails both comparisons, and stays.
    x = code.select(x < -104, code.constant(kind, -104), x)
    x = code.select(x > 89, code.constant(kind, 89), x)
    rounded = code.multiply_add(x, 1 / math.log(2), code.constant(kind, ROUNDER))
    whole = rounded - ROUNDER
    rest = code.multiply_add(whole, -LN2_LOW, code.multiply_add(whole, -LN2_HIGH, x))
    result = _polynomial(code, rest, [1 / math.factorial(power) for power in range(8)])
    # In two factors, since 2ⁿ itself may be out of range when the result is not.
    rounder = code.convert("bitcast", code.constant(kind, ROUNDER), bits)
    exponents = code.convert("bitcast", rounded, bits) - rounder + 2 * EXPONENT_BIAS
    for exponent in (half := exponents >> 1, exponents - half):
        result = result * code.convert("bitcast", exponent << MANTISSA_BITS, kind)
    return result


def _log(code: Code, x: Register) -> Register:
    """n ln 2 + ln m, with m between √½ and √2, where ln m = 2 artanh((m − 1) / (m + 1))."""
    kind, bits = x.type, x.type.of("i32")
    pattern = code.convert("bitcast", x, bits)
    lowest = code.convert("bitcast", code.constant(kind, math.sqrt(0.5)), bits)
    exponent = code.arithmetic("ashr", pattern - lowest, MANTISSA_BITS)
    mantissa = code.convert("bitcast", pattern - (exponent << MANTISSA_BITS), kind)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(code, ratio * ratio, [2 / power for power in (1, 3, 5, 7, 9)])
    result = code.multiply_add(code.convert("sitofp", exponent, kind), math.log(2), series)
    result = code.select(x > 0, code.select(x < math.inf, result, math.inf), math.nan)
    return code.select(code.compare("eq", x, 0), code.constant(kind, -math.inf), result)


def _polynomial(code: Code, x: Register, coefficients: Sequence[float]) -> Register:
    """Lowest power first."""
    result = code.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = code.multiply_add(result, x, code.constant(x.type, coefficient))
    return result
