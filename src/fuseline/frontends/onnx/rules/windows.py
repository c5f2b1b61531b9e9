"""Convolution, pooling and resizing."""

from collections.abc import Sequence

from fuseline.frontends.onnx import geometry
from fuseline.frontends.onnx.geometry import Slide
from fuseline.frontends.onnx.items import Item
from fuseline.frontends.onnx.lowering import Lowering
from fuseline.frontends.onnx.rules.registry import computed, lowers
from fuseline.ir import selections
from fuseline.ir.builder import Builder
from fuseline.ir.operators import DeclinedError, field_maps, require_narrow_pool
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, AxisMap, Value, Window

_UNIT = Slide(1, 1, 1, 1, 1, 0, 0)


def _slides(lowering: Lowering, x: Item, kernel: Sequence[int], transposed: bool = False) -> list[Slide]:
    """Along depth, height and width."""
    found = geometry.slides(lowering.node.attributes, x.shape[2:], kernel, transposed)
    return [_UNIT] * (RANK - DEPTH - len(found)) + found


def _window(slides: Sequence[Slide], padding: Sequence[int], groups: int) -> Window:
    _, _, taps, strides, dilations, _, _ = zip(*slides, strict=True)
    return Window(taps, strides, tuple(padding), dilations, groups)


def _evenly_padded(builder: Builder, field: Value, slides: Sequence[Slide], fill: float) -> tuple[Value, list[int]]:
    """Our windows pad both ends alike. An axis where that gives other outputs gets its padding beforehand."""
    amounts, padding = {}, []
    for axis, slide in enumerate(slides, DEPTH):
        fits = (slide.inputs + 2 * slide.before - slide.reach) // slide.stride + 1 == slide.outputs
        padding.append(slide.before if fits else 0)
        if not fits:
            amounts[axis] = slide.before, (slide.outputs - 1) * slide.stride + slide.reach - slide.before - slide.inputs
    return selections.pad(builder, field, amounts, fill) if amounts else field, padding


@lowers("Conv", "ConvTranspose")
def convolution(lowering: Lowering, x: Item, weight: Item, bias: Item | None = None) -> Item:
    builder, field, filters = lowering.builder, lowering.field(x), lowering.field(weight)
    groups, transposed = lowering.get("group"), lowering.node.operator == "ConvTranspose"
    inputs, outputs = weight.shape[CHANNEL] * groups, weight.shape[0]
    if groups < 1 or outputs % groups:
        raise ValueError(f"its weight cannot be cut into {groups} groups")
    if transposed:
        inputs, outputs = outputs, inputs
    if x.shape[CHANNEL] != inputs:
        raise ValueError(f"it takes {inputs} channel{'s' * (inputs > 1)}, and gets {x.shape[CHANNEL]}")
    if bias and bias.shape != (outputs,):
        raise ValueError(f"its bias is not for {outputs} channels")
    slides = _slides(lowering, x, weight.shape[2:], transposed)
    if transposed:
        result = _transposed(builder, field, filters, slides, groups, outputs)
    else:
        field, padding = _evenly_padded(builder, field, slides, 0)
        shape = (x.shape[BATCH], outputs, *(slide.outputs for slide in slides))
        result = builder.convolve(field, filters, _window(slides, padding, groups), False, shape)
    return computed(builder.add(result, lowering.field(bias)) if bias else result, len(x.shape))


def _transposed(builder: Builder, x: Value, filters: Value, slides: list[Slide], groups: int, channels: int) -> Value:
    """An axis whose outputs are no convolution's inputs is computed whole, and then cut or padded."""
    amounts, padding, extent = {}, [], []
    for axis, slide in enumerate(slides, DEPTH):
        whole = (slide.inputs - 1) * slide.stride + slide.reach
        fits = 0 <= slide.outputs - (whole - 2 * slide.before) < slide.stride
        padding.append(slide.before if fits else 0)
        extent.append(slide.outputs if fits else whole)
        if not fits:
            amounts[axis] = -slide.before, slide.before + slide.outputs - whole
    result = builder.convolve(x, filters, _window(slides, padding, groups), True, (x.shape[BATCH], channels, *extent))
    return selections.pad(builder, result, amounts, 0) if amounts else result


@lowers("MaxPool", "GlobalMaxPool")
def max_pool(lowering: Lowering, x: Item) -> Item:
    field = lowering.field(x)
    slides = _slides(lowering, x, lowering.get("kernel_shape", x.shape[2:]))
    require_narrow_pool(slides[-1].taps)
    if any(slide.dilation > slide.inputs or slide.before >= slide.reach for slide in slides):
        raise DeclinedError("a window may miss the whole input")
    field, padding = _evenly_padded(lowering.builder, field, slides, float("-inf"))
    shape = (*field.shape[:DEPTH], *(slide.outputs for slide in slides))
    return computed(lowering.builder.max_pool(field, _window(slides, padding, shape[CHANNEL]), shape)[0], len(x.shape))


@lowers("AveragePool")
def average_pool(lowering: Lowering, x: Item) -> Item:
    field, counts_padding = lowering.field(x), lowering.get("count_include_pad")
    matrices = [geometry.average(slide, counts_padding) for slide in _slides(lowering, x, lowering.get("kernel_shape"))]
    return computed(lowering.builder.resample(field, matrices), len(x.shape))


@lowers("Resize", "Upsample")
def resize(lowering: Lowering, x: Item, *_: Item | None) -> Item:
    field = lowering.field(x)
    return resampled(
        lowering,
        field,
        geometry.resizing(lowering.node.attributes, x.shape, lowering.get("scales"), lowering.get("sizes")),
    )


def resampled(lowering: Lowering, field: Value, matrices: Sequence[AxisMap | None]) -> Item:
    """There is a matrix, or None, for each of the tensor's axes."""
    if any(matrices[:DEPTH]):
        raise DeclinedError("only voxels are resampled in a kernel, and not samples or channels")
    return computed(lowering.builder.resample(field, field_maps(matrices[DEPTH:])), len(matrices))
