"""The collectives inside norms, losses and random draws, as operators that a tracer keeps whole.

A merge gathers the ranks' numbers and combines them in float64 and in the ranks' order, so all get the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from fuseline.distributed.placements import is_member

MERGE_MOMENTS, MERGE_SUMS = "fuseline.merge_moments.default", "fuseline.merge_sums.default"
"""In `torch.ops`."""

_groups: dict[str, Sequence[distributed.ProcessGroup]] = {}


def ranks_along(mesh: DeviceMesh, axes: Sequence[int]) -> str:
    """A name for them, as an operator's arguments must be plain values. It is empty if this rank is alone."""
    groups = [mesh.get_group(axis) for axis in axes if is_member(mesh) and mesh.size(axis) > 1]
    name = ",".join(group.group_name for group in groups)
    _groups[name] = groups
    return name


def _gather(vectors: Sequence[Tensor], ranks: str) -> Sequence[Tensor]:
    """Each vector from every rank, as [rank, ...]."""
    gathered = torch.stack([vector.double() for vector in vectors])[None]
    for group in _groups[ranks]:
        parts = [torch.empty_like(gathered) for _ in range(group.size())]
        distributed.all_gather(parts, gathered, group)
        gathered = torch.cat(parts)
    return gathered.unbind(1)


@torch.library.custom_op("fuseline::merge_moments", mutates_args=())
def merge_moments(mean: Tensor, variance: Tensor, count: int, ranks: str) -> tuple[Tensor, Tensor, Tensor]:
    """From the moments of each rank's `count` numbers: the mean, variance and unbiased variance of them all."""
    means, variances, counts = _gather([mean, variance, torch.full_like(mean, count, dtype=torch.float64)], ranks)
    total = counts.sum(0)
    centre = (counts * means).sum(0) / total
    squares = (counts * (variances + (means - centre).square())).sum(0)
    return centre.to(mean.dtype), (squares / total).to(mean.dtype), (squares / (total - 1)).to(mean.dtype)


@torch.library.custom_op("fuseline::merge_sums", mutates_args=())
def merge_sums(first: Tensor, second: Tensor, ranks: str) -> tuple[Tensor, Tensor]:
    """Two sums of one shape, over all ranks."""
    firsts, seconds = _gather([first, second], ranks)
    return firsts.sum(0).to(first.dtype), seconds.sum(0).to(second.dtype)


@torch.library.custom_op("fuseline::from_first", mutates_args=())
def from_first(tensor: Tensor, ranks: str) -> Tensor:
    """The first rank's tensor."""
    message = tensor.clone(memory_format=torch.contiguous_format)
    for group in _groups[ranks]:
        distributed.broadcast(message, distributed.get_global_rank(group, 0), group)
    return torch.empty_like(tensor).copy_(message)


from_first.register_fake(lambda tensor, _: torch.empty_like(tensor))
merge_moments.register_fake(lambda mean, *_: tuple(mean.new_empty(mean.shape) for _ in range(3)))
merge_sums.register_fake(lambda first, second, _: (first.new_empty(first.shape), second.new_empty(second.shape)))
