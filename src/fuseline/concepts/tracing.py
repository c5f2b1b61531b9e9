"""Keeps `torch.compile` to the conditionals, where it can gain something."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """For code that branches on values, or works through many small tables, each of which would be traced anew."""
    return cast(Function, torch.compiler.disable(function))
