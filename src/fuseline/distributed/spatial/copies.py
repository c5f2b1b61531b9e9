"""A view across the cut has other ranks' planes, so it is a copy. This refuses the uses in which that would show.

It goes by the pieces' memory, which views of such a copy share. In compiled code it acts while Dynamo traces.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuseline.distributed.pieces import tensors_in
from fuseline.frontends.pytorch import torch_internals


@dataclass
class _Original:
    has_changed: bool = False


_originals: weakref.WeakKeyDictionary[torch.UntypedStorage, _Original] = weakref.WeakKeyDictionary()
_copies: weakref.WeakKeyDictionary[torch.UntypedStorage, _Original] = weakref.WeakKeyDictionary()


def note_views(source: DTensor, views: Any) -> None:
    # AOTAutograd's views have memory of their own. Autograd may make one of backward's views a leaf's gradient.
    if torch_internals.is_functional(torch_internals.piece_of(source)) or torch_internals.is_in_backward():
        return
    memory = _memory_of(source)
    for copy in (each for each in map(_memory_of, tensors_in([views], {})) if each is not memory):
        _copies[copy] = _copies.get(memory) or _originals.setdefault(memory, _Original())


def check_use(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], tensors: Sequence[DTensor]) -> None:
    if not _copies:
        return
    for tensor in tensors:
        if (original := _copies.get(_memory_of(tensor))) and original.has_changed:
            raise _refusal(tensor, "it lacks what was written to the original since; take it after that write")
    if torch.Tag.inplace_view in operator.tags:
        return
    for tensor in tensors_in(torch_internals.written_arguments(operator, arguments, keywords), {}):
        if _memory_of(tensor) in _copies:
            raise _refusal(tensor, "writing to it would not reach the original; use torch.where")
        if original := _originals.pop(_memory_of(tensor), None):
            original.has_changed = True


def _memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (torch_internals.piece_of(tensor) if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _refusal(tensor: DTensor, consequence: str) -> RuntimeError:
    return RuntimeError(
        f"this tensor of shape {tuple(tensor.shape)} was sliced or reshaped across the planes of a split volume, "
        f"so it is a copy, and {consequence}, or clone it first"
    )
