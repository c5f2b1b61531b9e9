"""Past these limits a file is refused, so that a small one cannot take much time or memory."""

import math
from typing import Any, TypeGuard

from fuseline.record.errors import RecordError, brief

MOST_DEPTH = 64
MOST_VALUES = 1_000_000
"""Lists, maps and what they hold, apart from tensors' elements."""
MOST_AXES = 64
UNPACKED_FLOOR_BYTES = 4 << 20
UNPACKED_RATIO = 100


class Budget:
    """Counts the values of one file as it is walked."""

    def __init__(self) -> None:
        self._left = MOST_VALUES

    def spend(self, count: int = 1, depth: int = 0) -> None:
        self._left -= count
        if self._left < 0:
            raise RecordError(f"it has more than {MOST_VALUES:,} values outside tensors, which is the limit")
        if depth > MOST_DEPTH:
            raise too_deep()


def too_deep() -> RecordError:
    return RecordError(f"it is nested more than {MOST_DEPTH} deep, which is the limit")


def check_unpacked(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > (limit := max(UNPACKED_FLOOR_BYTES, UNPACKED_RATIO * packed_bytes)):
        raise RecordError(
            f"it unpacks to more than {limit:,} bytes, the limit for a file of {packed_bytes:,}; "
            "if you trust it, unpack it yourself first"
        )


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**64


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or len(shape) > MOST_AXES or not all(map(is_count, shape)):
        raise RecordError(f"a tensor's shape must be a list of at most {MOST_AXES} sizes, and is {brief(shape)}")
    # An empty tensor takes no bytes, so nothing else bounds its other axes.
    if math.prod(max(size, 1) for size in shape) >= 2**56:
        raise RecordError(f"a tensor claims the shape {list(shape)}, which no memory could hold")
    return tuple(shape)
