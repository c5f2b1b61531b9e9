"""Convolution: dense, grouped and depthwise, ordinary and transposed."""

from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.rules.registry import aten, delegate_if_faster, lowers, only, require_cpu
from fuseline.ir.layout import as_field, planned
from fuseline.ir.operators import DeclinedError, per_axis
from fuseline.ir.terms import DEPTH, Shape, Statistic, Value, Window
from fuseline.perf.delegation import Layer, delegation_saves, library_seconds


def _window(
    weight: Value, stride: list[int], padding: list[int], dilation: list[int], added: list[int], groups: int, rank: int
) -> Window:
    axes = rank - 2
    if any(extra >= step for extra, step in zip(per_axis(added, axes, 0), per_axis(stride, axes), strict=True)):
        raise DeclinedError("its output padding is a whole stride, so it is no convolution's transpose")
    return Window(
        weight.shape[DEPTH:], per_axis(stride, axes), per_axis(padding, axes, 0), per_axis(dilation, axes), groups
    )


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    lowering: Lowering,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_cudnn_settings: bool,
) -> Fields:
    require_cpu(lowering, "convolutions stay with cuDNN")
    filters, shape = lowering.field(weight), lowering.result_shape
    window = _window(filters, stride, padding, dilation, output_padding, groups, len(shape))
    _require_gain(lowering, window, [(lowering.field(x).shape, as_field(shape), transposed, False)])
    result = lowering.builder.convolve(lowering.staged(x), filters, window, transposed, as_field(shape))
    return result if bias is None else lowering.builder.add(result, lowering.field(bias))


@lowers(aten.convolution_backward.default)
def convolution_backward(
    lowering: Lowering,
    gradient: Node,
    x: Node,
    weight: Node,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Fields:
    require_cpu(lowering, "convolutions stay with cuDNN")
    builder, filters = lowering.builder, lowering.field(weight)
    window = _window(filters, stride, padding, dilation, output_padding, groups, example_of(x).dim())
    incoming, source = lowering.field(gradient), lowering.field(x)
    sides = (incoming.shape, source.shape) if transposed else (source.shape, incoming.shape)
    parts = [(incoming.shape, source.shape, not transposed, False), (*sides, False, True)]
    _require_gain(lowering, window, [part for part, keep in zip(parts, wanted, strict=False) if keep])
    bias_gradient = lowering.channel_sums.get(incoming) or builder.reduce(Statistic.TOTAL, incoming, True)[0]
    incoming = lowering.staged(gradient)
    # It comes first, as the rest of backward waits for it, and as its kernel may take the weight gradient along.
    input_gradient = builder.convolve(incoming, filters, window, not transposed, source.shape)
    # A transposed convolution is an ordinary one with its two sides swapped.
    weight_gradient = builder.weight_gradient(*((incoming, source) if transposed else (source, incoming)), window)
    return only(wanted, (input_gradient, weight_gradient, bias_gradient))


def _require_gain(lowering: Lowering, window: Window, parts: list[tuple[Shape, Shape, bool, bool]]) -> None:
    """Each part is a source, a result, whether it is transposed, and whether it is the weight gradient."""
    options, batch = lowering.options, lowering.builder.typical_batch
    if options.force:
        return
    layers = [Layer(source, result, window, transposed, gradient) for source, result, transposed, gradient in parts]
    typical = (each._replace(source=planned(each.source, batch), result=planned(each.result, batch)) for each in layers)
    saved = sum(delegation_saves(each, options.machine, options.winograd, options.has_onednn) for each in typical)
    delegate_if_faster(saved)
    lowering.convolution_seconds[lowering.node] = sum(
        library_seconds(each, options.machine, options.has_onednn) for each in layers
    )
