"""What each rank holds of a global tensor: all of it, a slice, or one term of a sum.

These are DTensor's own `Replicate`, `Shard` and `Partial`, so a global tensor's `placements` compare equal to them.
"""

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

__all__ = ["broadcast", "partial_sum", "split"]

broadcast: Placement = Replicate()
"""Each rank holds the whole tensor."""

partial_sum: Placement = Partial()
"""Each rank holds a term with the whole shape, and the tensor is their sum."""


def split(axis: int) -> Placement:
    """Each rank holds a slice along `axis`, cut as `torch.chunk` would, so the last ones may be short or empty."""
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise TypeError(f"sbp.split: expected the number of an axis, got {axis!r}")
    return Shard(axis)
