"""Reuses large buffers. Writing to fresh memory costs several times as much, in page faults."""

import mmap
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from itertools import count

import numpy
import torch
from numpy.typing import NDArray

from fuseline.ir.graph import Shape

Block = NDArray[numpy.uint8]

# Below this, the system's allocator reuses memory by itself, and quicker than we can.
SMALLEST_POOLED_BYTES = 128 << 10
HUGE_PAGE_BYTES = 2 << 20
LINE_BYTES = 64


class Pool:
    """Lends blocks for as long as any tensor uses their memory.

    It holds at most one and a half times the most that was ever on loan at once.
    """

    def __init__(self) -> None:
        self._idle: list[Block] = []
        # Finalizers can run on any thread and in the middle of `_take`, so they only append here.
        self._returned: deque[Block] = deque()
        self._lock = threading.Lock()
        self._lent_bytes = self._peak_bytes = 0
        self._made = count()

    def empty(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor."""
        size = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * dtype.itemsize
        if size < SMALLEST_POOLED_BYTES:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        block = self._take(size)
        # The slice lives exactly as long as the storage, whoever holds that.
        lease = block[:size]
        weakref.finalize(lease, self._returned.append, block).atexit = False
        # A view of the byte tensor would not do: autograd forbids changing such an output in place.
        storage = torch.from_numpy(lease).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            self._collect()
            return self._lent_bytes + sum(block.size for block in self._idle)

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _take(self, size: int) -> Block:
        with self._lock:
            self._collect()
            # Of equal blocks, the one that came back last is the likeliest to be in cache.
            fitting = [(block.size, -index) for index, block in enumerate(self._idle) if size <= block.size <= 2 * size]
            if fitting:
                block = self._idle.pop(-min(fitting)[1])
            else:
                spare = max(self._peak_bytes, self._lent_bytes + size) * 3 // 2 - self._lent_bytes - size
                while sum(block.size for block in self._idle) > spare:
                    del self._idle[0]
                block = self._allocate(size)
            self._lent_bytes += block.size
            self._peak_bytes = max(self._peak_bytes, self._lent_bytes)
            return block

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._lent_bytes -= self._idle[-1].size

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


pool = Pool()
if hasattr(os, "register_at_fork"):
    # Another thread may hold the lock at the moment of a fork.
    os.register_at_fork(after_in_child=pool.reset_lock)
