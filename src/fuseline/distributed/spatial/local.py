"""Operators that each rank runs on its own planes: pointwise ones, and those that work along other axes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from fuseline.distributed.cuts import Cut
from fuseline.distributed.pieces import Sbp, piece_as, tensors_in, without_terms, wrap
from fuseline.distributed.sbp import broadcast, split
from fuseline.distributed.spatial.gathering import CannotStaySplitError, cut_axes
from fuseline.frontends.pytorch import torch_internals


def on_own_planes(
    operator: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    along: Collection[int] = (),
    removed: Collection[int] = (),
) -> Any:
    """Operands line up at their last axes, from which these count. It works `along` some. Results lack `removed`."""
    tensors = [each for each in tensors_in(arguments, keywords) if isinstance(each, DTensor)]
    written = torch_internals.written_arguments(operator, arguments, keywords)
    mesh, splits = tensors[0].device_mesh, _splits(written or tensors, tensors, along)
    if not any(splits) or any(without_terms(each.placements) != each.placements for each in written):
        raise CannotStaySplitError(f"{operator.overloadpacket} works across its planes, or writes to a whole tensor")

    def own(tensor: DTensor) -> Tensor:
        return _own_part(tensor, tuple(_sbp_of(tensor, each) for each in splits))

    def whole(piece: Tensor) -> DTensor:
        shape, sbp = list(piece.shape), list[Any]()
        for each in splits:
            if each is None:
                sbp.append(broadcast)
                continue
            from_end, length = each
            axis = piece.dim() + from_end + sum(gone > from_end for gone in removed)
            sbp.append(split(axis))
            shape[axis] = length
        return wrap(piece, shape, mesh, tuple(sbp))

    local, named = torch_internals.tree_map_only(DTensor, own, (arguments, keywords))
    results = operator(*local, **named)
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    return torch_internals.tree_map_only(Tensor, whole, results)


_Split = tuple[int, int] | None
"""An axis from the end, and its length."""


def _splits(leaders: list[Any], tensors: list[Any], along: Collection[int]) -> list[_Split]:
    """For each axis of the grid. A cut goes before a split of the batch, and an axis that is broadcast gives way."""

    def chosen(index: int) -> _Split:
        options = [
            (index in cut_axes(tensor), each.dim - tensor.dim(), tensor.shape[each.dim])
            for tensor in leaders
            if isinstance(each := tensor.placements[index], Shard)
        ]
        for _, axis, length in sorted(options, key=lambda option: not option[0]):
            if axis not in along and all(each.shape[axis] in (1, length) for each in tensors if each.dim() >= -axis):
                return axis, length
        return None

    splits = list(map(chosen, range(tensors[0].device_mesh.ndim)))
    is_lost = any(splits[index] is None and _planes(t, index) > 1 for t in tensors for index in cut_axes(t))
    return [None] if is_lost else splits


def _planes(tensor: Any, index: int) -> int:
    return int(tensor.shape[tensor.placements[index].dim])


def _sbp_of(tensor: DTensor, chosen: _Split) -> Any:
    has_it = chosen and tensor.dim() >= -chosen[0] and tensor.shape[chosen[0]] == chosen[1]
    return split(tensor.dim() + chosen[0]) if chosen and has_it else broadcast


def _own_part(tensor: DTensor, sbp: Sbp) -> Tensor:
    """Of a broadcast tensor, DTensor would make a copy in a way that the compiler cannot fuse."""
    index = next((n for n, each in enumerate(sbp) if each != tensor.placements[n] == broadcast), None)
    if index is None or not isinstance(each := sbp[index], Shard) or sbp.count(each) > 1:
        return piece_as(tensor, sbp)
    cut = Cut(tensor.device_mesh, index, each.dim)
    planes = cut.planes(tensor.shape[each.dim])[cut.me]
    return piece_as(tensor, (*sbp[:index], broadcast, *sbp[index + 1 :])).narrow(each.dim, planes.start, len(planes))


def pointwise(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    return on_own_planes(operator, arguments, keywords)


def axes_of(axes: Any, rank: int) -> list[int]:
    """From the end. None and an empty list mean all."""
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    return [axis % rank - rank for axis in listed]


def _along(name: str, removes: bool = False) -> Callable[..., Any]:
    def rule(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        given = torch_internals.named_arguments(operator, arguments, keywords)
        axes = axes_of(given.get(name), max(each.dim() for each in tensors_in(arguments, keywords)))
        return on_own_planes(operator, arguments, keywords, axes, axes if removes and not given.get("keepdim") else ())

    return rule


along_dim, reduced_along_dim, along_dims = _along("dim"), _along("dim", removes=True), _along("dims")


def _indexed(operator: Any, x: Any, axis: int, index: Any, *others: Any, **keywords: Any) -> Any:
    """An index may be shorter than its source along any axis, which is not broadcasting."""
    shapes = {(*t.shape[: axis % x.dim()], *t.shape[axis % x.dim() + 1 :]) for t in tensors_in((x, index, *others), {})}
    if len(shapes) > 1:
        raise CannotStaySplitError(f"the index of {operator.overloadpacket} covers only a part of it")
    return along_dim(operator, x, axis, index, *others, **keywords)


def _repeat(operator: Any, x: Any, times: Sequence[int]) -> Any:
    return on_own_planes(operator, (x, times), {}, [axis for axis in range(-len(times), 0) if times[axis] != 1])


def _put(fill: Any, _: Any, x: Any, indices: Sequence[Any], value: Any, accumulate: bool = False) -> Any:
    """For `x[mask] = number`."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.shape != x.shape or value.dim() or accumulate:
        raise CannotStaySplitError("an indexed assignment needs a mask of the tensor's shape, and a single number")
    return fill(x, mask, value)


def _new(operator: Any, x: Any, sizes: Sequence[int], *others: Any, **keywords: Any) -> Any:
    """The gradients of `gather` and `max` start from one with more channels, which DTensor would make whole."""
    splits = {each.dim for each in x.placements if isinstance(each, Shard)}
    if len(sizes) != x.dim() or any(sizes[axis] != x.shape[axis] for axis in splits):
        return NotImplemented
    piece = torch_internals.piece_of(x)
    own = [piece.shape[axis] if axis in splits else size for axis, size in enumerate(sizes)]
    return wrap(operator(piece, own, *others, **keywords), sizes, x.device_mesh, without_terms(x.placements))


def named_rules(rule: Callable[..., Any], names: str) -> dict[str, Callable[..., Any]]:
    return {f"aten.{name}{'' if '.' in name else '.default'}": rule for name in names.split()}


RULES = {
    **named_rules(pointwise, "_to_copy clone copy_ copy fill_.Scalar fill_.Tensor fill.Scalar fill.Tensor zero_"),
    **named_rules(pointwise, "empty_like zeros_like ones_like full_like _prelu_kernel _prelu_kernel_backward"),
    **named_rules(pointwise, "masked_fill.Scalar masked_fill.Tensor masked_fill_.Scalar masked_fill_.Tensor"),
    **named_rules(pointwise, "leaky_relu leaky_relu_ leaky_relu_backward elu elu_ elu_backward celu celu_ gelu gelu_"),
    **named_rules(pointwise, "hardtanh hardtanh_ hardtanh_backward hardswish hardswish_ hardswish_backward softplus"),
    **named_rules(
        pointwise, "hardsigmoid hardsigmoid_ hardsigmoid_backward mish mish_ mish_backward softplus_backward"
    ),
    **named_rules(
        pointwise, "threshold threshold_ log_sigmoid_forward log_sigmoid_backward silu_backward gelu_backward"
    ),
    **named_rules(pointwise, "native_dropout_backward floor_divide rsub.Scalar rsub.Tensor"),
    **named_rules(along_dim, "cat _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"),
    **named_rules(along_dim, "cumsum cumprod glu glu_backward sort topk"),
    **named_rules(_indexed, "gather scatter.src scatter.value scatter_.src scatter_.value scatter_add scatter_add_"),
    **named_rules(reduced_along_dim, "argmax argmin max.dim min.dim logsumexp prod.dim_int"),
    **named_rules(along_dims, "roll"),
    **named_rules(_repeat, "repeat"),
    **named_rules(partial(_put, torch.ops.aten.masked_fill.Tensor), "index_put"),
    **named_rules(partial(_put, torch.ops.aten.masked_fill_.Tensor), "index_put_"),
    **named_rules(_new, "new_empty new_zeros new_ones new_full"),
}
