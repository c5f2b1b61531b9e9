"""Writing files so that nobody ever reads half of one."""

import glob
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
"""The suffix of a file that is being written, or whose writer was killed."""


def write_atomically(path: Path, content: bytes) -> None:
    """For what can be made again, so it is not synced. The file, and its folder if that is new, are private."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _renamed_when_complete(*tempfile.mkstemp(dir=path.parent, suffix=PARTIAL), path) as file:
        file.write(content)


@contextmanager
def replace_durably(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is complete and on the disk.

    As with `open`, a link is followed and an existing file keeps its permissions.
    """
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file; name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Cut short, to leave room for the rest within the system's limit on names.
    prefix = f".{path.name[:48]}."
    _remove_abandoned(path.parent, prefix)
    temporary = path.with_name(prefix + secrets.token_hex(8) + PARTIAL)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
    with ExitStack() as after_renaming, _renamed_when_complete(descriptor, temporary, path) as file:
        with suppress(OSError):
            _claim(descriptor, after_renaming)
        with suppress(OSError):
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        yield file
        file.flush()
        os.fsync(descriptor)
    # The new name is durable only once its folder is. Windows and some network file systems cannot sync one.
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        os.fsync(folder)


@contextmanager
def _renamed_when_complete(descriptor: int, temporary: str | Path, path: Path) -> Iterator[BinaryIO]:
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _claim(descriptor: int, until: ExitStack) -> None:
    """Locks a file, or raises if another has. Windows needs no lock, as it will not remove an open file."""
    if sys.platform != "win32":
        import fcntl

        until.callback(os.close, holder := os.dup(descriptor))
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Without this, a job that is often killed while it saves would fill the disk."""
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}{PARTIAL}"):
        with suppress(OSError), ExitStack() as stack:
            # A writer locks before it writes, so an empty file may be one that is about to be locked.
            if partial.stat().st_size:
                with partial.open("rb") as file:
                    _claim(file.fileno(), stack)
                partial.unlink()
