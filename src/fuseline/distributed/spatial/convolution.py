"""Convolution and both its gradients, each as a plain convolution of a window of planes.

Every result is computed by the rank that holds it, so that the compiler can fuse what follows. Both gradients pair the
rank's own input with one window of the output's gradient, and so backward needs no halo of the input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.distributed.batches import Batch
from fuseline.distributed.cuts import NOTHING, Cut, overlap
from fuseline.distributed.spatial.group_norm import known_channel_sums

STAND_IN = range(1)
"""A rank without planes computes one from zeros and drops it. It thus makes the same calls as the others."""


class Window(NamedTuple):
    planes: range
    fetched: range
    """Those of them that have a say in the result."""
    padding: int = 0
    output_padding: int = 0


class Taps(NamedTuple):
    """Along one axis of an ordinary convolution or a pooling, whose output is its *narrow* side."""

    reach: int
    stride: int
    padding: int

    def wide_window(self, narrow: range) -> Window:
        """What these outputs read."""
        if not narrow:
            return Window(range(self.reach), NOTHING)
        planes = range(narrow.start * self.stride - self.padding, narrow[-1] * self.stride - self.padding + self.reach)
        return Window(planes, planes)

    def narrow_window(self, wide: range) -> Window:
        """The outputs that read these inputs, and as many more as make both paddings ones that PyTorch takes."""
        (reach, stride, padding), own = self, wide or STAND_IN
        start = own.start + padding
        readers = range(-((reach - 1 - start) // stride), (start + len(own) - 1) // stride + 1)
        first = min(readers.start, start // stride)
        last = max(readers.stop - 1, first)
        more, output_padding = divmod(len(own) - (last - first) * stride - reach + 2 * (start - first * stride), stride)
        first, last = first + min(more, 0), last + max(more, 0)
        return Window(range(first, last + 1), readers if wide else NOTHING, start - first * stride, output_padding)


def windowed(cut: Cut, piece: Tensor, length: int, windows: Sequence[Window], fill: float = 0) -> Tensor:
    fetched = [overlap(each.fetched, each.planes) for each in windows]
    return cut.window(piece, cut.planes(length), [each.planes for each in windows], fill, fetched)


def without_stand_in(cut: Cut, result: Tensor, length: int) -> Tensor:
    return result if cut.planes(length)[cut.me] else result.narrow(cut.axis, 0, 0).clone()


def per_axis(numbers: int | Sequence[int], axes: int) -> list[int]:
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * axes if len(listed) == 1 else listed


def on_meta(tensor: Tensor | None) -> Any:
    """On which an operator checks its arguments and finds its result's shape."""
    return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _convolution(operator: Any, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    if not (cut := (batch := Batch.of(x)).cut):
        return NotImplemented
    stride, padding, dilation, transposed, output_padding, groups = geometry
    planes = operator(*map(on_meta, (x, weight, bias)), *geometry).shape[cut.axis]
    taps = _taps(cut, weight, stride, padding, dilation)
    windows = list(map(taps.narrow_window if transposed else taps.wide_window, cut.planes(planes)))
    extended = windowed(cut, batch.own_samples(x), x.shape[cut.axis], windows)
    padding, output_padding = _paddings(cut, windows[cut.me], weight, padding, output_padding)
    shared = batch.all_of(weight), batch.all_of(bias)
    result = operator(extended, *shared, stride, padding, dilation, transposed, output_padding, groups)
    return batch.from_samples(without_stand_in(cut, result, planes), planes)


def _backward(operator: Any, gradient: Any, x: Any, weight: Any, bias_shape: Any, *geometry: Any) -> Any:
    if not (cut := (batch := Batch.of(x, gradient)).cut):
        return NotImplemented
    stride, padding, dilation, transposed, output_padding, groups, wanted = geometry
    incoming, of_input, of_weight, of_bias = batch.own_samples(gradient), None, None, None
    if wanted[2]:
        of_bias = known_channel_sums(gradient)
        of_bias = incoming.sum([0, *range(2, x.dim())]) if of_bias is None else of_bias
    if any(wanted[:2]):
        taps, held = _taps(cut, weight, stride, padding, dilation), cut.planes(planes := x.shape[cut.axis])
        windows = list(map(taps.wide_window if transposed else taps.narrow_window, held))
        extended = windowed(cut, incoming, gradient.shape[cut.axis], windows)
        own = batch.own_samples(x)
        own = own if held[cut.me] else cut.window(own, [NOTHING] * len(held), [STAND_IN] * len(held))
        window = windows[cut.me]._replace(output_padding=0)
        padding, output_padding = _paddings(cut, window, weight, padding, output_padding)
        local = stride, padding, dilation, transposed, output_padding, groups, [*wanted[:2], False]
        of_input, of_weight, _ = operator(extended, own, batch.all_of(weight), bias_shape, *local)
        of_input = without_stand_in(cut, of_input, planes) if wanted[0] else None
    return (
        batch.from_samples(of_input),
        batch.from_gradient(of_weight if wanted[1] else None, [weight]),
        batch.from_term(of_bias),
    )


def _taps(cut: Cut, weight: Tensor, *geometry: Sequence[int]) -> Taps:
    stride, padding, dilation = (per_axis(each, weight.dim() - 2)[cut.axis] for each in geometry)
    return Taps((weight.shape[cut.axis] - 1) * dilation + 1, stride, padding)


def _paddings(cut: Cut, window: Window, weight: Tensor, *given: Sequence[int]) -> tuple[list[int], list[int]]:
    padding, output_padding = (per_axis(each, weight.dim() - 2) for each in given)
    padding[cut.axis], output_padding[cut.axis] = window.padding, window.output_padding
    return padding, output_padding


RULES = {"aten.convolution.default": _convolution, "aten.convolution_backward.default": _backward}
