"""Gives gradients to results that were computed outside autograd."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Again = Callable[[Iterator[Tensor]], list[Tensor]]


def with_gradients_of(again: Again, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """`again` computes the same results from the inputs in PyTorch, and is called only by backward."""
    return list(_Recomputed.apply(again, tuple(results), *inputs))  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, again: Again, results: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.again = again
        context.save_for_backward(*inputs)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            # Gradients stop at these views. At the inputs, they would fire hooks and follow one input into another.
            views = [tensor.view_as(tensor) for tensor in context.saved_tensors]
            results = context.again(iter(views))
        wanted = [view for view in views if view.requires_grad]
        if not wanted:
            # They were frozen after the answer was given.
            return (None,) * (2 + len(views))
        found = iter(
            torch.autograd.grad(results, wanted, gradients, create_graph=torch.is_grad_enabled(), allow_unused=True)
        )
        return None, None, *(next(found) if view.requires_grad else None for view in views)
