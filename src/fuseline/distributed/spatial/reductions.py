"""Sums and extremes. Across the planes, each rank reduces its own first."""

import math
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import Shard

from fuseline.distributed.batches import Batch
from fuseline.distributed.cuts import Cut
from fuseline.distributed.pieces import piece_as, without_terms, wrap
from fuseline.distributed.sbp import partial_sum, split
from fuseline.distributed.spatial.gathering import CannotStaySplitError
from fuseline.distributed.spatial.local import axes_of, named_rules, reduced_along_dim

aten = torch.ops.aten


def _total(is_mean: bool, _: Any, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    axes, held = [x.dim() + axis for axis in axes_of(dim, x.dim())], without_terms(x.placements)
    piece = piece_as(x, held)
    own, count = (math.prod(each.shape[axis] for axis in axes) for each in (piece, x))
    # A sum could overflow in half precision.
    term = piece.mean(axes, keepdim, dtype=dtype) if is_mean and own else piece.sum(axes, keepdim, dtype=dtype)
    term = term * (own / count) if is_mean and own != count else term

    def after(each: Any) -> Any:
        if not isinstance(each, Shard):
            return each
        return partial_sum if each.dim in axes else split(each.dim - (not keepdim) * sum(a < each.dim for a in axes))

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    # Many of PyTorch's derivatives write in place, which DTensor refuses on a partial sum.
    return _whole(wrap(term, shape, x.device_mesh, tuple(map(after, held))))


def _moments(
    root: bool, with_mean: bool, _: Any, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    axes = axes_of(dim, x.dim())
    mean, count = x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    freedom = max(0, count - (1 if correction is None else correction))
    spread = (x - mean).square().mean(axes, keepdim=keepdim) * count / freedom
    spread = spread.sqrt() if root else spread
    return (spread, mean if keepdim else mean.squeeze(axes)) if with_mean else spread


def _norm(_: Any, x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not 0 < order < math.inf:
        raise CannotStaySplitError(f"a norm of order {order} has no rule for its pieces")
    wide = x.to(torch.promote_types(dtype or x.dtype, torch.float32))
    norm = (wide.abs() ** order).sum(axes_of(dim, x.dim()), keepdim=keepdim) ** (1 / order)
    return norm.to((dtype or x.dtype).to_real())


def _count(_: Any, x: Any, dim: Any = None) -> Any:
    return (x != 0).sum(axes_of(dim, x.dim()))


def _whole(x: Any) -> Any:
    sbp = without_terms(x.placements)
    return wrap(piece_as(x, sbp), x.shape, x.device_mesh, sbp)


def _extreme(reduce: Any, operator: Any, x: Any, dim: Any = (), keepdim: bool = False) -> Any:
    cut, axes = Cut.of([x], first_axis=1), axes_of(dim, x.dim())
    assert cut is not None
    if cut.axis not in axes:
        return reduced_along_dim(operator, x, dim, keepdim)
    batch, planes = Batch.of(x, first_cut_axis=1), cut.planes(x.shape[cut.axis])
    piece, within = batch.own_samples(x), [axis for axis in axes if axis != -x.dim()]
    own = (
        reduce(piece, within, True)
        if planes[cut.me]
        else piece.sum(within, True).to(reduce(torch.zeros(1, dtype=x.dtype), [0]).dtype)
    )
    sbp = batch.uncut.sbp
    found = piece_as(batch.from_samples(own, len(planes)), sbp).narrow(cut.axis, 0, sum(map(bool, planes)))
    extremes = reduce(found, [cut.axis], True)
    return reduce(wrap(extremes, (len(x), *extremes.shape[1:]), x.device_mesh, sbp), axes, keepdim)


RULES = {
    **named_rules(partial(_total, False), "sum sum.dim_IntList"),
    **named_rules(partial(_total, True), "mean mean.dim"),
    **named_rules(partial(_extreme, aten.amax), "amax max"),
    **named_rules(partial(_extreme, aten.amin), "amin min"),
    **named_rules(partial(_extreme, aten.any.dims), "any any.dim any.dims"),
    **named_rules(partial(_extreme, aten.all.dims), "all all.dim all.dims"),
    **named_rules(_count, "count_nonzero count_nonzero.dim_IntList"),
    **named_rules(_norm, "linalg_vector_norm"),
    **{
        f"aten.{name}{end}.correction": partial(_moments, name == "std", bool(end))
        for name in ("var", "std")
        for end in ("", "_mean")
    },
}
