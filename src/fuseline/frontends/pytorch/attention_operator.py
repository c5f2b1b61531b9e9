"""Attention as one operator with a gradient. These definitions only run where its rule is not applied."""

from typing import Any

import torch
from torch import Tensor


def _weights(queries: Tensor, keys: Tensor, addends: list[Tensor], scale: float) -> Tensor:
    return sum(addends, queries @ keys.mT * scale).softmax(-1)


def _forward(queries: Tensor, keys: Tensor, values: Tensor, addends: list[Tensor], scale: float) -> Tensor:
    return (_weights(queries, keys, addends, scale) @ values).contiguous()


def _backward(
    gradient: Tensor, queries: Tensor, keys: Tensor, values: Tensor, addends: list[Tensor], scale: float, learning: int
) -> list[Tensor]:
    """Also the gradient of the addend `learning`, unless that is negative."""
    weights, slopes = _weights(queries, keys, addends, scale), gradient @ values.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdim=True))
    results = [slopes @ keys * scale, slopes.mT @ queries * scale, weights.mT @ gradient]
    results += [slopes.sum_to_size(addends[learning].shape)] if learning >= 0 else []
    return [result.contiguous() for result in results]


def _like_gradients(
    gradient: Tensor, queries: Tensor, keys: Tensor, values: Tensor, addends: list[Tensor], scale: float, learning: int
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (queries, keys, values, *addends[learning:][: learning >= 0])]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, addends, ctx.scale = inputs
    ctx.learning = next((index for index, addend in enumerate(addends) if addend.requires_grad), -1)
    ctx.save_for_backward(*operands, *addends)


def _differentiate(context: Any, gradient: Tensor) -> tuple[Any, ...]:
    queries, keys, values, *addends = context.saved_tensors
    results = ATTENTION_BACKWARD(gradient, queries, keys, values, addends, context.scale, context.learning)
    return *results[:3], [results[3] if index == context.learning else None for index in range(len(addends))], None


_forward_operator = torch.library.custom_op("fuseline::attention", _forward, mutates_args=())
_forward_operator.register_fake(lambda queries, _, values, *__: values.new_empty(*queries.shape[:-1], values.shape[-1]))
_forward_operator.register_autograd(_differentiate, setup_context=_remember)
_backward_operator = torch.library.custom_op("fuseline::attention_backward", _backward, mutates_args=())
_backward_operator.register_fake(_like_gradients)
ATTENTION, ATTENTION_BACKWARD = torch.ops.fuseline.attention.default, torch.ops.fuseline.attention_backward.default
