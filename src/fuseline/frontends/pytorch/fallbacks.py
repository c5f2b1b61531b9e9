"""From a fallback, which is data, to the function that PyTorch runs for it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, fx
from torch.profiler import record_function

from fuseline.frontends.pytorch import tensors, torch_internals, transfers
from fuseline.ir.layout import dense_strides
from fuseline.ir.program import Fallback
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, ZEROS, Shape, Value, Window

PLAIN = (int, float, complex, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format)
"""The arguments that are data as they are."""


@dataclass(frozen=True)
class Operand:
    """Stands for one of the fallback's inputs among its arguments."""

    position: int


@dataclass(frozen=True)
class Named:
    """Stands for one of `torch.ops`, or for an object that is no plain data and stays with its graph."""

    name: str


@dataclass(frozen=True)
class Call:
    function: Named
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    kept: tuple[bool, ...] | None = None
    """Which of several results are outputs. None if there is one."""


class PyTorchFrontend:
    def __init__(self, device: torch.device, objects: Mapping[str, Any]) -> None:
        self._device, self._objects = device, {**_OWN, **objects}

    def function(self, fallback: Fallback) -> Callable[..., Sequence[Any]]:
        if fallback.operation.name == ZEROS:
            return lambda: [tensors.empty(value, self._device).zero_() for value in fallback.outputs]
        described: Call = fallback.operation.call
        function, kept = self._resolve(described.function), described.kept
        template = fx.node.map_aggregate((described.arguments, described.keywords), self._resolve)

        def call(*inputs: Any) -> Sequence[Any]:
            arguments, keywords = fx.node.map_aggregate(
                template, lambda item: inputs[item.position] if isinstance(item, Operand) else item
            )
            result = function(*arguments, **keywords)
            if kept is None:
                return [result][: len(fallback.outputs)]
            return [item for item, keep in zip(result, kept, strict=True) if keep]

        return call

    def conform(self, value: Value, tensor: Tensor) -> Tensor:
        return tensors.conform(value, tensor, self._device)

    def profiler(self) -> Callable[[str], AbstractContextManager[Any]] | None:
        return record_function if torch_internals.is_profiling() else None

    def _resolve(self, item: Any) -> Any:
        if not isinstance(item, Named):
            return item
        return self._objects[item.name] if item.name in self._objects else operator.attrgetter(item.name)(torch.ops)


def _indices(taps: Tensor, window: Window, extent: Shape, shape: Shape, strides: Shape) -> Tensor:
    """PyTorch's indices count the voxels of the input, where ours count the taps of a window."""
    remaining, total = taps.long(), torch.zeros((), dtype=torch.int64, device=taps.device)
    for axis in reversed(range(len(extent))):
        outputs = torch.arange(taps.shape[DEPTH + axis], device=taps.device).view(-1, *[1] * (2 - axis))
        inside = remaining % window.kernel[axis] * window.dilation[axis]
        total = total + (outputs * window.stride[axis] - window.padding[axis] + inside) * dense_strides(extent)[axis]
        remaining = remaining // window.kernel[axis]
    return total.new_empty_strided(shape, strides).copy_(total.reshape(shape))


def _labels(labels: Tensor, ignored: int, shape: Shape) -> tuple[Tensor, Tensor]:
    """Each voxel's class, or -1, and the numbers of all classes."""
    # In uint8, the default of -100 for `ignored` would stand for class 156.
    labels = labels.long()
    counted = labels != ignored
    if (wrong := labels[counted & ((labels < 0) | (labels >= shape[CHANNEL]))]).numel():
        raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
    numbers = torch.where(counted, labels, -1).float().reshape(shape[BATCH], 1, *shape[DEPTH:])
    return numbers, torch.arange(shape[CHANNEL], dtype=torch.float32, device=labels.device)


_OWN: dict[str, Any] = {
    "indices": _indices,
    "labels": _labels,
    "bernoulli": lambda shape, strides, share: torch.empty_strided(
        shape, strides, dtype=torch.float32, device="cpu"
    ).bernoulli_(share),
    "sum_shares": lambda shares, shape: shares.sum_to_size(shape).contiguous(),
    "finish_transfer": transfers.finish,
    "constant": lambda tensor: tensor,
}
