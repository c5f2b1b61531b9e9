"""Arithmetic and comparisons, with broadcasting."""

from typing import Any

import torch
from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, Rule, example_of
from fuseline.frontends.pytorch.rules.registry import aten, operands, pointwise
from fuseline.ir import activations, operators
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import Function, Value


def _arithmetic(function: Function) -> Rule:
    def rule(lowering: Lowering, *arguments: Node | float, alpha: float = 1) -> Fields:
        values = operands(lowering, *arguments[: function.arity])
        # The overloads that take a number pass alpha by position.
        (scale,) = arguments[function.arity :] or (alpha,)
        if scale != 1:
            values[1] = lowering.builder.multiply(values[1], *operands(lowering, scale))
        return lowering.builder.apply(function, *values)

    return rule


pointwise(aten.add.Tensor, aten.add.Scalar)(_arithmetic(Function.ADD))
pointwise(aten.sub.Tensor, aten.sub.Scalar)(_arithmetic(Function.SUBTRACT))
pointwise(aten.mul.Tensor, aten.mul.Scalar)(_arithmetic(Function.MULTIPLY))
pointwise(aten.div.Tensor, aten.div.Scalar)(_arithmetic(Function.DIVIDE))
pointwise(aten.neg.default)(_arithmetic(Function.NEGATE))
pointwise(aten.sqrt.default)(_arithmetic(Function.SQRT))
pointwise(aten.rsqrt.default)(_arithmetic(Function.RSQRT))
pointwise(aten.exp.default)(_arithmetic(Function.EXP))
pointwise(aten.log.default)(_arithmetic(Function.LOG))


@pointwise(aten.rsub.Scalar, aten.rsub.Tensor)
def subtract_from(lowering: Lowering, x: Node, other: Node | float, alpha: float = 1) -> Fields:
    return _arithmetic(Function.SUBTRACT)(lowering, other, x, alpha)


@pointwise(aten.addcmul.default)
def multiply_add(lowering: Lowering, *tensors: Node, value: float = 1) -> Fields:
    builder, (addend, left, right, scale) = lowering.builder, operands(lowering, *tensors, value)
    return builder.multiply_add(left if scale == 1 else builder.multiply(left, scale), right, addend)


@pointwise(aten.pow.Tensor_Scalar, aten.reciprocal.default)
def power(lowering: Lowering, x: Node, exponent: float = -1) -> Fields:
    return operators.power(lowering.builder, lowering.field(x), exponent)


@pointwise(aten.abs.default)
def absolute(lowering: Lowering, x: Node) -> Fields:
    return activations.absolute(lowering.builder, lowering.field(x))


@pointwise(aten.sgn.default)
def sign(lowering: Lowering, x: Node) -> Fields:
    builder, field = lowering.builder, lowering.field(x)
    return builder.select(builder.less(0.0, field), 1.0, builder.select(builder.less(field, 0.0), -1.0, 0.0))


def _extreme(largest: bool) -> Rule:
    def rule(lowering: Lowering, *arguments: Node) -> Fields:
        left, right = operands(lowering, *arguments)
        return operators.extreme(lowering.builder, left, right, largest)

    return rule


pointwise(aten.maximum.default)(_extreme(largest=True))
pointwise(aten.minimum.default)(_extreme(largest=False))


def _comparison(function: Function, swapped: bool = False) -> Rule:
    def rule(lowering: Lowering, left: Node, right: Node | float) -> Fields:
        builder, values = lowering.builder, operands(lowering, left, right)
        dtype = torch.result_type(example_of(left), example_of(right) if isinstance(right, Node) else right)
        if dtype != torch.float32:
            raise DeclinedError(f"only float32 is compared, and this is {dtype}")
        return builder.apply(function, *(values[::-1] if swapped else values))

    return rule


pointwise(aten.lt.Tensor, aten.lt.Scalar)(_comparison(Function.LESS))
pointwise(aten.le.Tensor, aten.le.Scalar)(_comparison(Function.LESS_EQUAL))
pointwise(aten.gt.Tensor, aten.gt.Scalar)(_comparison(Function.LESS, swapped=True))
pointwise(aten.ge.Tensor, aten.ge.Scalar)(_comparison(Function.LESS_EQUAL, swapped=True))
pointwise(aten.eq.Tensor, aten.eq.Scalar)(_comparison(Function.EQUAL))


@pointwise(aten.ne.Tensor, aten.ne.Scalar)
def differs(lowering: Lowering, left: Node, right: Node | float) -> Fields:
    builder, is_equal = lowering.builder, _comparison(Function.EQUAL)(lowering, left, right)
    assert isinstance(is_equal, Value)
    return builder.less(0.0, builder.select(is_equal, 0.0, 1.0))


@pointwise(aten.logical_and.default)
def both(lowering: Lowering, left: Node, right: Node) -> Fields:
    builder = lowering.builder
    return builder.less(0.0, builder.select(lowering.mask(left), builder.select(lowering.mask(right), 1.0, 0.0), 0.0))


@pointwise(aten.where.self, aten.where.ScalarOther)
def where(lowering: Lowering, condition: Node, if_set: Node | float, if_clear: Node | float) -> Fields:
    return lowering.builder.select(lowering.mask(condition), *operands(lowering, if_set, if_clear))


@pointwise(aten.masked_fill.Scalar)
def masked_fill(lowering: Lowering, x: Node, condition: Node, value: float) -> Fields:
    return where(lowering, condition, value, x)


@pointwise(aten.scalar_tensor.default)
def number(lowering: Lowering, value: float, **_: Any) -> Fields:
    return lowering.builder.apply(Function.COPY, *operands(lowering, value))


@pointwise(aten.clone.default, aten._to_copy.default)
def clone(lowering: Lowering, x: Node, **_: Any) -> Fields:
    """The lowering gives every result its traced dtype and layout, and declines other devices and dtypes."""
    field = lowering.field(x)
    # Our own values never change, so they need no copy. PyTorch's might, which may be why it is cloned.
    return field if field.strides is None else lowering.builder.apply(Function.COPY, field)


@pointwise(aten.copy.default)
def copy(lowering: Lowering, _: Node, source: Node, non_blocking: bool = False) -> Fields:
    return lowering.builder.apply(Function.COPY, *operands(lowering, source), shape=lowering.field_shape)
