"""Calls a compiled model on subclasses of a tensor, such as MONAI's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function

from fuseline.frontends.pytorch import torch_internals


def is_subclassed(value: Any) -> bool:
    """True for subclasses that only dress up a plain tensor. Those that hold their data elsewhere can be traced."""
    kind = type(value)
    if not issubclass(kind, torch.Tensor) or kind is torch.Tensor or issubclass(kind, nn.Parameter):
        return False
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def call_unwrapped(
    run: Callable[..., Any], subclassed: list[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Tracing cannot see through such tensors. Passing the model off as one operator lets their class wrap the
    results in its own way, which for MONAI's carries the metadata along."""

    def forward(*arguments: Any, **keywords: Any) -> Any:
        unwrapped = torch_internals.tree_map_only(
            is_subclassed, lambda tensor: tensor.as_subclass(torch.Tensor), (arguments, keywords)
        )
        # The class has switched its own kind's handlers off, which to Dynamo is a reason to trace again.
        with torch_internals.subclass_handlers_on():
            return run(*unwrapped)

    return handle_torch_function(forward, subclassed, *arguments, **keywords)
