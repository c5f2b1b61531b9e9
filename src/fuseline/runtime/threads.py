"""Who takes a run's tasks: PyTorch's threads where there are any, so that two pools never fight, and else our own."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fuseline import process
from fuseline.runtime.kernels import load_dispatcher

LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}

Dispatch = Callable[[int, int, int, list[Any]], None]
"""Takes the address of a run's first entry, the number of entries and of threads, and what must stay alive for it."""

_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
)


def best_threads(count: int) -> Dispatch:
    """For callers that owe nothing to PyTorch. GNU OpenMP's threads do not survive a fork."""
    torch = process.pytorch()
    if torch and not process.is_forked() and count <= torch.get_num_threads():
        with suppress(OSError, AttributeError):
            return pytorch_threads()
    return own_threads(os.getpid())


class _PyTorchThreads:
    """`torch_parallel_for` is in PyTorch's stable C interface, and uses whichever OpenMP it was built with."""

    def __init__(self) -> None:
        package = Path(sys.modules["torch"].__path__[0])
        self._library = ctypes.CDLL(str(find_library(package, Path(sys.prefix), sys.platform)))
        self._parallel_for = self._library.torch_parallel_for
        self._executable = load_dispatcher("lending_dispatcher")
        self._function = _SIGNATURE(self._executable.address)

    def __call__(self, first_entry: int, entries: int, threads: int, _held: list[Any]) -> None:
        if self._function(first_entry, entries, threads, self._parallel_for, 0):
            raise RuntimeError("PyTorch's thread pool failed to run a Fuseline kernel")


pytorch_threads = cache(_PyTorchThreads)


def find_library(package: Path, prefix: Path, system: str) -> Path:
    """Wheels keep PyTorch's CPU library inside the package, and conda's builds in the environment's own folders."""
    name = LIBRARY_NAMES.get(system, "libtorch_cpu.so")
    folders = (package / "lib", prefix / "Library" / "bin" if system == "win32" else prefix / "lib")
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"PyTorch's {name} is neither in {folders[0]} nor in {folders[1]}")


class _OwnThreads:
    """The caller starts on a run at once, and helpers join it when they are free. They sleep between runs.

    So nobody waits for a thread that has not begun, and several callers share the helpers.
    """

    def __init__(self, _process: int) -> None:
        self._executable = load_dispatcher("joining_dispatcher")
        self._function = _SIGNATURE(self._executable.address)
        windows = sys.platform == "win32"
        self._give_way = ctypes.CDLL("kernel32").SwitchToThread if windows else ctypes.CDLL(None).sched_yield
        self._invitations: SimpleQueue[tuple[int, int, int, int, list[Any]]] = SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def __call__(self, first_entry: int, entries: int, threads: int, held: list[Any]) -> None:
        # With fewer threads than were asked for, the others do their work.
        with suppress(RuntimeError):
            while len(self._helpers) < threads - 1:
                (helper := threading.Thread(target=self._help, name="fuseline", daemon=True)).start()
                self._helpers.append(helper)
        for slot in range(1, min(threads, 1 + len(self._helpers))):
            self._invitations.put((first_entry, entries, threads, slot, held))
        self._function(first_entry, entries, threads, self._give_way, 0)

    def _help(self) -> None:
        while True:
            first_entry, entries, threads, slot, held = self._invitations.get()
            self._function(first_entry, entries, threads, self._give_way, slot)
            del held


own_threads = cache(_OwnThreads)
"""For a process's id, since a forked child has none of its parent's helpers."""
