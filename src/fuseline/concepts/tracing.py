"""Keeps `torch.compile` to the conditionals, where it can gain something."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """For code that branches on values, or works through many small tables, each of which would be traced anew."""

    def call(*arguments: Any, **options: Any) -> Any:
        # Not at import, because `disable` loads the tracer, which takes seconds.
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*arguments, **options)

    # The tracer allows each code object a few variants, which all of these wrappers would otherwise have to share.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))
