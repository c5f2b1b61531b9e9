"""Between a global tensor and this rank's piece of it, with no regard for gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy
import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fuseline.distributed import sbp as kinds
from fuseline.distributed.placements import is_member, mesh_of, placement
from fuseline.distributed.shares import Share, own_box, shares_of, transfer
from fuseline.frontends.pytorch import torch_internals

Sbp = tuple[Placement, ...]


def tensors_in(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """Of an operator's call."""
    leaves = (leaf for a in (*arguments, *keywords.values()) for leaf in (a if isinstance(a, list | tuple) else (a,)))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def axis_order(tensor: Tensor) -> tuple[int, ...]:
    """From the outermost in memory to the innermost."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tuple(range(tensor.dim()))
    # An axis of length one has the stride of the one that it lies within.
    return tuple(sorted(range(tensor.dim()), key=lambda axis: (-tensor.stride()[axis], bool(tensor.shape[axis] == 1))))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def wrap(piece: Tensor, shape: Sequence[int], mesh: DeviceMesh, sbp: Sbp) -> DTensor:
    """PyTorch decides between a view and a copy by the whole's strides, so these must be in the piece's order."""
    order = axis_order(piece) if piece.dim() == len(shape) else range(len(shape))
    if not is_member(mesh):
        piece = _absent(shape, piece.dtype, mesh.device_type)
    return torch_internals.global_tensor(piece, mesh, sbp, shape, dense_strides(shape, order))


def _absent(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """What DTensor keeps in place of a piece, on a rank outside the placement."""
    return torch.zeros((0,) if shape else (), dtype=dtype, device=device)


def piece_as(tensor: DTensor, sbp: Sbp) -> Tensor:
    """After DTensor's own conversion, which unlike `move` can be traced. It cannot make a partial sum.

    A rank outside the placement gets a stand-in with no memory. It then runs the same rules, and so knows each shape.
    """
    if not is_member(tensor.device_mesh):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    if tensor.placements != sbp:
        # `no_grad` alone would have autograd detach the result in place, which PyTorch 2.11 cannot do to a DTensor.
        tensor = cast(DTensor, tensor.detach()).redistribute(tensor.device_mesh, sbp)
    return torch_internals.piece_of(tensor)


def assemble(
    piece: Tensor, sources: Sequence[Share], shape: Sequence[int], order: Sequence[int], where: placement, sbp: Sbp
) -> DTensor:
    """The global tensor whose shares are now spread as `sources` says.

    It never shares the piece's memory: autograd would not notice a change that came from the other side.
    """
    mesh, targets = mesh_of(where), shares_of(shape, where.ranks, sbp)
    if (box := own_box(targets)) is None:
        result = _absent(shape, piece.dtype, where.type)
    else:
        sizes = [len(indices) for indices in box]
        result = torch.empty_strided(sizes, dense_strides(sizes, order), dtype=piece.dtype, device=where.type)
    transfer(piece.detach(), sources, targets, result)
    return torch_internals.global_tensor(result, mesh, sbp, shape, dense_strides(shape, order))


def move(tensor: DTensor, where: placement, sbp: Sbp, source_sbp: Sbp | None = None) -> DTensor:
    """The same logical tensor. All ranks of both placements take part, and if they differ, need `told_sbp`."""
    origin, mesh, held = placement.of(tensor), tensor.device_mesh, list(source_sbp or settled(tensor.placements))
    piece = (piece_as(tensor, tuple(held)) if is_member(mesh) else torch_internals.piece_of(tensor)).detach()
    for axis, each in enumerate(held):
        # Messages would do it too, but would send each term to every rank.
        if origin == where and each.is_partial() and sbp[axis].is_replicate():
            held[axis] = kinds.broadcast
            if is_member(mesh):
                piece = piece.clone(memory_format=torch.contiguous_format)
                distributed.all_reduce(piece, group=mesh.get_group(axis))
    return assemble(piece, shares_of(tensor.shape, origin.ranks, held), tensor.shape, axis_order(tensor), where, sbp)


def told_sbp(tensor: DTensor, where: placement) -> Sbp:
    """The tensor's sbp, which its first rank tells those that `where` adds.

    DTensor chooses an operator's sbp by what conversions cost, and to a rank outside the placement they cost nothing.
    """
    sbp, me = settled(tensor.placements), distributed.get_rank()
    holders = numpy.ravel(placement.of(tensor).ranks).tolist()
    newcomers = [rank for rank in numpy.ravel(where.ranks).tolist() if rank not in holders]
    known = [kinds.broadcast, kinds.partial_sum, *map(kinds.split, range(tensor.dim()))]
    code = torch.tensor([known.index(each) for each in sbp], device="cpu")
    for rank in newcomers if me == holders[0] else ():
        distributed.send(code, rank)
    if me in newcomers:
        distributed.recv(code, holders[0])
    return tuple(known[number] for number in code.tolist())


def is_sbp(candidate: object) -> bool:
    return type(candidate) is type(kinds.split(0)) or candidate in (kinds.broadcast, kinds.partial_sum)


def settled(sbp: Sequence[Placement]) -> Sbp:
    """DTensor's operators also leave pending averages, maxima and the like, which only it can work out."""
    return tuple(each if is_sbp(each) else kinds.broadcast for each in sbp)


def without_terms(sbp: Sequence[Placement]) -> Sbp:
    """The sbp of a gradient: every term of a sum needs all of it."""
    return tuple(kinds.broadcast if each.is_partial() else each for each in sbp)


def dual(sbp: Sequence[Placement]) -> Sbp:
    """The sbp of the pieces' own gradients. Those of copies add up, and those of terms are all alike."""
    return tuple(kinds.partial_sum if a.is_replicate() else b for a, b in zip(sbp, without_terms(sbp), strict=True))
