"""Reuses the memory of large buffers. Writing to fresh memory costs several times as much, in page faults."""

import mmap
import os
import sys
import threading
import weakref
from bisect import bisect
from collections import deque
from contextlib import suppress
from itertools import count

import numpy
from numpy.typing import NDArray

from fuseline.ir.layout import ceil_divide, round_up

Block = NDArray[numpy.uint8]
Span = tuple[int, int]
"""A start and a stop, on a line along which the regions lie `_APART`."""

# Below this, the system's allocator reuses memory by itself, and quicker than we can.
SMALLEST_POOLED_BYTES = 128 << 10
# On Linux, addresses take no memory until they are touched. They may still be limited, so regions grow from the first
# size to the second. Elsewhere a region is as large as its first buffer.
FIRST_REGION_BYTES, REGION_BYTES = 64 << 20, 1 << 30 if sys.platform == "linux" else 0
HUGE_PAGE_BYTES, PAGE_BYTES, LINE_BYTES = 2 << 20, 64 << 10, 64
# So much between neighbours starts each at another line, which keeps a kernel's streams out of each other's cache sets.
STAGGER_BYTES = 17 * LINE_BYTES
_APART = 1 << 64


class _Loan(weakref.ref[Block]):
    """Dies with the slice that was lent. Compared by identity, since arrays have no hash."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class _Region:
    def __init__(self, size: int) -> None:
        # A private mapping: a forked worker must not write into its parent's tensors.
        self._mapping = mmap.mmap(-1, size + HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
        whole = numpy.frombuffer(self._mapping, numpy.uint8)
        self._start = -whole.ctypes.data % HUGE_PAGE_BYTES
        self.memory = whole[self._start : self._start + size]
        self.touched = bytearray(ceil_divide(size, PAGE_BYTES))
        # Huge pages spare address translation.
        if sys.platform == "linux":
            with suppress(OSError):
                self._mapping.madvise(mmap.MADV_HUGEPAGE)

    def give_back(self, start: int, stop: int) -> None:
        """The whole pages between the two."""
        first, end = ceil_divide(start, PAGE_BYTES), stop // PAGE_BYTES
        if sys.platform == "linux" and first < end:
            with suppress(OSError):
                self._mapping.madvise(mmap.MADV_DONTNEED, self._start + first * PAGE_BYTES, (end - first) * PAGE_BYTES)
                self.touched[first:end] = bytes(end - first)


class Pool:
    """Lends parts of large regions for as long as any tensor uses their memory, each time the first that fits.

    Gaps merge, so a step holds little more than it needs at its peak. Where the pool would grow past one and a half
    times the most that was on loan at once, it first gives back what is idle.

    Ctrl-C can strike between any two steps. So no running total is kept, and a span leaves one collection before
    it enters the next: at worst it is in neither, until the gaps are worked out anew.
    """

    def __init__(self) -> None:
        self._regions: dict[int, _Region] = {}
        self._gaps: list[Span] = []
        self._lent: dict[_Loan, Span] = {}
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
            return self._on_loan()

    @property
    def held_bytes(self) -> int:
        """In whole pages."""
        return PAGE_BYTES * sum(region.touched.count(1) for region in list(self._regions.values()))

    def release(self) -> None:
        """Gives what is idle back to the system, and forgets how much was ever in use."""
        with self._lock:
            self._collect()
            self._trim()
            self._peak_bytes = 0

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _lend(self, size: int) -> Block | None:
        with self._lock:
            self._collect()
            if (start := self._take(length := round_up(size, LINE_BYTES) + STAGGER_BYTES)) is None:
                return None
            region, offset = self._regions[start // _APART], start % _APART
            # The slice lives exactly as long as the storage, whoever holds that.
            lease = region.memory[offset : offset + size]
            self._lent[_Loan(lease, self._returned.append)] = start, start + length
            first, end = offset // PAGE_BYTES, ceil_divide(offset + size, PAGE_BYTES)
            if region.touched.count(0, first, end):
                region.touched[first:end] = b"\1" * (end - first)
                self._peak_bytes = max(self._peak_bytes, self._on_loan())
                if self.held_bytes > self._peak_bytes * 3 // 2 + HUGE_PAGE_BYTES:
                    self._trim()
            return lease

    def _take(self, length: int) -> int | None:
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= length:
                self._gaps[index : index + 1] = [(start + length, stop)] if start + length < stop else []
                return start
        ample = max(FIRST_REGION_BYTES, 2 * sum(len(region.memory) for region in self._regions.values()))
        for size in (max(length, min(ample, REGION_BYTES)), length):
            try:
                self._regions[number := next(self._made)] = _Region(size)
            except (OSError, OverflowError):
                self._trim()
            else:
                self._gaps.append((number * _APART, number * _APART + size))
                return self._take(length)
        return None

    def _collect(self) -> None:
        gaps = self._gaps
        while self._returned:
            if span := self._lent.pop(self._returned[0], None):
                (start, stop), first = span, bisect(gaps, span)
                end = first
                if first and gaps[first - 1][1] == start:
                    start, first = gaps[first - 1][0], first - 1
                if end < len(gaps) and gaps[end][0] == stop:
                    stop, end = gaps[end][1], end + 1
                gaps[first:end] = [(start, stop)]
            self._returned.popleft()

    def _trim(self) -> None:
        self._gaps, gaps, spans = [], [], sorted(self._lent.values())
        for number, region in list(self._regions.items()):
            base, edges = number * _APART, [edge for span in spans if span[0] // _APART == number for edge in span]
            if not edges:
                del self._regions[number]
                continue
            for start, stop in zip([base, *edges[1::2]], [*edges[::2], base + len(region.memory)], strict=True):
                if start < stop:
                    region.give_back(max(0, start - base - STAGGER_BYTES), stop - base)
                    gaps.append((start, stop))
        self._gaps = gaps

    def _on_loan(self) -> int:
        return sum(stop - start - STAGGER_BYTES for start, stop in self._lent.values())


pool = Pool()
if hasattr(os, "register_at_fork"):
    # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=pool.reset_lock)
