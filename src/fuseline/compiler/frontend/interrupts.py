"""Holds Ctrl-C back while PyTorch traces.

The tracer's C++ calls into Python from places that cannot pass an exception on. A KeyboardInterrupt there aborts
the process, and with it a notebook's kernel. Python handles signals on the main thread only.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fuseline import torch_internals


class _State(threading.local):
    pending = False
    interruptible = False


_state = _State()


@contextmanager
def held_while_tracing() -> Iterator[None]:
    """A program that handles the signal itself is left to do so."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _untraced_handler())
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """For our own long stretches of work within a trace."""
    try:
        _state.interruptible = True
        _deliver()
        yield
    finally:
        _state.interruptible = False


def _deliver() -> None:
    if _state.pending:
        _state.pending = False
        raise KeyboardInterrupt


def _handle(*_: Any) -> None:
    # Whoever presses it twice does not want to wait.
    _state.pending = not _state.pending and not _state.interruptible and torch_internals.this_thread_is_tracing()
    if not _state.pending:
        raise KeyboardInterrupt


@cache
def _untraced_handler() -> Callable[..., None]:
    """Dynamo would otherwise take the handler for a part of the model that it interrupts."""
    return torch.compiler.disable(_handle)  # type: ignore[no-any-return]
