"""Fetches what the next bodies will touch, a few lines at a time, while a matrix product keeps the core busy.

A box's phases follow each other, so without this the memory would idle during the product, and the arithmetic
units during the bodies. On a Zen 3 it takes a sixth off the gradients of large layers with one tap.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from fuseline.codegen.cpu.body import Box
from fuseline.codegen.cpu.code import INDEX, POINTER, Index, Register, dot
from fuseline.codegen.cpu.series import Member, Series, series_of
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import ANCHOR, Access, Body, Tiled
from fuseline.ir.layout import LINE_FLOATS, ceil_divide
from fuseline.ir.terms import CHANNEL, WIDTH, Shape

# More at once would fill the queue of outstanding misses, and stall the product.
MOST_LINES = 8
CELLS_PER_TURN = 8


@dataclass(frozen=True)
class Upcoming:
    body: Body
    box: Box
    largest: Shape
    """What the box's sizes can be at most."""
    wanted: Register | None = None


class Lookahead:
    """A queue of addresses in scratch memory."""

    def __init__(self, task: Task, kernel: Tiled, upcoming: Sequence[Upcoming], turns: int) -> None:
        """`turns` says how often a full box of a direct convolution calls `take_turn`."""
        self.task = task
        # Winograd's products wait for the second-level cache as it is, and lose about what the bodies gain.
        upcoming = upcoming if max(kernel.schedule.tile) == 1 else ()
        streams = [
            _Stream(each, series, access)
            for each in upcoming
            if not any(each.box.grids)
            for series in series_of(each.body)
            for access in dict.fromkeys(series.first.accesses)
            if _is_worth_fetching(access) and not series.first.is_halo
        ]
        lines = sum(stream.most_entries(LINE_FLOATS) for stream in streams)
        self._lines = min(MOST_LINES, ceil_divide(lines, turns))
        if not self._lines:
            return
        floats = self._lines * LINE_FLOATS
        self._queue = task.reserve(2 * (1 + sum(stream.most_entries(floats) for stream in streams)))
        self._next, self._count = task.variable(INDEX, 0), task.variable(INDEX, 0)
        for stream in streams:
            with stream.series.each(task) as member:
                self._enqueue(stream, member, floats)

    def take_turn(self) -> None:
        if not self._lines:
            return
        task, index = self.task, self._next.get()
        with task.when(index < self._count.get()):
            address = task.load(POINTER, task.offset(self._queue, index, POINTER))
            for line in range(self._lines):
                task.prefetch(task.offset(address, line * LINE_FLOATS), level=2)
            self._next.set(index + 1)

    @contextmanager
    def along_row(self, start: Index, stop: Index) -> Iterator[Index]:
        """Loops over cells. All rows of a box together take `turns_in` it."""
        task = self.task
        with task.loop(start, stop, CELLS_PER_TURN) as first:
            self.take_turn()
            with task.loop(first, task.minimum(first + CELLS_PER_TURN, stop)) as cell:
                yield cell

    def _enqueue(self, stream: "_Stream", member: Member, floats: int) -> None:
        task, box, access = self.task, stream.upcoming.box, stream.access
        starts, stops = list(box.starts), list(box.stops)
        starts[CHANNEL] = task.maximum(starts[CHANNEL], member.start) - member.start
        stops[CHANNEL] = task.minimum(stops[CHANNEL], member.stop) - member.start
        sizes: list[Index] = [stop - start for start, stop in zip(starts, stops, strict=True)]
        if stream.upcoming.wanted is not None:
            sizes[0] = task.select(stream.upcoming.wanted, task.coerce(INDEX, sizes[0]), 0)
        if stream.has_dense_rows:
            sizes[CHANNEL], sizes[WIDTH] = sizes[WIDTH] * access.strides[WIDTH], 1
        tensor, offset = member.places[access]
        corner = task.offset(tensor, dot(starts, access.strides) + offset)
        with task.loops([sizes[0], *sizes[2:], sizes[CHANNEL]], [1, 1, 1, 1, floats]) as (sample, *voxel, channel):
            address = task.offset(corner, dot([sample, channel, *voxel], access.strides))
            task.store(address, task.offset(self._queue, self._count.get(), POINTER))
            self._count.set(self._count.get() + 1)


@dataclass(frozen=True)
class _Stream:
    upcoming: Upcoming
    series: Series
    access: Access

    @property
    def has_dense_rows(self) -> bool:
        whole = self.upcoming.box.channel_block is None
        return whole and self.access.strides[WIDTH] == self.series.first.stop - self.series.first.start

    def most_entries(self, floats: int) -> int:
        samples, channels, *extent = self.upcoming.largest
        channels = min(channels, self.series.first.stop - self.series.first.start)
        if self.has_dense_rows:
            channels, extent[-1] = channels * extent[-1], 1
        return len(self.series) * samples * prod(extent) * ceil_divide(channels, floats)


def turns_in(box: Shape) -> int:
    return prod(box[:-1]) * ceil_divide(box[-1], CELLS_PER_TURN)


def _is_worth_fetching(access: Access) -> bool:
    in_memory = access.argument != ANCHOR and not (access.packed or access.streamed or access.half)
    return in_memory and access.strides[CHANNEL] == 1 and access.strides[WIDTH] > 0
