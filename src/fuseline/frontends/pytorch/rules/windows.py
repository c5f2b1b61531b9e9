"""Pooling, interpolation, and padding with a field's own numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fuseline.frontends.pytorch.fallbacks import Call, Named, Operand
from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.resampling import LINEAR, Maps, decode, resample
from fuseline.frontends.pytorch.rules.registry import aten, lowers, require_cpu, source_of
from fuseline.ir import maps
from fuseline.ir.dtypes import INT64
from fuseline.ir.layout import as_field, channels_last
from fuseline.ir.operators import DeclinedError, field_maps, per_axis, require_narrow_pool
from fuseline.ir.terms import CHANNEL, DEPTH, AxisMap, External, Shape, Value, Window


def _voxel_axes(lowering: Lowering, shape: Sequence[int], axes: int | None) -> Shape:
    require_cpu(lowering, "pooling and resampling stay with PyTorch")
    if axes is not None and len(shape) != axes + 2:
        raise DeclinedError("the input has no batch axis")
    return tuple(shape[2:])


def _lower_linear(forward: Any, backward: Any, axes: int | None, describe: Maps) -> None:
    """The backward operator takes the gradient, the input or its shape, and then what the forward one does."""

    def matrices_for(lowering: Lowering, shapes: list[Sequence[int]], arguments: Any) -> list[AxisMap | None]:
        return field_maps(describe(*(_voxel_axes(lowering, shape, axes) for shape in shapes), *arguments))

    @lowers(forward)
    def rule(lowering: Lowering, x: Node, *arguments: Any) -> Fields:
        field = lowering.field(x)
        return lowering.builder.resample(
            field, matrices_for(lowering, [example_of(x).shape, lowering.result_shape], arguments)
        )

    @lowers(backward)
    def gradient_rule(lowering: Lowering, gradient: Node, _: Any, *arguments: Any) -> Fields:
        field = lowering.field(gradient)
        found = matrices_for(lowering, [lowering.result_shape, example_of(gradient).shape], arguments)
        return lowering.builder.resample(field, list(map(maps.transposed, found)))


for _each in LINEAR:
    _lower_linear(*_each)


@lowers(resample)
def apply_matrices(lowering: Lowering, x: Node, matrices: str) -> Fields:
    found = decode(matrices)
    _voxel_axes(lowering, example_of(x).shape, len(found))
    return lowering.builder.resample(lowering.staged(x), field_maps(found))


def _max_pool(
    axes: int,
    lowering: Lowering,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Fields:
    _voxel_axes(lowering, example_of(x).shape, axes)
    field, (result, _) = lowering.staged(x), lowering.node.meta["val"]
    geometry = (
        per_axis(kernel, axes),
        per_axis(stride or kernel, axes),
        per_axis(padding, axes, 0),
        per_axis(dilation, axes),
    )
    window = Window(*geometry, groups=field.shape[CHANNEL])
    if any(gap > size for gap, size in zip(window.dilation, field.shape[DEPTH:], strict=True)):
        raise DeclinedError("its dilation may step over the whole input")
    require_narrow_pool(window.kernel[-1])
    largest, winners = lowering.builder.max_pool(field, window, as_field(result.shape))
    lowering.winners[lowering.node] = winners, window, ()
    return [largest, partial(_indices, lowering, winners, window, field.shape[DEPTH:])]


def _indices(lowering: Lowering, winners: Value, window: Window, extent: Shape, example: torch.Tensor) -> Value:
    builder, shape, strides = lowering.builder, tuple(example.shape), example.stride()
    taps, result = (
        builder.export(winners, winners.shape, channels_last(winners.shape)),
        builder.tensor(shape, strides, INT64),
    )
    call = Call(Named("indices"), (Operand(0), window, extent, shape, strides), {})
    builder.external(
        External("indices", "indices are torch.int64, which the kernels do not write", call), [taps], [result]
    )
    return result


def _adaptive_max_pool(axes: int, lowering: Lowering, x: Node, sizes: list[int]) -> Fields:
    shapes = example_of(x).shape, lowering.node.meta["val"][0].shape
    pairs = list(zip(*(_voxel_axes(lowering, shape, axes) for shape in shapes), strict=True))
    lowering.require_field(lowering.node.meta["val"][0])
    if not any(inputs % outputs for inputs, outputs in pairs):
        return _max_pool(axes, lowering, x, [inputs // outputs for inputs, outputs in pairs])
    field, shape = lowering.field(x), as_field(shapes[1])
    kernel, gathers = zip(*map(maps.even_windows, field.shape[DEPTH:], shape[DEPTH:]), strict=True)
    require_narrow_pool(kernel[-1])
    window = Window(kernel, kernel, (0, 0, 0), groups=shape[CHANNEL])
    largest, winners = lowering.builder.max_pool(lowering.builder.resample(field, gathers), window, shape)
    lowering.winners[lowering.node] = winners, window, gathers
    return [largest, None]


@lowers(aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
@lowers(aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default)
def max_pool_backward(lowering: Lowering, gradient: Node, *arguments: Any) -> Fields:
    if (forward := source_of(arguments[-1])) not in lowering.winners:
        raise DeclinedError("its forward pass was left to PyTorch")
    builder, (winners, window, gathers) = lowering.builder, lowering.winners[forward]
    if not gathers:
        return builder.max_pool_gradient(lowering.field(gradient), winners, window, as_field(lowering.result_shape))
    gathered = (*winners.shape[:DEPTH], *map(int.__mul__, winners.shape[DEPTH:], window.kernel))
    spread = builder.max_pool_gradient(lowering.field(gradient), winners, window, gathered)
    return builder.resample(spread, list(map(maps.transposed, gathers)))


for _axes in (2, 3):
    lowers(getattr(aten, f"max_pool{_axes}d_with_indices").default)(partial(_max_pool, _axes))
    lowers(getattr(aten, f"adaptive_max_pool{_axes}d").default)(partial(_adaptive_max_pool, _axes))
