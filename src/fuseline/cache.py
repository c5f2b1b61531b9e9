"""Plans, schedules and code on disk. The cache only saves time: whatever goes wrong with it, they are made anew."""

import io
import os
import pickle
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from xxhash import xxh3_128

from fuseline.settings import read_settings
from fuseline.version import VERSION
from fuseline.warning import warn

Result = TypeVar("Result")

MOST_BYTES = 256 << 20
# Listing the folder is too slow for every write. A process does so before its first, and again whenever it has
# used up the room that it made then, which is this share of the limit.
ROOM = 1 / 16
# No live writer takes this long.
ABANDONED_SECONDS = 3600

_SUFFIX = ".kernel"
_DIGEST_BYTES = xxh3_128().digest_size
_room_left: dict[Path, int] = {}


def _digest_of_sources() -> bytes:
    """Installs from a repository share a version, though their generators differ."""
    digest = xxh3_128()
    for stage in ("ir", "perf", "plan", "codegen", "frontends", "scans"):
        for folder, _, names in sorted(os.walk(Path(__file__).parent / stage)):
            for name in sorted(name for name in names if name.endswith(".py")):
                with io.FileIO(f"{folder}/{name}") as file:
                    digest.update(file.readall())
    return digest.digest()


# Taken on import, as the files may be replaced while this process runs.
_SOURCES = _digest_of_sources()


def remembered(key: object, build: Callable[[], Result]) -> Result:
    """For a result of our planning or code generation, which `key` settles. Both must be plain data."""
    result: Result = pickle.loads(cached(_directory(), _name(key), lambda: pickle.dumps(build())))
    return result


def recalled(key: object) -> Any:
    """What `remembered` has kept, or None."""
    entry = None if _is_open_to_others(directory := _directory()) else _read(_path(directory, _name(key)))
    return entry and pickle.loads(entry)


def _directory() -> Path:
    return read_settings().cache_directory / "kernels"


def _name(key: object) -> str:
    pickler = pickle.Pickler(description := io.BytesIO())
    # Without its memo, equal keys give equal bytes, whichever of their parts are one object.
    pickler.fast = True
    pickler.dump((VERSION, _SOURCES, key))
    return xxh3_128(description.getvalue()).hexdigest()


def _path(directory: Path, key: str) -> Path:
    return directory / (xxh3_128(key.encode()).hexdigest() + _SUFFIX)


def cached(directory: Path, key: str, build: Callable[[], bytes]) -> bytes:
    """`key` must hold everything that shapes the result of `build`."""
    if _is_open_to_others(directory):
        _warn_of_open_folder(directory)
        return build()
    path = _path(directory, key)
    if (code := _read(path)) is None:
        code = build()
        # One entry must not push out all others.
        if len(code) <= MOST_BYTES // 2:
            with suppress(OSError):
                _write(path, _checksum(path.stem, code) + code)
    return code


def _is_open_to_others(directory: Path) -> bool:
    try:
        return not _is_private(directory.stat())
    except OSError:
        return False


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write an entry can run code in this process. A checksum only guards against accidents."""
    if not hasattr(os, "geteuid"):  # Windows keeps a user's folders private by access lists, which `stat` omits.
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _warn_of_open_folder(directory: Path) -> None:
    warn(
        f"Fuseline does not use its code cache, because other users can write to {directory}. "
        "Delete that folder, or set FUSELINE_CACHE to one of your own."
    )


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # Asked of the open file, since the folder could have been swapped after it was checked.
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if checksum != _checksum(path.stem, code):
        return None
    # Many file systems do not record reads.
    with suppress(OSError):
        os.utime(path)
    return code


def _write(path: Path, entry: bytes) -> None:
    # A warm start writes nothing, and is spared this import.
    from fuseline.files import write_atomically

    left = _room_left.get(path.parent, 0)
    if left < len(entry):
        left = max(int(MOST_BYTES * ROOM), len(entry))
        _trim(path.parent, MOST_BYTES - left)
    _room_left[path.parent] = left - len(entry)
    write_atomically(path, entry)


def _trim(directory: Path, kept_bytes: int) -> None:
    """Takes no lock: any file may vanish meanwhile, and a process that loses an entry builds it again."""
    from fuseline.files import PARTIAL

    entries = []
    for path in directory.glob("*"):
        with suppress(OSError):
            status = path.stat()
            if path.suffix == _SUFFIX:
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == PARTIAL and time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        kept_bytes -= size
        if kept_bytes < 0:
            with suppress(OSError):
                path.unlink()


def _checksum(name: str, code: bytes) -> bytes:
    return xxh3_128(name.encode() + code).digest()
