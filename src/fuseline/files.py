"""Writing files so that nobody ever reads half of one."""

import os
import tempfile
from pathlib import Path

PARTIAL = ".partial"
"""The suffix of a file that is being written, or whose writer was killed."""


def write_atomically(path: Path, content: bytes) -> None:
    """The file, and its folder if that is new, are private to the user."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
