"""Operators on a tensor's last axis: linear layers and layer norm. That axis is the channels of their fields."""

from collections.abc import Sequence
from math import prod

from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.rules.registry import (
    aten,
    delegate_if_faster,
    lowers,
    only,
    require_cpu,
    rows_of,
    source_of,
)
from fuseline.ir import normalization
from fuseline.ir.activations import scaled
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.layout import planned
from fuseline.ir.operators import ONE_VOXEL, DeclinedError
from fuseline.ir.terms import Shape, Value
from fuseline.perf.delegation import product_delegation_saves

_TRANSPOSED = 1, 0


@lowers(aten.addmm.default)
def linear(lowering: Lowering, bias: Node, x: Node, weight: Node, beta: float = 1, alpha: float = 1) -> Fields:
    builder, (product, rows) = lowering.builder, _linear(lowering, x, weight)
    if not alpha or not beta:
        raise DeclinedError("a term is scaled by zero, which PyTorch takes for leaving it out")
    return Arranged(
        builder.add(scaled(builder, product, alpha), scaled(builder, lowering.field_as(bias, rows), beta)), rows
    )


@lowers(aten.mm.default)
def product(lowering: Lowering, left: Node, right: Node) -> Fields:
    """A weight's gradient has the rows of one operand as the columns of the other."""
    if left.target is aten.t.default and lowering.builder.backward and example_of(left).shape[0] > 1:
        return _weight_gradient(lowering, left.all_input_nodes[0], right)
    return _linear(lowering, left, right)


def _linear(lowering: Lowering, x: Node, weight: Node) -> Arranged:
    _require_matrices(lowering, x, weight)
    inputs, outputs = example_of(weight).shape
    rows = rows_of(lowering, x)
    result = rows.with_channels(outputs, -1)
    _require_gain(lowering, rows.shape, result.shape, False, [x])
    filters = lowering.field_as(weight, Arrangement.of_tensor((outputs, inputs)).permuted(_TRANSPOSED))
    field = lowering.builder.convolve(lowering.field_as(x, rows), filters, ONE_VOXEL, False, result.shape)
    return Arranged(field, result)


def _weight_gradient(lowering: Lowering, gradient: Node, x: Node) -> Value:
    _require_matrices(lowering, gradient, x)
    rows = rows_of(lowering, x if lowering.computed(x) and not lowering.computed(gradient) else gradient)
    source, result = (rows.with_channels(example_of(each).shape[-1], -1) for each in (x, gradient))
    _require_gain(lowering, source.shape, result.shape, True, [x, gradient])
    fields = lowering.field_as(x, source), lowering.field_as(gradient, result)
    return lowering.builder.weight_gradient(*fields, ONE_VOXEL)


def _require_matrices(lowering: Lowering, *operands: Node) -> None:
    require_cpu(lowering, "matrix products stay with cuBLAS")
    for operand in operands:
        lowering.require_field(example_of(operand))


def _require_gain(lowering: Lowering, source: Shape, result: Shape, gradient: bool, operands: Sequence[Node]) -> None:
    if lowering.options.force:
        return
    batch = lowering.builder.typical_batch
    shapes = planned(source, batch), planned(result, batch)
    unstored = sum(prod(planned(known.field.shape, batch)) for known in map(lowering.computed, operands) if known)
    delegate_if_faster(product_delegation_saves(*shapes, gradient, unstored, lowering.options.machine))


@lowers(aten.native_layer_norm.default)
def layer_norm(
    lowering: Lowering, x: Node, shape: list[int], weight: Node | None, bias: Node | None, epsilon: float
) -> Fields:
    require_cpu(lowering, "layer norm stays with PyTorch")
    if len(shape) != 1:
        raise DeclinedError("only a norm over the last axis alone is fused")
    lowering.require_field(example_of(x))
    builder, rows = lowering.builder, rows_of(lowering, x)
    field = lowering.field_as(x, rows)
    scale, shift = (lowering.field_as(each, rows) if each else None for each in (weight, bias))
    statistics = normalization.measure_voxels(builder, field, epsilon)
    lowering.voxel_statistics[lowering.node] = statistics, rows
    result = normalization.normalize_voxels(builder, field, statistics, scale, shift)
    of_voxels = rows.with_channels(1, -1)
    moments = statistics.mean, statistics.inverse_deviation
    return [Arranged(result, rows), *(Arranged(each, of_voxels) for each in moments)]


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    shape: list[int],
    mean: Node,
    inverse_deviation: Node,
    weight: Node | None,
    bias: Node | None,
    wanted: list[bool],
) -> Fields:
    if (forward := source_of(mean)) not in lowering.voxel_statistics:
        raise DeclinedError("its forward pass was left to PyTorch")
    statistics, rows = lowering.voxel_statistics[forward]
    fields = lowering.field_as(gradient, rows), lowering.field_as(x, rows)
    scale = lowering.field_as(weight, rows) if weight else None
    first, *others = normalization.voxel_gradients(lowering.builder, *fields, statistics, scale)
    return only(wanted, [Arranged(first, rows), *others])
