"""Warnings that point at the user's line."""

import os
import sys
import warnings
from pathlib import Path
from types import FrameType

_PACKAGE = f"{Path(__file__).parent}{os.sep}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into Fuseline, however many of its calls and PyTorch's lie between."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and not _is_the_users(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def _is_the_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    # A compiled model's `forward` is our code with the model's globals.
    return package not in ("fuseline", "torch", "contextlib") and not frame.f_code.co_filename.startswith(_PACKAGE)
