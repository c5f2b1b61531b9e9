"""Names from users' files and models, made safe to print."""

import io
import sys


def printable(text: str) -> str:
    """Spells out control characters, with which a name could command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def spell_out_what_cannot_be_encoded() -> None:
    """As standard error does. Redirected output on Windows has a code page of 256 characters, and would raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
