"""Short-lived processes that turn LLVM text into object code side by side. llvmlite lets in one thread at a time.

They only save time: where one cannot start or dies, this process does its work.
"""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from fuseline.codegen.cpu import jit

Item = TypeVar("Item")
Result = TypeVar("Result")

# A helper takes as long to start as four kernels take to compile.
KERNELS_PER_HELPER = 16
# Writing the text is a sixth of the work, and holds Python's lock.
MOST_HELPERS = 6

_PROGRAM = """
import pickle, runpy, sys
sys.path[:], file = pickle.load(sys.stdin.buffer)
jit = runpy.run_path(file)
while True:
    text, cpu = pickle.load(sys.stdin.buffer)
    pickle.dump(jit["compile_object"](text, jit["Host"](*cpu)), sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""


class _Helper:
    """It starts when it is first needed, which with a warm cache is never."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._has_failed = False

    def assemble(self, text: str, cpu: jit.Host) -> bytes | None:
        if self._has_failed:
            return None
        try:
            requests: list[object] = [(text, tuple(cpu))]
            if self._process is None:
                # Isolated, so that it runs nothing from the working folder, and no start-up hook that might print.
                command, pipe = [sys.executable, "-I", "-S", "-c", _PROGRAM], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
                requests.insert(0, (list(map(str, sys.path)), jit.__file__))
            assert self._process.stdin and self._process.stdout
            self._process.stdin.write(b"".join(map(pickle.dumps, requests)))
            self._process.stdin.flush()
            return bytes(pickle.load(self._process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            self._has_failed = True
            return None

    def stop(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()


class _Assigned(threading.local):
    helper: _Helper | None = None


_assigned = _Assigned()


def assemble(text: str, cpu: jit.Host) -> bytes:
    """As `jit.compile_object`, in this thread's helper if it has one."""
    return (_assigned.helper and _assigned.helper.assemble(text, cpu)) or jit.compile_object(text, cpu)


def map_with_helpers(function: Callable[[Item], Result], kernels: Sequence[Item], threads: int) -> list[Result]:
    """If there are enough kernels, the function runs on several threads, each with a helper."""
    count = min(threads, MOST_HELPERS, len(kernels) // KERNELS_PER_HELPER)
    # Where Python is embedded or bundled, the executable is the application itself.
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    if count < 2 or not is_python:
        return list(map(function, kernels))
    helpers: list[_Helper] = []

    def assign() -> None:
        _assigned.helper = _Helper()
        helpers.append(_assigned.helper)

    executor = ThreadPoolExecutor(count, initializer=assign)
    try:
        return list(executor.map(function, kernels))
    finally:
        executor.shutdown(cancel_futures=True)
        for helper in helpers:
            helper.stop()
