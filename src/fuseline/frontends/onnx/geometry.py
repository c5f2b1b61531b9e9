"""What the attributes of windows and of resizing mean along each axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from fuseline.ir import maps
from fuseline.ir.layout import ceil_divide
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import AxisMap, Shape


class Slide(NamedTuple):
    """A window along one axis. For a transposed convolution, the padding is cut from the output."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def slides(
    attributes: Mapping[str, Any], extent: Shape, kernel: Sequence[int], transposed: bool = False
) -> list[Slide]:
    axes, automatic = len(extent), attributes.get("auto_pad", "NOTSET")
    strides, dilations = (attributes.get(name) or [1] * axes for name in ("strides", "dilations"))
    pads = (automatic == "NOTSET" and attributes.get("pads")) or [0] * 2 * axes
    if (len(kernel), len(strides), len(dilations), len(pads)) != (axes, axes, axes, 2 * axes):
        raise ValueError(f"its window has {len(kernel)} axes, and its input has {axes} beside batch and channels")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("a size of its window is not positive")
    found = []
    for axis, (inputs, taps, stride, dilation) in enumerate(zip(extent, kernel, strides, dilations, strict=True)):
        reach, before, after, total = (taps - 1) * dilation + 1, pads[axis], pads[axes + axis], None
        if transposed:
            whole = (inputs - 1) * stride + reach + (attributes.get("output_padding") or [0] * axes)[axis]
            if given := attributes.get("output_shape"):
                total = whole - given[axis - axes]
            elif automatic.startswith("SAME"):
                total = whole - inputs * stride
        elif automatic.startswith("SAME"):
            total = max(0, (ceil_divide(inputs, stride) - 1) * stride + reach - inputs)
        if total is not None:
            before = max(0, total // 2 if automatic == "SAME_UPPER" else total - total // 2)
            after = total - before
        if transposed:
            outputs = whole - before - after
        else:
            room = inputs + before + after - reach
            outputs = 1 + (ceil_divide(room, stride) if attributes.get("ceil_mode") else room // stride)
            # `ceil_mode` adds no window that starts beyond the input.
            outputs -= bool(attributes.get("ceil_mode")) and (outputs - 1) * stride >= inputs + before
        if outputs < 1:
            raise ValueError(f"its input has shrunk to {extent}, which is too small for its window of {tuple(kernel)}")
        found.append(Slide(inputs, outputs, taps, stride, dilation, before, after))
    return found


def average(slide: Slide, counts_padding: bool) -> AxisMap | None:
    overhangs = (slide.outputs - 1) * slide.stride + slide.reach > slide.before + slide.inputs + slide.after
    if counts_padding and overhangs and slide.dilation > 1:
        raise DeclinedError("onnx and ONNX Runtime disagree on a dilated window that ends beyond the padding")

    def row(start: int) -> maps.Row:
        places = range(start, min(start + slide.reach, slide.inputs + slide.after), slide.dilation)
        inside = [place for place in places if 0 <= place < slide.inputs]
        return [(place, 1 / len(places if counts_padding else inside)) for place in inside]

    return maps.from_rows(slide.inputs, (row(index * slide.stride - slide.before) for index in range(slide.outputs)))


def resizing(attributes: Mapping[str, Any], shape: Shape, scales: Any, sizes: Any) -> list[AxisMap | None]:
    """A matrix for each of the tensor's axes."""
    if attributes.get("antialias") or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise DeclinedError("the kernels neither antialias nor keep an aspect ratio")
    matrices: list[AxisMap | None] = [None] * len(shape)
    has_sizes = sizes is not None and len(sizes) > 0
    for axis, number in zip(attributes.get("axes") or range(len(shape)), sizes if has_sizes else scales, strict=True):
        inputs = shape[axis]
        scale = numpy.float32(number) / numpy.float32(inputs if has_sizes else 1)
        if (outputs := int(number if has_sizes else scale * numpy.float32(inputs))) < 1:
            raise DeclinedError("its result is empty")
        if outputs != inputs or scale != 1:
            matrices[axis] = _resized(attributes, inputs, outputs, outputs / inputs if has_sizes else float(scale))
    return matrices


def _resized(attributes: Mapping[str, Any], inputs: int, outputs: int, scale: float) -> AxisMap | None:
    # Before opset 11 there was no choice.
    mode, transform = attributes["mode"], attributes.get("coordinate_transformation_mode", "asymmetric")
    if mode == "nearest":
        # In float32, as in ONNX Runtime: which source an output takes can hang on the rounding.
        places = _places(transform, inputs, outputs, scale, numpy.float32)
        rounded = _ROUNDINGS[attributes.get("nearest_mode", "ceil" if scale < 1 else "floor")](places)
        return maps.select(inputs, rounded.clip(0, inputs - 1).astype(int).tolist())
    if mode != "linear":
        raise DeclinedError(f"only nearest and linear resizing have a kernel, and this is {mode}")
    places = _places(transform, inputs, outputs, scale, numpy.float64).clip(0, inputs - 1)
    return maps.from_rows(inputs, ([(math.floor(p), 1 - p % 1), (math.floor(p) + 1, p % 1)] for p in places.tolist()))


def _places(transform: str, inputs: int, outputs: int, scale: float, number: Any) -> Any:
    index = numpy.arange(outputs, dtype=number)
    centred = (index + number(0.5)) / number(scale) - number(0.5)
    match transform:
        case "asymmetric":
            return index / number(scale)
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (outputs > 1)
        case "half_pixel_symmetric":
            return centred + number(inputs / 2 * (1 - outputs / (scale * inputs)))
        case "tf_half_pixel_for_nn":
            return (index + number(0.5)) / number(scale)
        case "align_corners":
            return index * number(inputs - 1) / number(max(outputs - 1, 1))
    raise DeclinedError(f"there is no kernel for the coordinates {transform}")


_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    "round_prefer_floor": lambda places: numpy.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: numpy.floor(places + 0.5),
}


def slicing(shape: Sequence[int], get: Callable[[str], Any]) -> dict[int, slice]:
    """By axis. `get` gives a list of Slice's by its name, or None."""
    starts = get("starts")
    axes, steps = get("axes") or range(len(starts)), get("steps") or [1] * len(starts)
    # Unlike in NumPy, going backwards from before the first still takes the first.
    return {
        axis % len(shape): slice(max(start, -shape[axis]), end, step)
        for axis, start, end, step in zip(axes, starts, get("ends"), steps, strict=True)
    }
