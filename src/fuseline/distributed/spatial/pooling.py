"""Max pooling. Its indices count the whole volume's voxels, as in one process."""

import math
from functools import partial
from typing import Any

import torch

from fuseline.distributed.batches import Batch
from fuseline.distributed.cuts import Cut
from fuseline.distributed.spatial.convolution import Taps, Window, on_meta, per_axis, windowed, without_stand_in
from fuseline.distributed.spatial.gathering import CannotStaySplitError
from fuseline.frontends.pytorch.planes import move_indices

aten = torch.ops.aten


def _geometry(
    cut: Cut,
    axes: int,
    planes: int,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[list[Window], tuple[Any, ...]]:
    """Each rank's window for so many planes of outputs, and the arguments that pool one."""
    kernel, stride, padding, dilation = (per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
    taps = Taps((kernel[cut.axis] - 1) * dilation[cut.axis] + 1, stride[cut.axis], padding[cut.axis])
    padding[cut.axis] = 0
    return list(map(taps.wide_window, cut.planes(planes))), (kernel, stride, padding, dilation, ceil_mode)


def _max_pool(axes: int, operator: Any, x: Any, *arguments: Any) -> Any:
    if not (cut := (batch := Batch.of(x)).cut):
        return NotImplemented
    planes, length = operator(on_meta(x), *arguments)[0].shape[cut.axis], x.shape[cut.axis]
    windows, local = _geometry(cut, axes, planes, *arguments)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    extended = windowed(cut, batch.own_samples(x), length, windows, lowest)
    largest, indices = operator(extended, *local)
    indices = move_indices(indices, list(extended.shape[-axes:]), cut.axis, windows[cut.me].planes.start, length)
    return tuple(batch.from_samples(without_stand_in(cut, each, planes), planes) for each in (largest, indices))


def _backward(axes: int, operator: Any, gradient: Any, x: Any, *arguments: Any) -> Any:
    *arguments, indices = arguments  # type: ignore[assignment]
    if not (cut := (batch := Batch.of(x, gradient)).cut):
        return NotImplemented
    windows, local = _geometry(cut, axes, gradient.shape[cut.axis], *arguments)
    incoming, indices, own = batch.own_samples(gradient), batch.own_samples(indices), windows[cut.me].fetched
    shape = [len(own) if axis == cut.axis else x.shape[axis] for axis in range(1 - x.dim(), 0)]
    terms = incoming.sum().expand(len(incoming), *shape) if not own else None
    if terms is None:
        indices = move_indices(indices, x.shape[-axes:], cut.axis, -own.start, len(own))
        like = torch.empty((len(incoming), *shape), dtype=incoming.dtype, device=incoming.device)
        terms = operator(incoming, like, *local, indices)
    covered = [window.fetched for window in windows]
    return batch.from_samples(cut.fold(terms, covered, cut.planes(x.shape[cut.axis])))


def _even_windows(x: Any, outputs: Any) -> list[int]:
    pairs = list(zip(x.shape[-len(outputs) :], outputs, strict=True))
    cut = Cut.of([x])
    if any(inputs % count for inputs, count in pairs) or (cut and outputs[cut.axis] < x.device_mesh.size(cut.along)):
        raise CannotStaySplitError("adaptive max pooling needs equal windows, and one for each rank")
    return [inputs // count for inputs, count in pairs]


def _adaptive(pool: Any, _: Any, x: Any, outputs: Any) -> Any:
    return pool(x, _even_windows(x, outputs))


def _adaptive_backward(axes: int, backward: Any, _: Any, gradient: Any, x: Any, indices: Any) -> Any:
    kernel = _even_windows(x, gradient.shape[-axes:])
    return backward(gradient, x, kernel, kernel, [0], [1], False, indices)


RULES: dict[str, Any] = {}
for _axes in (2, 3):
    _pool, _gradient = (getattr(aten, f"max_pool{_axes}d_with_indices{end}").default for end in ("", "_backward"))
    RULES |= {str(_pool): partial(_max_pool, _axes), str(_gradient): partial(_backward, _axes)}
    RULES[f"aten.adaptive_max_pool{_axes}d.default"] = partial(_adaptive, _pool)
    RULES[f"aten.adaptive_max_pool{_axes}d_backward.default"] = partial(_adaptive_backward, _axes, _gradient)
