"""Tells the user what runs at PyTorch's speed: in one warning for a call, and of each reason once for a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fuseline.warning import warn

_gathered: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def tell(reason: str) -> None:
    """The reason follows the word "because"."""
    if (gathered := _gathered.get()) is None:
        _warn("model", [reason])
    else:
        gathered.append(reason)


@contextmanager
def gathering(model: str, told: set[str]) -> Iterator[None]:
    """The outermost speaks for all, and adds what it has said to `told`."""
    if _gathered.get() is not None:
        yield
        return
    token = _gathered.set(gathered := list[str]())
    try:
        yield
    finally:
        _gathered.reset(token)
    if reasons := [reason for reason in dict.fromkeys(gathered) if reason not in told]:
        told.update(reasons)
        _warn(model, reasons)


def _warn(model: str, reasons: list[str]) -> None:
    warn(
        f"Fuseline leaves a part of this {model} to PyTorch, because {'; and because '.join(reasons)}. "
        "fuseline.explain shows how much."
    )
