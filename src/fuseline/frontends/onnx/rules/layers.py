"""Norms, reductions and linear layers."""

from dataclasses import replace

import numpy

from fuseline.frontends.onnx.items import Item, arranged_form, arranged_item, constant_item, require_field, reshaped
from fuseline.frontends.onnx.lowering import Lowering
from fuseline.frontends.onnx.rules.registry import computed, lowers
from fuseline.ir import activations, normalization, operators
from fuseline.ir.arrangements import Arrangement, total_along
from fuseline.ir.normalization import Scope
from fuseline.ir.operators import DeclinedError, field_axis
from fuseline.ir.terms import CHANNEL, Value


def _vectors(lowering: Lowering, x: Item, *items: Item) -> list[Value]:
    if len(x.shape) < 2 or any(len(item.shape) != 1 for item in items):
        raise DeclinedError("its input has no channels, or a weight is no vector")
    if wrong := [item.shape[0] for item in items if item.shape[0] != x.shape[CHANNEL]]:
        raise ValueError(f"it takes {wrong[0]} channels, and gets {x.shape[CHANNEL]}")
    return list(map(lowering.field, items))


@lowers("BatchNormalization")
def batch_norm(lowering: Lowering, x: Item, *vectors: Item) -> Item:
    if lowering.get("training_mode"):
        raise DeclinedError("it was exported in training mode")
    field, (weight, bias, mean, variance) = lowering.field(x), _vectors(lowering, x, *vectors)
    statistics = normalization.from_moments(lowering.builder, mean, variance, lowering.get("epsilon"))
    return computed(normalization.normalize(lowering.builder, field, statistics, weight, bias), len(x.shape))


def _in_groups(lowering: Lowering, x: Item, groups: int, *vectors: Item) -> Item:
    """The weight and the bias have a number for each channel, or for each group."""
    field, builder = lowering.field(x), lowering.builder
    if groups < 1 or x.shape[CHANNEL] % groups:
        raise ValueError(f"it takes a multiple of {groups} channels, and gets {x.shape[CHANNEL]}")
    if (size := x.shape[CHANNEL] // groups) > 1 and vectors[0].shape == (groups,):
        if any(vector.constant is None for vector in vectors):
            raise DeclinedError("its weights are for groups, and only known when it runs")
        vectors = tuple(constant_item(numpy.repeat(vector.constant, size)) for vector in vectors)
    statistics = normalization.measure(builder, field, Scope(False, size), lowering.get("epsilon"))
    _vectors(lowering, x, *vectors)
    weight, bias = (
        None if vector.constant is not None and (vector.constant == neutral).all() else lowering.field(vector)
        for vector, neutral in zip(vectors, (1, 0), strict=True)
    )
    return computed(normalization.normalize(builder, field, statistics, weight, bias), len(x.shape))


@lowers("GroupNormalization")
def group_norm(lowering: Lowering, x: Item, *vectors: Item) -> Item:
    return _in_groups(lowering, x, lowering.get("num_groups"), *vectors)


@lowers("InstanceNormalization")
def instance_norm(lowering: Lowering, x: Item, *vectors: Item) -> Item:
    """Group norm is spelled as this between two reshapes, with the groups in the channels' place."""
    require_field(x)
    _vectors(lowering, x, *vectors)
    source, groups = x.source, x.shape[CHANNEL]
    is_grouping = source and 2 <= len(source.shape) <= 5 and source.shape[0] == x.shape[0]
    if source and is_grouping and source.shape[CHANNEL] % groups == 0 and vectors[0].constant is not None:
        result = reshaped(_in_groups(lowering, source, groups, *vectors), x.shape)
        return replace(result, is_grouped=True) if result.source else result
    return _in_groups(lowering, x, groups, *vectors)


@lowers("Softmax", "LogSoftmax")
def softmax(lowering: Lowering, x: Item) -> Item:
    require_field(x)
    operators.require_softmax_across_channels(lowering.get("axis"), len(x.shape))
    builder, field = lowering.builder, lowering.field(x)
    if lowering.node.operator == "Softmax":
        return computed(operators.softmax(builder, field, logarithm=False), len(x.shape))
    # The standard keeps the digits of a logarithm near zero, so the largest term stays out of the sum.
    shifted = builder.subtract(field, builder.reduce_channels(field, maximum=True))
    is_largest = builder.equal(shifted, 0.0)
    ties = builder.subtract(builder.reduce_channels(builder.select(is_largest, 1.0, 0.0)), 1.0)
    rest = builder.reduce_channels(builder.select(is_largest, 0.0, activations.exp(builder, shifted)))
    return computed(builder.subtract(shifted, activations.log1p(builder, builder.add(ties, rest))), len(x.shape))


@lowers("ReduceMean", "ReduceSum", "GlobalAveragePool")
def total(lowering: Lowering, x: Item, _: Item | None = None) -> Item:
    require_field(x)
    rank, operator = len(x.shape), lowering.node.operator
    axes = range(2, rank) if operator == "GlobalAveragePool" else lowering.get("axes")
    if not axes and (operator == "GlobalAveragePool" or lowering.get("noop_with_empty_axes")):
        return x
    if (known := arranged_form(x)) and not known.arrangement.is_in_order:
        return reshaped(
            arranged_item(*total_along(lowering.builder, known, axes or range(rank), operator != "ReduceSum")),
            lowering.result_shape,
        )
    reduced = [field_axis(axis, rank) for axis in axes or range(rank)]
    result = operators.total(lowering.builder, lowering.field(x), reduced, mean=operator != "ReduceSum")
    return reshaped(computed(result, rank), lowering.result_shape)


def _matrix(lowering: Lowering, item: Item, transposed: bool) -> Value:
    """As a field whose samples are its rows."""
    require_field(item)
    tensor, order = lowering.tensor(item), slice(None, None, -1 if transposed else 1)
    return lowering.builder.view(tensor, (*tensor.shape[order], 1, 1, 1), (*(tensor.strides or ())[order], 0, 0, 0))


def _product(lowering: Lowering, rows: Value, weight: Value) -> Value:
    """A convolution with one tap."""
    if rows.shape[CHANNEL] != weight.shape[CHANNEL]:
        raise ValueError(f"it takes {weight.shape[CHANNEL]} features, and gets {rows.shape[CHANNEL]}")
    shape = (rows.shape[0], weight.shape[0], *rows.shape[2:])
    return lowering.builder.convolve(rows, weight, operators.ONE_VOXEL, False, shape)


@lowers("Gemm")
def general_product(lowering: Lowering, left: Item, right: Item, addend: Item | None = None) -> Item:
    if len(left.shape) != 2:
        raise DeclinedError("only a product of two matrices has a kernel")
    builder, rows = lowering.builder, _matrix(lowering, left, True) if lowering.get("transA") else lowering.field(left)
    product = _product(lowering, rows, _matrix(lowering, right, not lowering.get("transB")))
    result = activations.scaled(builder, product, lowering.get("alpha"))
    if addend and lowering.get("beta"):
        if numpy.broadcast_shapes(addend.shape, result.shape[:2]) != result.shape[:2]:
            raise ValueError("its addend is larger than its result")
        result = builder.add(result, activations.scaled(builder, lowering.field(addend, 2), lowering.get("beta")))
    return computed(result, 2)


@lowers("MatMul")
def product(lowering: Lowering, left: Item, right: Item) -> Item:
    require_field(left)
    if len(left.shape) < 2 or len(right.shape) != 2:
        raise DeclinedError("only a product with one matrix has a kernel")
    rows = _rows(left)
    field = _product(lowering, lowering.field_as(left, rows), _matrix(lowering, right, True))
    return arranged_item(field, rows.with_channels(right.shape[-1], -1))


@lowers("LayerNormalization")
def layer_norm(lowering: Lowering, x: Item, weight: Item, bias: Item | None = None) -> list[Item]:
    require_field(x)
    if lowering.get("axis") % len(x.shape) != len(x.shape) - 1:
        raise DeclinedError("only a norm over the last axis alone is fused")
    if numpy.broadcast_shapes(x.shape, *(each.shape for each in (weight, bias) if each)) != x.shape:
        raise ValueError("its weight or its bias is larger than its input")
    builder, rows = lowering.builder, _rows(x)
    field, scale, shift = (
        lowering.field_as(x, rows),
        lowering.field_as(weight, rows),
        lowering.field_as(bias, rows) if bias else None,
    )
    statistics = normalization.measure_voxels(builder, field, lowering.get("epsilon"))
    results = [arranged_item(normalization.normalize_voxels(builder, field, statistics, scale, shift), rows)]
    results += [
        arranged_item(each, rows.with_channels(1, -1)) for each in (statistics.mean, statistics.inverse_deviation)
    ]
    return [result for result, name in zip(results, lowering.node.proto.output, strict=False) if name]


def _rows(x: Item) -> Arrangement:
    """With the last axis as the channels."""
    if (known := arranged_form(x)) and known.arrangement.has_channels_at(-1):
        return known.arrangement
    return Arrangement.of_rows(x.shape[:-1], x.shape[-1]).reshaped(x.shape)
