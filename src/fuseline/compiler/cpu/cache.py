"""Object code on disk. The cache only saves time: whatever goes wrong with it, the kernel is compiled anew."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(directory: Path, key: str, build: Callable[[], bytes]) -> bytes:
    """`key` must hold everything that shapes the result of `build`."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = directory / f"{name}.kernel"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _checksum(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):
        _write_atomically(path, _checksum(name, code) + code)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)
