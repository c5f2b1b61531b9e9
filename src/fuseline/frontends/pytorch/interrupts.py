"""Ctrl-C, which PyTorch's tracer would turn into a crash and its guards would lose.

Python handles signals on the main thread only. A program that handles this one itself is left to do so.
"""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

# More than any system's `struct sigaction`.
_ACTION_BYTES = 512


class _State(threading.local):
    pending = False
    interruptible = False
    watching = False
    earlier = -1
    """The descriptor that was woken by signals before ours."""


_state = _State()


def _is_pythons_to_handle() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextmanager
def held() -> Iterator[None]:
    """For a trace. The tracer's C++ calls into Python from places that cannot pass an exception on, so a
    KeyboardInterrupt there aborts the process, and with it a notebook's kernel."""
    if not _is_pythons_to_handle():
        yield
        return
    try:
        _set_python_handler(_untraced_handler())
        yield
    finally:
        _set_python_handler(signal.default_int_handler)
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


@contextmanager
def none_lost() -> Iterator[None]:
    """For a call. Dynamo's guards take an exception for a failed check, so the signal is also noted in a socket."""
    if _state.watching or not _is_pythons_to_handle():
        yield
        return
    writer = _sockets(os.getpid())[1].fileno()
    _state.watching = True
    try:
        _state.earlier = signal.set_wakeup_fd(writer)
        yield
    finally:
        _state.watching = False
        signal.set_wakeup_fd(_state.earlier)
        arrived = _take_signals(_state.earlier)
    if signal.SIGINT in arrived:
        raise KeyboardInterrupt


def none_lost_in(guards: Callable[[Any], bool], arguments: Any) -> bool:
    """`none_lost` for one check alone. If that passes it has swallowed nothing, which spares most of the work."""
    if _state.watching or threading.get_ident() != threading.main_thread().ident:
        return guards(arguments)
    writer, earlier, holds = _sockets(os.getpid())[1].fileno(), -1, False
    try:
        try:
            earlier = signal.set_wakeup_fd(writer)
            passed = guards(arguments)
        finally:
            signal.set_wakeup_fd(earlier)
        holds = passed
    finally:
        arrived = b"" if holds and earlier == -1 else _take_signals(earlier)
    if arrived and signal.SIGINT in arrived and _is_pythons_to_handle():
        raise KeyboardInterrupt
    return holds


def raise_if_lost() -> None:
    """Spares the trace that a guard has asked for only because it was interrupted."""
    if _state.watching and signal.SIGINT in _take_signals(_state.earlier):
        raise KeyboardInterrupt


@cache
def _sockets(_process: int) -> tuple[socket.socket, socket.socket]:
    """A forked child needs its own."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(False)
    return pair


def _take_signals(earlier: int) -> bytes:
    """Passes them on to whoever listened before, as an event loop does."""
    try:
        numbers = _sockets(os.getpid())[0].recv(4096)
    except BlockingIOError:
        return b""
    if earlier != -1:
        with suppress(OSError):
            _send(earlier, numbers)
    return numbers


def _send(descriptor: int, data: bytes) -> None:
    if os.name == "posix":
        os.write(descriptor, data)
    else:
        with socket.socket(fileno=socket.dup(descriptor)) as listener:
            listener.send(data)


def _set_python_handler(handler: Callable[..., Any]) -> None:
    """`signal.signal` also replaces the system's handler, which may be a library's that Python knows nothing of."""
    if os.name != "posix":
        signal.signal(signal.SIGINT, handler)
        return
    sigaction, native = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_ACTION_BYTES)
    sigaction(signal.SIGINT, None, native)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        sigaction(signal.SIGINT, native, None)


def _deliver() -> None:
    if _state.pending:
        _state.pending = False
        raise KeyboardInterrupt


def _handle(*_: Any) -> None:
    # Whoever presses it twice does not want to wait.
    _state.pending = not _state.pending and not _state.interruptible
    if not _state.pending:
        raise KeyboardInterrupt


@cache
def _untraced_handler() -> Callable[..., None]:
    """Dynamo would otherwise take the handler for a part of the model that it interrupts."""
    return torch.compiler.disable(_handle)  # type: ignore[no-any-return]
