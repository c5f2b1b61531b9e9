"""Warnings that point at the user's line."""

import sys
import warnings
from types import FrameType

_BETWEEN = "fuseline", "torch", "contextlib"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into Fuseline, however many of its calls and PyTorch's lie between."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
