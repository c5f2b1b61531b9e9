"""What goes wrong with records, and how it is worded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fuseline import warning
from fuseline.terminal import printable, printable_lines

_MOST_LISTED = 20


class RecordError(ValueError):
    """A file is damaged or does not fit what it is loaded into, or a state cannot be stored as asked."""

    def __init__(self, message: str) -> None:
        super().__init__(printable_lines(message))


class RecordWarning(UserWarning):
    """Something was left out or does not carry over, and the rest was saved or loaded."""


def warn(message: str) -> None:
    warning.warn(printable_lines(message), RecordWarning)


def listed(names: Iterable[str]) -> str:
    entries = list(names)
    rest = len(entries) - _MOST_LISTED
    return ", ".join(map(printable, entries[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def brief(value: object) -> str:
    """A value from a file, which may be of any length."""
    text = repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
    return text if len(text) <= 80 else text[:77] + "..."


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Starts the message of any `RecordError` with what it is about, such as the file."""
    try:
        yield
    except RecordError as error:
        error.args = (f"{printable(str(subject))}: {error}",)
        raise
