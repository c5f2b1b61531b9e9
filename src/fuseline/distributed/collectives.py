"""The collectives inside norms, losses and random draws, as operators that a tracer keeps whole.

A merge gathers the ranks' numbers and combines them in float64 and in the ranks' order, so all get the same bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from fuseline.distributed.placements import is_member
from fuseline.frontends.pytorch.opaque import opaque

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
        # Each goes straight to each other rank, where `all_gather` would pass it round a ring.
        copies = torch.cat([gathered] * group.size())
        distributed.all_to_all_single(gathered := torch.empty_like(copies), copies, group=group)
    return gathered.unbind(1)


@opaque(lambda mean, *_: tuple(mean.new_empty(mean.shape) for _ in range(3)))
def merge_moments(mean: Tensor, variance: Tensor, count: int, ranks: str) -> tuple[Tensor, Tensor, Tensor]:
    """From the moments of each rank's `count` numbers: the mean, variance and unbiased variance of them all."""
    means, variances, counts = _gather([mean, variance, torch.full_like(mean, count, dtype=torch.float64)], ranks)
    centre, squares, total = _merged(means, variances, counts, [0])
    return centre[0].to(mean.dtype), (squares / total)[0].to(mean.dtype), (squares / (total - 1))[0].to(mean.dtype)


@opaque(lambda mean, _, __, groups, *___: tuple(mean.new_empty(len(mean), groups) for _ in range(2)))
def merge_groups(
    mean: Tensor, variance: Tensor, count: int, groups: int, eps: float, ranks: str
) -> tuple[Tensor, Tensor]:
    """From the moments of each rank's planes as [sample, channel]: each group's mean and inverse deviation."""
    parts = _gather([mean, variance, torch.full_like(mean, count, dtype=torch.float64)], ranks)
    means, variances, counts = (torch.unflatten(part, -1, (groups, -1)) for part in parts)
    centre, squares, total = _merged(means, variances, counts, [0, -1])
    return centre[0, ..., 0].to(mean.dtype), (squares / total + eps).rsqrt()[0, ..., 0].to(mean.dtype)


def _merged(means: Tensor, variances: Tensor, counts: Tensor, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the centred sum of squares and the count, with all axes kept."""
    total = counts.sum(axes, keepdim=True)
    centre = (counts * means).sum(axes, keepdim=True) / total
    return centre, (counts * (variances + (means - centre).square())).sum(axes, keepdim=True), total


@opaque(lambda first, second, _: (first.new_empty(first.shape), second.new_empty(second.shape)))
def merge_sums(first: Tensor, second: Tensor, ranks: str) -> tuple[Tensor, Tensor]:
    """Two sums of one shape, over all ranks."""
    firsts, seconds = _gather([first, second], ranks)
    return firsts.sum(0).to(first.dtype), seconds.sum(0).to(second.dtype)


@opaque(lambda tensor, _: torch.empty_like(tensor))
def from_first(tensor: Tensor, ranks: str) -> Tensor:
    """The first rank's tensor."""
    message = tensor.clone(memory_format=torch.contiguous_format)
    for group in _groups[ranks]:
        distributed.broadcast(message, distributed.get_global_rank(group, 0), group)
    return torch.empty_like(tensor).copy_(message)
