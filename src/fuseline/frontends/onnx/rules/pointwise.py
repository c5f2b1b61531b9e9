"""Arithmetic and activations. Spelled-out forms, such as SiLU's and GELU's, fuse into the same code as whole ones."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from fuseline.frontends.onnx.items import Item, arranged_form, arranged_item, require_field
from fuseline.frontends.onnx.lowering import Lowering
from fuseline.frontends.onnx.rules.registry import lowers
from fuseline.ir import activations, operators
from fuseline.ir.arrangements import Arrangement
from fuseline.ir.builder import Builder, Operand
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import Function, Value

Formula = Callable[..., Any]
"""Takes the builder, an operand for each input, and the attributes by name."""


def pointwise(operator: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        @lowers(operator)
        def rule(lowering: Lowering, *items: Item | None) -> Item:
            shape, builder = lowering.result_shape, lowering.builder
            require_field(lowering.inferred[0])
            whole = [known for item in items if item and item.shape == shape and (known := arranged_form(item))]
            latest = max(whole, key=lambda known: known.field.number, default=None)
            frame = latest.arrangement if latest else Arrangement.of_tensor(shape)
            operands = (item and lowering.operand(item, frame) for item in items)
            attributes = {name: value for name, value in lowering.node.attributes.items() if name != "consumed_inputs"}
            result = formula(builder, *operands, **attributes)
            # An operand that is handed on as it is may be the caller's.
            return arranged_item(builder.apply(Function.COPY, result) if result.strides else result, frame)

        return formula

    return register


def _applying(function: Function, builder: Builder, *operands: Operand) -> Value:
    return builder.apply(function, *operands)


def _folding(function: Formula, builder: Builder, *operands: Operand) -> Any:
    return reduce(partial(function, builder), operands)


_FUNCTIONS = {"Add": Function.ADD, "Sub": Function.SUBTRACT, "Mul": Function.MULTIPLY, "Div": Function.DIVIDE}
_FUNCTIONS |= {"Neg": Function.NEGATE, "Sqrt": Function.SQRT, "Exp": Function.EXP, "Log": Function.LOG}
for _operator, _function in _FUNCTIONS.items():
    pointwise(_operator)(partial(_applying, _function))
pointwise("Sum")(partial(_folding, Builder.add))
pointwise("Max")(partial(_folding, partial(operators.extreme, largest=True)))
pointwise("Min")(partial(_folding, partial(operators.extreme, largest=False)))
pointwise("Reciprocal")(partial(operators.power, exponent=-1))
pointwise("Abs")(activations.absolute)
pointwise("Relu")(activations.relu)
pointwise("Sigmoid")(activations.sigmoid)
pointwise("Tanh")(activations.tanh)
pointwise("Erf")(activations.erf)
pointwise("Elu")(activations.elu)
pointwise("HardSwish")(activations.hardswish)
pointwise("Softplus")(activations.softplus)


@pointwise("Pow")
def power(builder: Builder, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or not isinstance(base, Value):
        raise DeclinedError("only a constant exponent is fused")
    return operators.power(builder, base, exponent)


@pointwise("Clip")
def clip(builder: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if any(isinstance(limit, float) and math.isnan(limit) for limit in (min, max)):
        raise DeclinedError("a limit is NaN")
    return activations.clamp(builder, x, min, max)


@pointwise("LeakyRelu")
@pointwise("PRelu")
def leaky_relu(builder: Builder, x: Value, alpha: Operand) -> Value:
    return activations.leaky(builder, x, x, alpha)


@pointwise("Selu")
def selu(builder: Builder, x: Value, alpha: float, gamma: float) -> Value:
    return activations.elu(builder, x, alpha, gamma)


@pointwise("HardSigmoid")
def hard_sigmoid(builder: Builder, x: Value, alpha: float, beta: float) -> Value:
    return activations.clamp(builder, builder.multiply_add(x, alpha, beta), 0.0, 1.0)


@pointwise("Swish")
def swish(builder: Builder, x: Value, alpha: float) -> Value:
    return builder.multiply(x, activations.sigmoid(builder, activations.scaled(builder, x, alpha)))


@pointwise("Mish")
def mish(builder: Builder, x: Value) -> Value:
    return builder.multiply(x, activations.tanh(builder, activations.softplus(builder, x)))


@pointwise("Gelu")
def gelu(builder: Builder, x: Value, approximate: str) -> Value:
    return activations.gelu(builder, x, approximate == "tanh")[0]
