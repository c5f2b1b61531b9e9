"""Who takes a run's tasks: PyTorch's threads where there are any, so that two pools never fight, and else our own."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fuseline import process
from fuseline.perf.machine import default_threads
from fuseline.runtime.kernels import Loaded, load_dispatcher

LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}

Dispatch = Callable[[int, int, int, list[Any]], None]
"""Takes the address of a run's first entry, the number of entries and of threads, and what must stay alive for it."""

_DISPATCHER = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def best_threads(count: int | None = None) -> tuple[int, Dispatch]:
    """So many, or else the default number.

    GNU OpenMP's threads do not survive a fork. And all of them spin, which would use up a container's quota.
    """
    torch, default = process.pytorch(), default_threads()
    count = count or default
    if torch and not process.is_forked() and count <= torch.get_num_threads() == default:
        with suppress(OSError, AttributeError):
            return count, pytorch_threads()
    return count, own_threads(os.getpid())


class _Threads:
    def __init__(self) -> None:
        windows = sys.platform == "win32"
        give_way = ctypes.CDLL("kernel32").SwitchToThread if windows else ctypes.CDLL(None).sched_yield
        self._give_way = ctypes.cast(give_way, ctypes.c_void_p).value or 0

    @cached_property
    def _dispatcher(self) -> Loaded:
        """Not before the first run, by when it has been generated among the kernels."""
        return load_dispatcher()

    def _order(self, first_entry: int, entries: int, threads: int) -> "array[int]":
        """The words of an `Order`."""
        return array("q", (first_entry, entries, threads, self._give_way))


class _PyTorchThreads(_Threads):
    """`torch_parallel_for` is in PyTorch's stable C interface, and uses whichever OpenMP it was built with."""

    def __init__(self) -> None:
        package = Path(sys.modules["torch"].__path__[0])
        self._library = ctypes.CDLL(str(find_library(package, Path(sys.prefix), sys.platform)))
        self._parallel_for = self._library.torch_parallel_for
        self._parallel_for.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
        super().__init__()

    def __call__(self, first_entry: int, entries: int, threads: int, _held: list[Any]) -> None:
        order = self._order(first_entry, entries, threads)
        if self._parallel_for(0, threads, 1, self._dispatcher.address, order.buffer_info()[0]):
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


class _OwnThreads(_Threads):
    """The caller starts on a run at once, and helpers join it when they are free. They sleep between runs.

    So nobody waits for a thread that has not begun, and several callers share the helpers.
    """

    def __init__(self, _process: int) -> None:
        super().__init__()
        self._join = _DISPATCHER(self._dispatcher.address)
        self._invitations: SimpleQueue[tuple[int, array[int], list[Any]]] = SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def __call__(self, first_entry: int, entries: int, threads: int, held: list[Any]) -> None:
        # With fewer threads than were asked for, the others do their work.
        with suppress(RuntimeError):
            while len(self._helpers) < threads - 1:
                (helper := threading.Thread(target=self._help, name="fuseline", daemon=True)).start()
                self._helpers.append(helper)
        order = self._order(first_entry, entries, threads)
        for slot in range(1, min(threads, 1 + len(self._helpers))):
            self._invitations.put((slot, order, held))
        self._join(0, 1, order.buffer_info()[0])

    def _help(self) -> None:
        while True:
            slot, order, held = self._invitations.get()
            self._join(slot, slot + 1, order.buffer_info()[0])
            del held


own_threads = cache(_OwnThreads)
"""For a process's id, since a forked child has none of its parent's helpers."""
