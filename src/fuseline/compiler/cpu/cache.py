"""Object code on disk. The cache only saves time: whatever goes wrong with it, the kernel is compiled anew."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fuseline.files import write_atomically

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
        write_atomically(path, _checksum(name, code) + code)
    return code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
