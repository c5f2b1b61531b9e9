"""What this process has around it, found out without importing PyTorch."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

_IMPORTED_IN = os.getpid()
# Less is not worth the time that it takes to ask.
_ALWAYS_THERE_BYTES = 512 << 20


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


def require_memory(needed: int, user: str, advice: str = "run it on smaller windows or batches") -> None:
    """Against all that the machine or its container has. Past that, the system would kill the process."""
    if needed > _ALWAYS_THERE_BYTES and needed > (total := _memory_bytes()):
        raise MemoryError(
            f"{user} needs {needed / 2**30:,.1f} GiB of memory, and there are {total / 2**30:.1f} GiB; {advice}"
        )


def _memory_bytes() -> int:
    import psutil

    total, limit = psutil.virtual_memory().total + psutil.swap_memory().total, Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    return int(min(total, int(allowed)) if allowed.isdecimal() else total)
