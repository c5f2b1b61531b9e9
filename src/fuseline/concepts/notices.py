"""Warnings that point at the user's line."""

import inspect
import traceback
import warnings


def warn(message: str) -> None:
    """Warns at the line that called into Fuseline, however many of its calls and PyTorch's lie between."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    ours = [module.partition(".")[0] in ("fuseline", "torch") for module in modules]
    warnings.warn(message, stacklevel=[*ours, False].index(False) + 1)
