"""One line on a terminal that says what a long wait is for. Nothing is ever written to a file or a pipe."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from fuseline.terminal import printable

QUIET_SECONDS, REFRESH_SECONDS = 1.5, 0.25
# A first step is many waits, one after the other. Those with less than this between them count as one.
GAP_SECONDS = 1.0


@dataclass(eq=False)
class Wait:
    what: str


class _Line:
    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self.lock, self.is_watched = threading.Lock(), False
        self.start = self.end = -GAP_SECONDS
        self.width = 0

    def begin(self, wait: Wait) -> None:
        with self.lock:
            if not self.waits and time.monotonic() - self.end >= GAP_SECONDS:
                self.start = time.monotonic()
            self.waits.append(wait)
            if not self.is_watched:
                with suppress(RuntimeError):
                    threading.Thread(target=self._watch, name="fuseline progress", daemon=True).start()
                    self.is_watched = True

    def finish(self, wait: Wait) -> None:
        with self.lock:
            self.waits.remove(wait)
            self.end = time.monotonic()
            if not self.waits and self.width:
                self._write("")

    def _watch(self) -> None:
        while True:
            time.sleep(REFRESH_SECONDS)
            with self.lock:
                if not self.waits:
                    self.is_watched = False
                    return
                if (seconds := time.monotonic() - self.start) >= QUIET_SECONDS:
                    self._write(printable(f"Fuseline: {self.waits[-1].what} ({seconds:.0f} s)"))

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            # A line that wraps could not be taken back.
            text = text[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            sys.stderr.write(f"\r{text:{self.width}}\r")
            sys.stderr.flush()
            self.width = len(text)


_lines: dict[int, _Line] = {}
"""By process, since a forked child has neither its parent's waits nor its thread."""


@contextmanager
def waiting(what: str) -> Iterator[Wait]:
    """The innermost is shown. Its `what` may be changed meanwhile."""
    wait = Wait(what)
    if not _has_terminal():
        yield wait
        return
    (line := _lines.setdefault(os.getpid(), _Line())).begin(wait)
    try:
        yield wait
    finally:
        line.finish(wait)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _has_terminal() -> bool:
    # Loggers put objects of their own in its place, which may lack even this.
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False
