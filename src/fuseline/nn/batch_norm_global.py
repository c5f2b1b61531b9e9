"""The fused layer's kernels on this rank's piece of a global tensor, with the collectives between them."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fuseline.distributed.batches import Batch
from fuseline.distributed.collectives import MERGE_MOMENTS, MERGE_SUMS
from fuseline.distributed.placements import is_member, is_ours
from fuseline.distributed.tensors import from_own_piece, global_to_local
from fuseline.nn.batch_norm_kernels import AcrossRanks, fused_batch_norm


def global_fused_batch_norm(
    x: DTensor, addend: Any, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """As `fused_batch_norm`. Plain operators make the same collectives, so each rank may choose for itself."""
    fields, vectors = (x, addend), (weight, bias, mean, variance)
    mesh, given = x.device_mesh, [tensor for tensor in (*fields, *vectors) if tensor is not None]
    if not (is_ours(mesh) and is_member(mesh) and all(isinstance(t, DTensor) and t.device_mesh == mesh for t in given)):
        return None
    batch = Batch.of(x)
    layouts = [(fields, batch.sbp), (vectors, batch.everywhere)]
    if any(tensor is not None and tensor.placements != sbp for tensors, sbp in layouts for tensor in tensors):
        return None
    # The batch's statistics bring the whole batch's gradients with them.
    gradient_sbp = batch.everywhere if mean is None else Batch.sbp_of_sums(batch.sbp)
    own_x, own_addend = global_to_local(x, batch.sbp), None if addend is None else global_to_local(addend, batch.sbp)
    weight, bias, mean, variance = (None if v is None else global_to_local(v, gradient_sbp) for v in vectors)
    across = AcrossRanks(MERGE_MOMENTS, MERGE_SUMS, batch.ranks, x.numel() // x.shape[1])
    fused = fused_batch_norm(own_x, own_addend, weight, bias, mean, variance, epsilon, across if mean is None else None)
    if fused is None:
        return None
    result, moments = fused
    return from_own_piece(result, x), tuple(map(batch.from_copy, moments))
