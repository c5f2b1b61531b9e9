"""Writing files so that nobody ever reads half of one."""

import ctypes
import locale
import os
import platform
import re
import secrets
import stat
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"
"""The suffix of a file that is being written, or whose writer was killed."""
CAN_REPLACE_OPEN_FILES = sys.platform != "win32"
_LOCALE_PER_THREAD = 1
_STALE_SECONDS = 3600
"""A file that nobody has written to for so long is abandoned, even if its writer's lock could not be seen from here."""
# The mark tells ours from other programs' files. Earlier releases did not write it.
_PARTIAL_NAME = re.compile(
    rf"\.(?P<name>.+)\.(?:fuseline-(?P<host>[0-9a-f]{{8}})-)?[0-9a-f]{{16}}{re.escape(PARTIAL)}", re.DOTALL
)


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
    name, host = path.name[:48], f"{zlib.crc32(os.fsencode(platform.node())):08x}"
    _remove_abandoned(path.parent, name, host)
    temporary = path.with_name(f".{name}.fuseline-{host}-{secrets.token_hex(8)}{PARTIAL}")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
    with ExitStack() as after_renaming, _renamed_when_complete(descriptor, temporary, path) as file:
        with suppress(OSError):
            _claim(descriptor, after_renaming, to_write=True)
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
def native_folder() -> Iterator[Path]:
    """A temporary folder for a C library that is given names in UTF-8, which Windows would read in its code page."""
    with ExitStack() as stack:
        if sys.platform == "win32":
            # For this thread alone.
            set_scope = ctypes.CDLL("ucrtbase")._configthreadlocale
            stack.callback(set_scope, set_scope(_LOCALE_PER_THREAD))
            stack.callback(locale.setlocale, locale.LC_CTYPE, locale.setlocale(locale.LC_CTYPE))
            locale.setlocale(locale.LC_CTYPE, ".UTF8")
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fuseline")))


@contextmanager
def _renamed_when_complete(descriptor: int, temporary: str | Path, path: Path) -> Iterator[BinaryIO]:
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _claim(descriptor: int, until: ExitStack, to_write: bool) -> None:
    """Locks a file, or raises if a writer has. Windows needs no lock, as it will not remove an open file."""
    if sys.platform != "win32":
        import fcntl

        until.callback(os.close, holder := os.dup(descriptor))
        # NFS gives an exclusive lock only on a file that is open for writing.
        fcntl.flock(holder, (fcntl.LOCK_EX if to_write else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path, name: str, host: str) -> None:
    """Without this, a job that is often killed while it saves would fill the disk, under whichever names it saves."""
    for partial in folder.glob(f".*{PARTIAL}"):
        parts = _PARTIAL_NAME.fullmatch(partial.name)
        if not parts or (parts["host"] is None and parts["name"] != name):
            continue
        with suppress(OSError), ExitStack() as stack:
            status = partial.lstat()
            # A free lock proves nothing where hosts do not share their locks, nor before the first write, which
            # follows the lock. On Windows, nothing guards a file between its closing and its renaming.
            lock_tells = parts["host"] in (host, None) and status.st_size and sys.platform != "win32"
            if stat.S_ISREG(status.st_mode) and (lock_tells or time.time() - status.st_mtime > _STALE_SECONDS):
                with partial.open("rb") as file:
                    _claim(file.fileno(), stack, to_write=False)
                partial.unlink()
