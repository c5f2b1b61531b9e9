"""Losses. DTensor takes the mean of the ranks' own means, which is wrong unless all count the same samples."""

from functools import partial
from typing import Any

from torch import Tensor

from fuseline.distributed.collectives import merge_sums
from fuseline.distributed.samplewise import Roles, localized, on_each_sample
from fuseline.frontends.pytorch.torch_internals import MEAN, NO_REDUCTION, SUM


def _likelihood(operator: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> tuple[Any, Any]:
    if x.dim() == 1:
        return _likelihood(operator, x[None], target.reshape(1), weight, reduction or SUM, ignored)
    batch, local = localized(Roles(shared=(2,)), (x, target, weight))
    loss, total = operator(*local, SUM if reduction == MEAN else reduction, ignored)
    if reduction == NO_REDUCTION:
        return batch.from_samples(loss), batch.from_copy(total)
    loss, total = merge_sums(loss, total, batch.ranks)
    return batch.from_copy(loss / total if reduction == MEAN else loss), batch.from_copy(total)


def _likelihood_backward(
    operator: Any, gradient: Any, x: Any, target: Any, weight: Any, reduction: int, *rest: Any
) -> Any:
    if x.dim() == 1:
        return _likelihood_backward(operator, gradient, x[None], target.reshape(1), weight, reduction or SUM, *rest)[0]
    roles = Roles(shared=(3, 6) if reduction == NO_REDUCTION else (0, 3, 6))
    return on_each_sample(roles, operator, gradient, x, target, weight, reduction, *rest)


def _unreduced(place: int, arguments: tuple[Any, ...], like: Tensor) -> tuple[list[Any], int]:
    """The arguments, with each tensor in the shape of `like` and no reduction, and the reduction that was asked for."""
    given = [*arguments, *[None] * (place + 1 - len(arguments))]
    reduction = arguments[place] if place < len(arguments) else MEAN
    given[place] = NO_REDUCTION
    return [each.expand(like.shape or (1,)) if isinstance(each, Tensor) else each for each in given], reduction


def _elementwise(place: int, operator: Any, *arguments: Any) -> Any:
    unreduced, reduction = _unreduced(place, arguments, x := arguments[0])
    losses = on_each_sample(Roles(first_cut_axis=1), operator, *unreduced)
    if reduction == NO_REDUCTION:
        return losses if x.dim() else losses.sum()
    return losses.sum() / (x.numel() if reduction == MEAN else 1)


def _elementwise_backward(place: int, operator: Any, *arguments: Any) -> Any:
    (gradient, *others), reduction = _unreduced(place, arguments, x := arguments[1])
    result = on_each_sample(Roles(first_cut_axis=1), operator, gradient, *others) / (
        x.numel() if reduction == MEAN else 1
    )
    return result if x.dim() else result.sum()


_REDUCTION_AT = {"mse_loss": 2, "smooth_l1_loss": 2, "huber_loss": 2, "soft_margin_loss": 2, "binary_cross_entropy": 3}
RULES: dict[str, Any] = {
    **{f"aten.nll_loss{axes}_forward.default": _likelihood for axes in ("", "2d")},
    **{f"aten.nll_loss{axes}_backward.default": _likelihood_backward for axes in ("", "2d")},
    **{f"aten.{name}.default": partial(_elementwise, place) for name, place in _REDUCTION_AT.items()},
    **{f"aten.{name}_backward.default": partial(_elementwise_backward, at + 1) for name, at in _REDUCTION_AT.items()},
    "aten.binary_cross_entropy_with_logits.default": partial(_elementwise, 4),
}
