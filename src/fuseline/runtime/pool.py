"""Reuses large buffers. Writing to fresh memory costs several times as much, in page faults."""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

import numpy
from numpy.typing import NDArray

Block = NDArray[numpy.uint8]

# Below this, the system's allocator reuses memory by itself, and quicker than we can.
SMALLEST_POOLED_BYTES = 128 << 10
HUGE_PAGE_BYTES = 2 << 20
LINE_BYTES = 64


class _Loan(weakref.ref[Block]):
    """Dies with the slice that was lent. Compared by identity, since arrays have no hash."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Pool:
    """Lends blocks for as long as any tensor uses their memory.

    It holds at most one and a half times the most that was on loan at once since it was last emptied.

    Ctrl-C can strike between any two steps. So no running total is kept, and a block leaves one collection before
    it enters the next: at worst it is in neither, and goes back to the system.
    """

    def __init__(self) -> None:
        self._idle: list[Block] = []
        self._lent: dict[_Loan, Block] = {}
        # Loans can end on any thread and in the middle of `_lend`, so they only append here. That runs no Python
        # code either, in which a Ctrl-C would be swallowed.
        self._returned: deque[_Loan] = deque()
        self._lock = threading.Lock()
        self._peak_bytes = 0
        self._made = count()

    def lend(self, size: int) -> Block | None:
        """Uninitialised bytes, or None if they are too few to pool or the system has none left."""
        return self._lend(size) if size >= SMALLEST_POOLED_BYTES else None

    @property
    def lent_bytes(self) -> int:
        with self._lock:
            self._collect()
            return _total(self._lent.values())

    @property
    def held_bytes(self) -> int:
        with self._lock:
            self._collect()
            return _total(self._lent.values()) + _total(self._idle)

    def release(self) -> None:
        """Gives the idle blocks back to the system, and forgets how much was ever in use."""
        with self._lock:
            self._collect()
            self._idle.clear()
            self._peak_bytes = 0

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _lend(self, size: int) -> Block | None:
        with self._lock:
            self._collect()
            block, lent = self._reuse(size), _total(self._lent.values())
            if block is None:
                spare = max(self._peak_bytes, lent + size) * 3 // 2 - lent - size
                while _total(self._idle) > spare:
                    del self._idle[0]
                try:
                    block = self._allocate(size)
                except (OSError, OverflowError):
                    self._idle.clear()
                    return None
            # The slice lives exactly as long as the storage, whoever holds that.
            lease = block[:size]
            self._lent[_Loan(lease, self._returned.append)] = block
            self._peak_bytes = max(self._peak_bytes, lent + block.size)
            return lease

    def _reuse(self, size: int) -> Block | None:
        # Of equal blocks, the one that came back last is the likeliest to be in cache.
        sizes = list(map(len, reversed(self._idle)))
        best = size if size in sizes else min((other for other in sizes if other > size), default=3 * size)
        return self._idle.pop(-1 - sizes.index(best)) if best <= 2 * size else None

    def _collect(self) -> None:
        while self._returned:
            if (block := self._lent.pop(self._returned[0], None)) is not None:
                self._idle.append(block)
            self._returned.popleft()

    def _allocate(self, size: int) -> Block:
        # Starting each block at another line keeps the streams of one kernel out of each other's cache sets.
        stagger = next(self._made) * 17 % 64 * LINE_BYTES
        # A private mapping: a forked worker must not write into its parent's tensors.
        mapping = mmap.mmap(-1, size + stagger + 2 * HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
        memory = numpy.frombuffer(mapping, numpy.uint8)
        start = -memory.ctypes.data % HUGE_PAGE_BYTES
        # Huge pages spare address translation. A last one that would be mostly empty is not worth its memory.
        if hasattr(mmap, "MADV_HUGEPAGE") and (pages := round(size / HUGE_PAGE_BYTES)):
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, start, pages * HUGE_PAGE_BYTES)
        return memory[start + stagger : start + stagger + size]


def _total(blocks: Iterable[Block]) -> int:
    return sum(map(len, blocks))


pool = Pool()
if hasattr(os, "register_at_fork"):
    # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=pool.reset_lock)
