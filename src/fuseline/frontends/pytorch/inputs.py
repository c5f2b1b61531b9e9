"""Brings a model's inputs into one of two layouts, so that a window of a scan needs no trace of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.layout import dense_strides


@contextmanager
def in_usual_layouts(inputs: Any, leaves: Sequence[Any]) -> Iterator[Any]:
    """Gives a nest like `inputs`, whose `leaves` these are. What the model writes to it reaches the caller's."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    unusual = [tensor for tensor in tensors.values() if is_unusual(tensor)]
    # A copy would not see what the model writes to another input in the same memory.
    sharers = Counter(map(torch_internals.memory_identity, tensors.values()))
    pairs = [(x, _usual(x)) for x in unusual if sharers[torch_internals.memory_identity(x)] == 1]
    copies = [(x, copy, torch_internals.version_of(copy)) for x, copy in pairs if copy.data_ptr() != x.data_ptr()]
    containers: list[Any] = []
    try:
        yield _swapped(inputs, {id(x): usual for x, usual in pairs}, containers)
    finally:
        for container in containers:
            _swapped(container, {id(usual): x for x, usual in pairs}, [])
    for x, copy, version in copies:
        if torch_internals.version_of(copy) != version:
            x.copy_(copy)


def _swapped(nest: Any, replacements: dict[int, Tensor], containers: list[Any]) -> Any:
    """Lists and dictionaries are changed in place, and noted, as the model may change them for its caller to see."""
    if isinstance(nest, list | dict):
        for key, item in list(nest.items() if isinstance(nest, dict) else enumerate(nest)):
            if (new := _swapped(item, replacements, containers)) is not item:
                nest[key] = new
                containers.append(nest)
    elif type(nest) is tuple:
        items = tuple(_swapped(item, replacements, containers) for item in nest)
        return nest if all(new is item for new, item in zip(items, nest, strict=True)) else items
    return replacements.get(id(nest), nest)


def is_unusual(x: object) -> bool:
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.is_quantized or not x.numel():
        return False
    # A copy must count its changes, which an inference tensor does not, and Dynamo tells the two kinds apart.
    return (x.is_inference() and torch.is_inference_mode_enabled()) or x.stride() != _usual_strides(x.shape, x.stride())


def _usual(x: Tensor) -> Tensor:
    """A view where only the strides of unit axes differ, and else a copy."""
    strides, learns = _usual_strides(x.shape, x.stride()), torch.is_grad_enabled() and x.requires_grad
    order = sorted(range(x.dim()), key=lambda axis: (strides[axis], x.shape[axis]), reverse=True)
    with torch.inference_mode(False), torch.set_grad_enabled(learns):
        if not x.permute(order).is_contiguous():
            return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
        if x.is_inference():
            return torch.empty(0, dtype=x.dtype, device=x.device).set_(
                x.untyped_storage(), x.storage_offset(), x.shape, strides
            )
        return x.as_strided(x.shape, strides)


@lru_cache(maxsize=1024)
def _usual_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Channels-last if these are in that order, which eager would keep, and else contiguous."""
    contiguous = dense_strides(shape)
    if len(shape) < 3 or strides == contiguous:
        return contiguous
    last = dense_strides(shape, (1, *reversed(range(2, len(shape))), 0))
    inner = [strides[axis] for axis in (*range(2, len(shape)), 1) if axis == 1 or shape[axis] > 1]
    return (
        last if strides == last or (strides[1] and inner == sorted(inner, reverse=True) and inner[1:]) else contiguous
    )
