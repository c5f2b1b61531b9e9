"""The store of a world of one where PyTorch has no `HashStore`, as on Windows.

Its others would listen on the network, or fail in a temporary folder whose name is not ASCII.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache

from torch import distributed


class _LoneStore(distributed.Store):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        self.set(key, str(total := int(self._values.get(key, 0)) + amount))
        return total

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        if not self.check(keys):
            raise RuntimeError(f"a world of one would wait for ever for {keys}")


lone_store = cache(_LoneStore)
"""Kept, since PyTorch holds on to its native half alone."""
