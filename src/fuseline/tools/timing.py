"""Fair timing on a noisy machine."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fuseline import process

Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Yields the items while it shows progress under a description."""


def clock() -> float:
    """Seconds, read once the GPU, if one is in use, has caught up."""
    if (torch := process.pytorch()) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def race(contenders: Mapping[str, Callable[[], object]], rounds: Iterable[object]) -> dict[str, float]:
    """Each contender's median seconds. They take turns, so a slow spell of the machine hits them all."""
    for run in contenders.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in rounds:
        for name in order:
            start = clock()
            contenders[name]()
            times[name].append(clock() - start)
        order = [*order[1:], order[0]]
    return {name: statistics.median(samples) for name, samples in times.items()}


def favour_peers() -> None:
    """Flushes denormals and keeps freed memory, for the whole process. Our kernels need neither.

    Call it before PyTorch starts its threads, which inherit the floating-point mode.
    """
    if torch := process.pytorch():
        torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        library = ctypes.CDLL(None)
        library.mallopt(most_mappings, 0)
        library.mallopt(trim_threshold, -1)
