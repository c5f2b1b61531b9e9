"""The differentiable conversions of one tensor.

A global tensor's gradient is a global tensor too, and has the same logical value in whatever sbp it arrives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from fuseline.distributed.agreement import Whole
from fuseline.distributed.pieces import Sbp, assemble, dual, move, piece_as, settled, told_sbp, without_terms, wrap
from fuseline.distributed.placements import is_member, mesh_of, placement
from fuseline.distributed.shares import Share, shares_of, transfer
from fuseline.frontends.pytorch import torch_internals


def local_to_global(piece: Tensor, whole: Whole, where: placement) -> Tensor:
    if not is_member(mesh_of(where)):
        # It must still take part in backward, where a later placement may hand it a gradient to pass on.
        piece = torch.empty(0, dtype=whole.dtype, requires_grad=whole.requires_grad)
    result: Tensor = _FromPieces.apply(piece, whole, where)  # type: ignore[no-untyped-call]
    return result


def global_to_global(tensor: DTensor, where: placement, sbp: Sbp | None) -> Tensor:
    held = told_sbp(tensor, where)
    if (where, sbp or held) == (placement.of(tensor), tensor.placements):
        return tensor
    result: Tensor = _Move.apply(tensor, where, sbp or held, held)  # type: ignore[no-untyped-call]
    return result


def global_to_local(tensor: DTensor, gradient_sbp: Sbp | None = None) -> Tensor:
    if (sbp := settled(tensor.placements)) != tensor.placements:
        tensor = _Move.apply(tensor, placement.of(tensor), sbp, sbp)  # type: ignore[no-untyped-call]
    result: Tensor = _ToPiece.apply(tensor, gradient_sbp or dual(sbp))  # type: ignore[no-untyped-call]
    return result


def from_own_piece(piece: Tensor, like: DTensor) -> Tensor:
    """For a piece that is known to fit the shape and sbp of `like`, which must be no partial sum."""
    result: Tensor = _FromOwnPiece.apply(piece, like.shape, like.device_mesh, like.placements)  # type: ignore[no-untyped-call]
    return result


class _FromPieces(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, piece: Tensor, whole: Whole, where: placement) -> Tensor:
        context.piece, context.whole, context.where = (piece.shape, piece.device), whole, where
        return assemble(piece, list(whole.shares), whole.shape, whole.order, where, whole.sbp)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: DTensor) -> tuple[Tensor | None, ...]:
        (shape, device), whole, where = context.piece, context.whole, context.where
        sbp = without_terms(whole.sbp)
        held = torch_internals.piece_of(move(gradient, where, sbp))
        result = held.new_empty(shape)
        sources = shares_of(whole.shape, where.ranks, sbp)
        # The terms of a sum share a box, and each gets all of that box's gradient.
        ranks: dict[Any, tuple[int, ...]] = {}
        for share in whole.shares:
            ranks[share.box] = (*ranks.get(share.box, ()), *share.ranks)
        transfer(held, sources, [Share(*each) for each in ranks.items()], result)
        return result.to(device), None, None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DTensor, where: placement, sbp: Sbp, held: Sbp) -> Tensor:
        context.origin = placement.of(tensor), without_terms(held)
        return move(tensor, where, sbp, held)

    @staticmethod
    def backward(context: Any, gradient: DTensor) -> tuple[Tensor | None, ...]:
        return global_to_global(gradient, *context.origin), None, None, None


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: DTensor, gradient_sbp: Sbp) -> Tensor:
        context.gradient = tensor.shape, tensor.device_mesh, gradient_sbp
        piece = torch_internals.piece_of(tensor)
        # Autograd refuses to change such a view in place, which it could not follow back to the global tensor.
        return piece.view_as(piece) if is_member(tensor.device_mesh) else piece.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return wrap(gradient.contiguous() if 0 in gradient.stride() else gradient, *context.gradient), None


class _FromOwnPiece(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, piece: Tensor, *layout: Any) -> Tensor:
        context.sbp = layout[-1]
        return wrap(piece.detach(), *layout)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: DTensor) -> tuple[Tensor | None, ...]:
        return piece_as(gradient, context.sbp), None, None, None
