"""What this process has around it, found out without importing PyTorch."""

import gc
import importlib.util
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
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


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' worth of time Linux grants, rounded up, if this process's group or one above it has a limit."""
    groups, membership, shares = root / "sys/fs/cgroup", root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if os.access(membership, os.R_OK) else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only the first version of control groups names its controllers.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(name.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):
                texts = ((groups / controllers / group / file).read_text() for file in files)
                granted, period = map(int, " ".join(texts).split())
                shares.append(math.ceil(granted / period))
    return min((share for share in shares if share > 0), default=None)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A trace makes millions of objects that last, and walking them again and again is a seventh of its time."""
    young, *older = gc.get_threshold()
    try:
        gc.set_threshold(young and max(young, 50_000), *older)
        yield
    finally:
        gc.set_threshold(young, *older)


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
