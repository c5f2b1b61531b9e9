"""Adds up the ranks' gradients of broadcast parameters: large ones while backward runs, and the rest at its end.

They arrive as partial sums. Left so, they would be right, but an optimizer would reduce each at every use.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from fuseline.distributed.pieces import Sbp, move
from fuseline.distributed.placements import background_groups, is_member, placement
from fuseline.distributed.sbp import broadcast, partial_sum
from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.derivatives import HookForAnyGradient
from fuseline.frontends.pytorch.transfers import EARLY_SUM_BYTES

BUCKET_BYTES = 64 << 20
"""Bounds the copy that a collective works on."""
_pending: dict[int, Any] = {}
"""The parameters that this backward pass has reached, by their numbers."""
_numbers = count()
"""Ranks convert their parameters in one order. Backward reaches them in another on a rank that runs other kernels."""


def summed_early(terms: DTensor, weights: Sequence[Tensor]) -> DTensor:
    """For an operator's rule, as operators come in one order on all ranks, compiled or not.

    The gradient is that of one of the `weights`.
    """
    mesh, piece = terms.device_mesh, torch_internals.piece_of(terms)
    is_whole = all(each == partial_sum for each in terms.placements) and mesh in background_groups
    if not is_whole or not is_member(mesh) or terms.numel() * terms.itemsize < EARLY_SUM_BYTES:
        return terms
    total = torch_internals.start_sum(piece.contiguous(), background_groups[mesh])
    result = torch_internals.global_tensor(total, mesh, (broadcast,) * mesh.ndim, terms.shape, total.stride())
    if torch_internals.is_in_backward() and not torch_internals.is_traced(piece):
        torch_internals.after_backward(partial(_receive, total, weakref.ref(result), weights))
    return result


def _receive(total: Tensor, result: weakref.ref[DTensor], weights: Sequence[Tensor]) -> None:
    """No hook sees what `autograd.grad` returns, or a copied parameter's gradient."""
    torch_internals.arrived(total)
    for gradient in (result(), *(weight.grad for weight in weights if weight.is_leaf)):
        if isinstance(gradient, DTensor):
            _wait_for(gradient)


def _wait_for(gradient: DTensor) -> None:
    torch_internals.set_piece(gradient, torch_internals.arrived(torch_internals.piece_of(gradient)))


def sum_gradient_after_backward(parameter: DTensor) -> None:
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    # Hooks can only be put on a parameter that learns, and a frozen one may come to.
    learns = parameter.requires_grad
    parameter.requires_grad_()
    parameter.register_hook(HookForAnyGradient(_before_accumulating, parameter))
    parameter.register_post_accumulate_grad_hook(partial(_after_accumulating, next(_numbers)))
    parameter.requires_grad_(learns)


def _before_accumulating(parameter: Any, gradient: DTensor | None) -> None:
    """Turns an earlier gradient back into a partial sum, to which the new one can be added with no collective."""
    if parameter.grad is None or gradient is None:
        return
    if _summed_axes(gradient.placements, parameter.grad.placements):
        parameter.grad = move(parameter.grad, placement.of(parameter), gradient.placements)


def _after_accumulating(number: int, parameter: Any) -> None:
    if parameter.grad is not None and (parameter.grad.placements != parameter.placements or _travels(parameter.grad)):
        _pending[number] = parameter
        # Each asks, since a pass that raised an error never ran its callbacks. The first one does the work.
        torch_internals.after_backward(_settle_pending)


def _travels(gradient: DTensor) -> bool:
    return type(torch_internals.piece_of(gradient)) is not Tensor


def _settle_pending() -> None:
    parameters = [parameter for _, parameter in sorted(_pending.items())]
    _pending.clear()
    settle(parameters)


@torch.no_grad()
def settle(parameters: Iterable[Any]) -> None:
    """Gives each gradient its parameter's sbp."""
    buckets = defaultdict(list)
    for parameter in (parameter for parameter in parameters if parameter.grad is not None):
        gradient, sbp = parameter.grad, parameter.placements
        if _travels(gradient):
            _wait_for(gradient)
        if axes := _summed_axes(gradient.placements, sbp):
            piece, mesh = torch_internals.piece_of(gradient), gradient.device_mesh
            buckets[mesh, axes, piece.dtype].append(piece)
            parameter.grad = torch_internals.global_tensor(piece, mesh, sbp, gradient.shape, gradient.stride())
        elif gradient.placements != sbp:
            parameter.grad = move(gradient, placement.of(parameter), sbp)
    for (mesh, axes, _), pieces in buckets.items():
        while pieces and is_member(mesh):
            _sum_in_place(_take_bucket(pieces), [mesh.get_group(axis) for axis in axes])


def _summed_axes(source: Sbp, target: Sbp) -> tuple[int, ...]:
    """The grid's axes along which the two differ, if it is only by a pending sum."""
    axes = tuple(axis for axis, (a, b) in enumerate(zip(source, target, strict=True)) if a != b)
    return axes if all(source[axis] == partial_sum and target[axis] == broadcast for axis in axes) else ()


def _take_bucket(pieces: list[Tensor]) -> list[Tensor]:
    bucket = [pieces.pop()]
    size = bucket[0].nbytes
    while pieces and (size := size + pieces[-1].nbytes) <= BUCKET_BYTES:
        bucket.append(pieces.pop())
    return bucket


def _sum_in_place(pieces: list[Tensor], groups: list[distributed.ProcessGroup]) -> None:
    flat = torch.cat([piece.reshape(-1) for piece in pieces])
    for group in groups:
        distributed.all_reduce(flat, group=group)
    for piece, total in zip(pieces, flat.split([piece.numel() for piece in pieces]), strict=True):
        piece.copy_(total.view(piece.shape))
