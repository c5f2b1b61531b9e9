"""What else lives in this process, found out without importing any of it."""

import importlib.util
import os
import sys
from types import ModuleType

_IMPORTED_IN = os.getpid()


def is_forked() -> bool:
    """Since Fuseline was imported."""
    return os.getpid() != _IMPORTED_IN


def pytorch() -> ModuleType | None:
    """If somebody has imported it, and is done with that."""
    module = sys.modules.get("torch")
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


class NoPyTorchError(ModuleNotFoundError):
    """Fuseline was installed without PyTorch, and was asked for what needs it."""


def require_pytorch(user: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise NoPyTorchError(f"{user} needs PyTorch, which is not installed; run: pip install torch", name="torch")
