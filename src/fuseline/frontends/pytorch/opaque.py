"""Operators of ours that a tracer keeps whole, and that have no gradient."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """`shapes` makes empty results from the same arguments. `custom_op` would add 0.1 ms of Python to each call."""

    def define(function: Function) -> Function:
        name = f"fuseline::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, shapes)
        operator: Function = getattr(torch.ops.fuseline, function.__name__).default
        return operator

    return define
