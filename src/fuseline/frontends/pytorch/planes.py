"""Operators on one rank's planes of a volume, which a tracer keeps whole."""

import math

import torch
from torch import Tensor

from fuseline.frontends.pytorch import transfers
from fuseline.frontends.pytorch.opaque import opaque

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format:
    layout = CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
    return layout if x.is_contiguous(memory_format=layout) and not x.is_contiguous() else torch.contiguous_format


def _extended(
    parts: list[Tensor], signal: Tensor | None, axis: int, places: list[int], length: int, fill: float
) -> Tensor:
    own = parts[0]
    shape = *own.shape[:axis], length, *own.shape[axis + 1 :]
    return torch.empty(shape, dtype=own.dtype, device=own.device, memory_format=layout_of(own))


@opaque(_extended)
def extend(
    parts: list[Tensor], signal: Tensor | None, axis: int, places: list[int], length: int, fill: float
) -> Tensor:
    """As `ir.graph.Extend`: the rank's own planes, and then its halos."""
    result = _extended(parts, signal, axis, places, length, fill)
    bare = set(range(length))
    transfers.finish()
    for part, place in zip(parts, places, strict=True):
        if inside := range(max(place, 0), min(place + part.shape[axis], length)):
            result.narrow(axis, inside.start, len(inside)).copy_(part.narrow(axis, inside.start - place, len(inside)))
            bare.difference_update(inside)
    return result.index_fill_(axis, torch.tensor(sorted(bare), device=result.device), fill) if bare else result


@opaque(lambda indices, *_: torch.empty_like(indices))
def move_indices(indices: Tensor, voxels: list[int], axis: int, start: int, length: int) -> Tensor:
    """From max pooling's indices into these voxels, to those where they begin at `start` in an axis this long."""
    inner = math.prod(voxels[axis:][1:])
    moved = indices + start * inner
    if math.prod(voxels[:axis]) > 1:
        moved += indices // (voxels[axis] * inner) * ((length - voxels[axis]) * inner)
    return moved
