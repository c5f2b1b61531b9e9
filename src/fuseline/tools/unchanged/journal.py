"""A file in which each of a program's processes notes what it did, and the closing line that is made from it.

A note is one line of three fields with tabs between them: an event, a network's name and a reason.
`start_up/sitecustomize.py` writes them.
"""

import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fuseline.terminal import printable

_MOST_NAMES = 4


class Note(NamedTuple):
    event: str
    """`python` or `torch` when one has started, `compiled` or `left` of a network, or `unable` of a process."""
    name: str
    reason: str


def create() -> Path:
    """A folder that only this user can enter."""
    folder = Path(tempfile.mkdtemp(prefix="fuseline-run-")).resolve()
    (folder / "notes").touch()
    return folder


def close(folder: Path) -> None:
    """Writes the closing line, unless the journal has been discarded."""
    with suppress(OSError):
        lines = (folder / "notes").read_text("utf-8", "replace").splitlines()
        notes = [Note(*line.split("\t")) for line in lines if line.count("\t") == 2]
        print(f"{printable(closing_line(notes))}\n", end="", file=sys.stderr, flush=True)
    discard(folder)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def closing_line(notes: Sequence[Note]) -> str:
    events = {note.event for note in notes}
    compiled = Counter(note.name for note in notes if note.event == "compiled")
    left: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        if note.event == "left" and note.name not in compiled:
            left.setdefault(note.reason, []).append(note.name)
    remarks = [f"left {_listed(names)} to PyTorch ({reason})" for reason, names in left.items()]
    remarks += [note.reason for note in dict.fromkeys(notes) if note.event == "unable"]
    if compiled:
        names = [name if count == 1 else f"{name} ({count} of them)" for name, count in compiled.items()]
        return "; ".join([f"Fuseline compiled {_listed(names)}", *remarks]) + "."
    if remarks:
        why = "; ".join(remarks)
    elif "torch" in events:
        why = "the program called no network with convolutions, or only within its own torch.compile"
    elif "python" in events:
        why = "the program did not import PyTorch"
    else:
        why = "the program started no Python, or only one that ignores PYTHONPATH"
    return f"Fuseline compiled nothing: {why}."


def _listed(names: Sequence[str]) -> str:
    *first, last = (
        names if len(names) <= _MOST_NAMES + 1 else [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"]
    )
    return f"{', '.join(first)} and {last}" if first else last
