"""The operators that onnx's reference implementation is not fit for, in NumPy.

It takes windows and resizing a voxel at a time in Python, which is hours for a scan. It also miscounts max pooling's
indices, starts a backward slice as NumPy does, and before opset 14 it mixes the batch's statistics into batch
norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy

from fuseline.frontends.onnx import geometry
from fuseline.frontends.onnx.nodes import Node
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import AxisMap
from fuseline.runtime.arrays import Array


def on_whole_arrays(node: Node, known: Mapping[str, Any]) -> list[Array] | None:
    if node.operator == "Slice":
        given = node.attributes | {formal: known[name] for formal, name in node.formal_inputs.items()}
        x = given.pop("data")
        taken = geometry.slicing(x.shape, {name: numpy.asarray(each).tolist() for name, each in given.items()}.get)
        return [x[tuple(taken.get(axis, slice(None)) for axis in range(x.ndim))]]
    if node.operator in _OWN and (len(node.writes) == 1 or node.operator == "MaxPool"):
        x, others = known[node.proto.input[0]], map(known.get, node.proto.input[1:])
        with suppress(DeclinedError):
            if x.dtype.kind == "f" and x.size:
                # NumPy has no fast products in float16.
                wide = x.astype(numpy.promote_types(x.dtype, numpy.float32), copy=False)
                result = _OWN[node.operator](node, wide, *others).astype(x.dtype, copy=False)
                return [result, _indices(node, x, result)] if node.writes[1:] else [result]
    return None


def _taps(slides: Sequence[geometry.Slide], counts: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap, its index in a weight, and that of the places which it meets in so many windows."""
    for taps in product(*(range(slide.taps) for slide in slides)):
        starts = [tap * slide.dilation for tap, slide in zip(taps, slides, strict=True)]
        places = (
            slice(a, a + (n - 1) * s.stride + 1, s.stride) for a, n, s in zip(starts, counts, slides, strict=True)
        )
        yield (..., *taps), (..., *places)


def _windows(x: Array, slides: Sequence[geometry.Slide], fill: float) -> Iterator[tuple[tuple[Any, ...], Array]]:
    padded = numpy.pad(x, [(0, 0), (0, 0), *((s.before, s.after + s.stride) for s in slides)], constant_values=fill)
    return ((tap, padded[places]) for tap, places in _taps(slides, [slide.outputs for slide in slides]))


def _mixed(matrices: Array, x: Array) -> Array:
    """[group, output, input] times each voxel's channels."""
    return (matrices @ x.reshape(len(x), len(matrices), matrices.shape[2], -1)).reshape(len(x), -1, *x.shape[2:])


def _along_channels(vector: Array | None, x: Array) -> Any:
    return 0 if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _convolution(node: Node, x: Array, weight: Array, bias: Array | None = None) -> Any:
    grouped = weight.reshape(node.attributes["group"], -1, *weight.shape[1:])
    windows = _windows(x, geometry.slides(node.attributes, x.shape[2:], weight.shape[2:]), 0)
    return sum(_mixed(grouped[tap].astype(x.dtype), met) for tap, met in windows) + _along_channels(bias, x)


def _transposed_convolution(node: Node, x: Array, weight: Array, bias: Array | None = None) -> Any:
    grouped = weight.reshape(node.attributes["group"], -1, *weight.shape[1:]).swapaxes(1, 2)
    slides = geometry.slides(node.attributes, x.shape[2:], weight.shape[2:], transposed=True)
    extent = (max(s.before + s.outputs, (s.inputs - 1) * s.stride + s.reach) for s in slides)
    whole = numpy.zeros((len(x), len(grouped) * grouped.shape[1], *extent), x.dtype)
    for tap, places in _taps(slides, x.shape[2:]):
        whole[places] += _mixed(grouped[tap].astype(x.dtype), x)
    kept: Any = (..., *(slice(slide.before, slide.before + slide.outputs) for slide in slides))
    return whole[kept] + _along_channels(bias, x)


def _max_pool(node: Node, x: Array) -> Any:
    windows = _windows(x, geometry.slides(node.attributes, x.shape[2:], node.attributes["kernel_shape"]), -numpy.inf)
    largest = next(windows)[1].copy()
    for _, met in windows:
        numpy.maximum(largest, met, out=largest)
    return largest


def _indices(node: Node, x: Array, largest: Array) -> Array:
    """Of the first of each window's largest numbers, counted through the whole input."""
    slides, extent = geometry.slides(node.attributes, x.shape[2:], node.attributes["kernel_shape"]), x.shape[2:]
    places = numpy.arange(x.size).reshape(x.shape)
    if node.attributes["storage_order"]:
        places = places.reshape(*x.shape[:2], *extent[::-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    found = numpy.full(largest.shape, -1, numpy.int64)
    for (_, met), (_, at) in zip(_windows(x, slides, -numpy.inf), _windows(places, slides, -1), strict=True):
        found = numpy.where((found < 0) & ((met == largest) | numpy.isnan(met)), at, found)
    return found


def _mapped(x: Array, matrices: Sequence[AxisMap | None]) -> Array:
    for axis, matrix in enumerate(matrices, x.ndim - len(matrices)):
        if matrix:
            rows, x = zip(matrix.starts, matrix.starts[1:], strict=False), numpy.moveaxis(x, axis, 0)
            terms = ((x[matrix.sources[j]] * matrix.weights[j] for j in range(*row)) for row in rows)
            x = numpy.stack([sum(row, numpy.zeros_like(x[0])) for row in terms], axis)
    return x


def _average_pool(node: Node, x: Array) -> Any:
    slides = geometry.slides(node.attributes, x.shape[2:], node.attributes["kernel_shape"])
    return _mapped(x, [geometry.average(slide, node.attributes.get("count_include_pad", 0)) for slide in slides])


def _resize(node: Node, x: Array, *others: Array | None) -> Any:
    named = node.attributes | {formal.name: each for formal, each in zip(node.schema.inputs[1:], others, strict=False)}
    return _mapped(x, geometry.resizing(node.attributes, x.shape, named.get("scales"), named.get("sizes")))


def _batch_norm(node: Node, x: Array, *vectors: Array) -> Any:
    if node.attributes.get("training_mode") or not node.attributes.get("spatial", 1):
        raise DeclinedError
    weight, bias, mean, variance = (_along_channels(vector.astype(x.dtype), x) for vector in vectors)
    return (x - mean) / numpy.sqrt(variance + node.attributes["epsilon"]) * weight + bias


_OWN: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _resize,
}
