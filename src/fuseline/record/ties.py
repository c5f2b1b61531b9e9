"""Which of a model's tensors are filled by filling others."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def covered(tensors: Mapping[str, Any], filled: Iterable[Any]) -> set[str]:
    """The names of those that are one of `filled`, or a view of a part of one. Other values are passed over."""
    if not tensors:
        return set()
    wholes = [tensor for tensor in filled if isinstance(tensor, Tensor)]
    identities = set(map(id, wholes))
    spans: dict[object, list[range]] = {}
    for whole in filter(_has_memory, wholes):
        # One with gaps does not fill all that lies between its ends.
        if len(span := _span(whole)) == whole.nbytes:
            spans.setdefault(_storage(whole), []).append(span)

    def is_part(tensor: Tensor) -> bool:
        own = _span(tensor)
        return any(span.start <= own.start and own.stop <= span.stop for span in spans.get(_storage(tensor), ()))

    return {name for name, each in tensors.items() if id(each) in identities or (_has_memory(each) and is_part(each))}


def _has_memory(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and tensor.numel() > 0


def _storage(tensor: Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _span(tensor: Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
