"""Dropout. PyTorch draws the numbers, just as it would in eager, and the product is fused."""

from functools import partial

import torch
from torch.fx import Node

from fuseline.frontends.pytorch.fallbacks import Call, Named, Operand
from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.rules.registry import aten, lowers, require_cpu, source_of
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.dtypes import BOOL
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import External, Value


@lowers(aten.native_dropout.default)
def dropout(lowering: Lowering, x: Node, share: float, training: bool | None) -> Fields:
    require_cpu(lowering, "dropout stays with PyTorch")
    lowering.require_field(example_of(x))
    if training is False or not 0 < share < 1:
        raise DeclinedError("it drops all or nothing")
    builder, known, like = lowering.builder, lowering.computed(x), torch.empty_like(example_of(x))
    shape, strides = tuple(like.shape), like.stride()
    frame = known.arrangement if known else Arrangement.of_tensor(shape)
    field, drawn = lowering.field_as(x, frame), builder.tensor(shape, strides)
    call = Call(Named("bernoulli"), (shape, strides, 1 - share), {})
    builder.external(External("bernoulli", "the numbers are to be eager's", call, has_effect=True), [], [drawn])
    kept = builder.less(0.0, builder.view(drawn, frame.shape, frame.strides(strides)))
    lowering.dropouts[lowering.node] = Arranged(kept, frame)
    return [_scaled(lowering, field, Arranged(kept, frame), 1 / (1 - share)), partial(_mask, lowering, drawn)]


@lowers(aten.native_dropout_backward.default)
def dropout_backward(lowering: Lowering, gradient: Node, mask: Node, scale: float) -> Fields:
    if not (kept := lowering.dropouts.get(source_of(mask))):
        raise DeclinedError("its forward pass was left to PyTorch")
    return _scaled(lowering, lowering.field_as(gradient, kept.arrangement), kept, scale)


def _scaled(lowering: Lowering, field: Value, kept: Arranged, scale: float) -> Arranged:
    """A product keeps a NaN that is dropped, as PyTorch's does."""
    return kept._replace(field=lowering.builder.multiply(field, lowering.builder.select(kept.field, scale, 0.0)))


def _mask(lowering: Lowering, drawn: Value, example: torch.Tensor) -> Value:
    mask = lowering.builder.tensor(example.shape, example.stride(), BOOL)
    operation = External(
        "mask", "PyTorch needs a tensor of torch.bool", Call(Named("aten.gt.Scalar"), (Operand(0), 0), {})
    )
    lowering.builder.external(operation, [drawn], [mask])
    return mask
