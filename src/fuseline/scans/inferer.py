"""Stands in for MONAI's `sliding_window_inference`, on tensors or arrays, and can stream labels in place of logits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy

from fuseline import process
from fuseline import progress as progress_line
from fuseline.ir.terms import Shape
from fuseline.perf.machine import current_machine
from fuseline.runtime.arrays import Array
from fuseline.scans import resampling
from fuseline.scans.blending import Blend, Results, Sums
from fuseline.scans.windows import Box, Windows, at_intervals, monai_weights

_NUMPY_PADDING = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

Place = tuple[int, Box]
"""A sample, and a window in it."""


def sliding_window_inference(
    inputs: Any,
    roi_size: Sequence[int | None] | int,
    sw_batch_size: int,
    predictor: Callable[..., Any],
    overlap: Sequence[float] | float = 0.25,
    mode: str = "constant",
    sigma_scale: Sequence[float] | float = 0.125,
    padding_mode: str = "constant",
    cval: float = 0.0,
    sw_device: Any = None,
    device: Any = None,
    progress: bool = False,
    roi_weight_map: Any = None,
    process_fn: Callable[..., Any] | None = None,
    buffer_steps: int | None = None,
    buffer_dim: int = -1,
    with_coord: bool = False,
    *args: Any,
    labels: bool = False,
    **kwargs: Any,
) -> Any:
    """Runs `predictor` on windows of `inputs[sample, channel, ...]`, and blends its outputs.

    With `labels`, it returns their argmax as `[sample, 1, ...]` in the smallest integer type, and holds only one row
    of windows' logits at a time. The other arguments are MONAI's. Its buffers change no result, and are ignored.
    """
    if process_fn is not None or "condition" in kwargs:
        if labels:
            raise ValueError("sliding_window_inference: labels=True goes with neither process_fn nor condition")
        from monai.inferers.utils import sliding_window_inference as original

        given = inputs, roi_size, sw_batch_size, predictor, overlap, mode, sigma_scale, padding_mode, cval, sw_device
        rest = device, progress, roi_weight_map, process_fn, buffer_steps, buffer_dim, with_coord
        return original(*given, *rest, *args, **kwargs)  # type: ignore[arg-type]
    torch = process.pytorch()
    library: Any = torch if torch and torch.is_tensor(inputs) else numpy
    plain = numpy.asarray(inputs) if library is numpy else inputs.as_subclass(library.Tensor)
    windows = _windows(tuple(plain.shape), roi_size, sw_batch_size, overlap)
    weights = _weights(windows.patch, mode, sigma_scale, roi_weight_map)
    padded, done = _padded(plain, windows, _choice("padding_mode", padding_mode, list(_NUMPY_PADDING)), cval), 0

    def predict(places: Sequence[Place]) -> Any:
        nonlocal done
        cuts = [[slice(sample, sample + 1), slice(None), *box] for sample, box in places]
        batch = library.concatenate([padded[tuple(cut)] for cut in cuts])
        outputs = predictor(batch.to(sw_device) if sw_device else batch, *[cuts] * with_coord, *args, **kwargs)
        wait.what = f"window {(done := done + len(places))} of {len(windows) * len(plain)}"
        return outputs

    run = _Run(windows, weights, len(plain), sw_batch_size, predict)
    wait = progress_line.Wait("the first window")
    with progress_line.waiting(wait.what) if progress else nullcontext(wait) as wait:
        if labels:
            with nullcontext() if torch is None else torch.no_grad():
                result = _like(run.labels(), plain, device)
            return _dressed(result, inputs)
        return run.whole(lambda array: _like(array, plain, device, _float_type(plain)), lambda x: _dressed(x, inputs))


@dataclass(frozen=True)
class _Run:
    windows: Windows
    weights: Array
    samples: int
    batch: int
    predict: Callable[[Sequence[Place]], Any]

    def whole(self, convert: Callable[[Any], Any], dress: Callable[[Any], Any]) -> Any:
        """In the inputs' own library, so that gradients and devices work."""
        totals: dict[Any, _Whole] = {}
        for places in self._batches(list(product(range(self.samples), self.windows.boxes()))):
            outputs = self.predict(places)
            for key, output in _entries(outputs).items():
                if key not in totals:
                    totals[key] = _Whole(self, self._shape(output, places), convert)
                totals[key].add(places, convert(output))
        results = {key: dress(total.result()) for key, total in totals.items()}
        return results if isinstance(outputs, Mapping) else results[0] if len(results) == 1 else tuple(results.values())

    def labels(self) -> Array:
        """As volumes, whatever the inputs' number of axes."""
        if (missing := 3 - len(self.windows.patch)) < 0:
            raise ValueError("sliding_window_inference: labels=True takes up to three axes; take the argmax yourself")
        units, machine, results = (1,) * missing, current_machine(), []
        starts = ([0],) * missing + self.windows.starts
        windows = Windows(units + self.windows.extent, units + self.windows.patch, starts).with_smallest_rows()
        weights, taps = self.weights.reshape(windows.patch), [resampling.taps(n, n, 0) for n in windows.extent]

        def logits(sample: int, boxes: Sequence[Box]) -> Array:
            output, *others = _entries(self.predict(places := [(sample, box[missing:]) for box in boxes])).values()
            if others or (shape := self._shape(output, places))[2:] != self.windows.patch or shape[1] < 2:
                raise ValueError(
                    "sliding_window_inference: labels=True needs one output with the window's size and at least two "
                    f"channels, and the predictor gives {1 + len(others)}, of shape {tuple(output.shape)}; wrap it so"
                )
            array = output.float().numpy(force=True) if hasattr(output, "detach") else output
            return numpy.asarray(array, numpy.float32).reshape(*shape[:2], *windows.patch)

        for sample in range(self.samples):
            # Only an output tells how many channels there are, so the first is made ahead of its turn.
            ahead = [logits(sample, windows.row(0)[: self.batch])]
            channels = ahead[0].shape[1]
            results.append(numpy.zeros(windows.extent, numpy.uint8 if channels <= 256 else numpy.int32))
            blend = Blend(windows, weights, channels, Sums(), Results(results[-1], taps), machine)
            for start in blend.rows():
                for boxes in self._batches(windows.row(start)):
                    batch = ahead.pop() if ahead else logits(sample, boxes)
                    for index, box in enumerate(boxes):
                        blend.add(box, batch[index : index + 1])
                    del batch
            del blend
        return numpy.stack(results).reshape(self.samples, 1, *self.windows.extent)

    def _batches(self, items: Sequence[Any]) -> Iterator[Sequence[Any]]:
        return (items[start : start + self.batch] for start in range(0, len(items), self.batch))

    def _shape(self, output: Any, places: Sequence[Place]) -> Shape:
        shape = tuple(getattr(output, "shape", ()))
        if len(shape) != 2 + len(self.windows.patch) or shape[0] != len(places):
            raise ValueError(
                f"sliding_window_inference: for {len(places)} windows of {self.windows.patch}, the predictor gives a "
                f"{type(output).__name__} of shape {shape}; it must give [window, channel, ...]"
            )
        return shape


class _Whole:
    """The sums of one of the predictor's outputs, which may have another resolution than its input."""

    def __init__(self, run: _Run, shape: Shape, convert: Callable[[Any], Any]) -> None:
        self._windows, self._size = run.windows, shape[2:]
        nearest = (
            resampling.taps(old, new, 0, is_pytorch=True).sources[:, 0]
            for old, new in zip(run.windows.patch, self._size, strict=True)
        )
        weights = run.weights[numpy.ix_(*nearest)]
        totals = numpy.zeros(self._scaled(run.windows.padded), numpy.float32)
        for box in run.windows.boxes():
            totals[self._box(box)] += weights
        self._weights, self._totals = convert(weights), convert(totals)
        size = (run.samples, shape[1], *totals.shape)
        self._sums: Any = (
            self._totals.new_zeros(size)
            if hasattr(self._totals, "new_zeros")
            else numpy.zeros(size, self._totals.dtype)
        )

    def add(self, places: Sequence[Place], outputs: Any) -> None:
        for (sample, box), output in zip(places, outputs, strict=True):
            self._sums[(sample, slice(None), *self._box(box))] += output * self._weights

    def result(self) -> Any:
        self._sums /= self._totals
        ends = zip(self._windows.inner, self._size, self._windows.patch, self._sums.shape[2:], strict=True)
        padded = zip(ends, self._windows.extent, strict=True)
        inner = [
            slice(round(part.start * new / old), round(part.stop * new / old)) if length < old else slice(whole)
            for (part, new, old, whole), length in padded
        ]
        return self._sums[:, :, *inner]

    def _scaled(self, positions: Sequence[int]) -> Shape:
        axes = zip(positions, self._size, self._windows.patch, strict=True)
        return tuple(position * new // old for position, new, old in axes)

    def _box(self, box: Box) -> Box:
        starts = self._scaled([part.start for part in box])
        return tuple(slice(start, start + size) for start, size in zip(starts, self._size, strict=True))


def _entries(outputs: Any) -> dict[Any, Any]:
    if isinstance(outputs, Mapping):
        return {key: outputs[key] for key in sorted(outputs)}
    return dict(enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]))


def _windows(shape: Shape, roi_size: Any, batch: int, overlap: Any) -> Windows:
    if len(shape) < 3 or 0 in shape:
        raise ValueError(f"sliding_window_inference: the inputs have the shape {shape}; give [sample, channel, ...]")
    if not isinstance(batch, int | numpy.integer) or batch < 1:
        raise ValueError(f"sliding_window_inference: sw_batch_size is {batch!r}; give a whole number from 1 up")
    extent = shape[2:]
    sizes, overlaps = _per_axis("roi_size", roi_size, len(extent)), _per_axis("overlap", overlap, len(extent))
    if not all(0 <= each < 1 for each in overlaps):
        raise ValueError(f"sliding_window_inference: overlap is {overlap!r}; give at least 0 and less than 1")
    patch = tuple(int(size) if size and size > 0 else length for size, length in zip(sizes, extent, strict=True))
    return at_intervals(extent, patch, overlaps)


def _per_axis(name: str, value: Any, axes: int) -> list[Any]:
    if len(values := list(value) if numpy.ndim(value) else [value] * axes) != axes:
        raise ValueError(f"sliding_window_inference: {name} is {value!r}, and the inputs have {axes} spatial axes")
    return values


def _choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if (text := str(getattr(value, "value", value))) not in choices:
        raise ValueError(f"sliding_window_inference: {name} is {value!r}; choose one of {', '.join(choices)}")
    return text


def _weights(patch: Shape, mode: str, sigma_scale: Any, given: Any) -> Array:
    if given is not None:
        weights = numpy.asarray(given.float().numpy(force=True) if hasattr(given, "detach") else given, numpy.float32)
        if weights.shape not in (patch, (1, 1, *patch)):
            raise ValueError(f"sliding_window_inference: roi_weight_map has the shape {weights.shape}; give {patch}")
        return numpy.ascontiguousarray(weights.reshape(patch))
    if _choice("mode", mode, ["constant", "gaussian"]) == "constant":
        return numpy.ones(patch, numpy.float32)
    return monai_weights(patch, _per_axis("sigma_scale", sigma_scale, len(patch)))


def _padded(inputs: Any, windows: Windows, mode: str, fill: float) -> Any:
    if windows.padded == windows.extent:
        return inputs
    amounts = [(part.start, whole - part.stop) for part, whole in zip(windows.inner, windows.padded, strict=True)]
    if isinstance(inputs, numpy.ndarray):
        settings: dict[str, Any] = {"mode": _NUMPY_PADDING[mode]} | (
            {"constant_values": fill} if mode == "constant" else {}
        )
        return numpy.pad(inputs, [(0, 0), (0, 0), *amounts], **settings)
    torch: Any = process.pytorch()
    return torch.nn.functional.pad(inputs, [amount for pair in reversed(amounts) for amount in pair], mode, fill)


def _float_type(inputs: Any) -> Any:
    """Outputs are summed in the inputs' type, unless that holds whole numbers."""
    if isinstance(inputs, numpy.ndarray):
        return inputs.dtype.name if inputs.dtype.kind == "f" else numpy.float32
    return inputs.dtype if inputs.is_floating_point() else inputs.new_empty(0).float().dtype


def _like(value: Any, inputs: Any, device: Any, dtype: Any = None) -> Any:
    if isinstance(inputs, numpy.ndarray):
        return numpy.asarray(value.numpy(force=True) if hasattr(value, "detach") else value, dtype)
    torch: Any = process.pytorch()
    return torch.as_tensor(value).as_subclass(torch.Tensor).to(device or inputs.device, dtype)


def _dressed(result: Any, inputs: Any) -> Any:
    """MONAI's tensors carry their geometry along."""
    return type(inputs)(result).copy_meta_from(inputs) if hasattr(inputs, "copy_meta_from") else result
