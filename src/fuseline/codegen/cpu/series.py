"""Neighbouring segments that do the same to different tensors, as one loop.

A DenseNet concatenates dozens of equal pieces. Code for each would take LLVM minutes.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from math import gcd

from fuseline.codegen.cpu.code import Index, Register
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import ANCHOR, Access, Body, Load, Segment


@dataclass(frozen=True)
class Member:
    """The segment that the loop is at. The first one's accesses stand for its own."""

    start: Index
    stop: Index
    places: dict[Access, tuple[Register, Index]]
    """The tensor and the offset of each access to memory."""


class Series:
    def __init__(self, segments: list[Segment]) -> None:
        self.first, self._segments = segments[0], segments
        self.grain = gcd(*(segment.start for segment in segments))
        """Every segment starts at a multiple of it."""
        alike = zip(*(segment.accesses for segment in segments), strict=True)
        self._alike = {accesses[0]: accesses for accesses in alike if accesses[0].argument != ANCHOR}

    def __len__(self) -> int:
        return len(self._segments)

    def offsets(self, access: Access) -> list[int]:
        return [each.offset for each in self._alike.get(access, [access])]

    @contextmanager
    def each(self, task: Task) -> Iterator[Member]:
        with task.loop(0, len(self)) as index:
            places = {
                first: (
                    task.argument(task.pick([a.argument for a in alike], index)),
                    task.pick(self.offsets(first), index),
                )
                for first, alike in self._alike.items()
            }
            shift = index * (self.first.stop - self.first.start)
            yield Member(shift + self.first.start, shift + self.first.stop, places)


def series_of(body: Body) -> list[Series]:
    return [Series(list(segments)) for _, segments in groupby(body, _form)]


def _form(segment: Segment) -> Hashable:
    """All but where it starts and which memory it addresses."""
    numbers = {access: number for number, access in enumerate(dict.fromkeys(segment.accesses))}
    return (
        segment.stop - segment.start,
        tuple(numbers[step.access] if isinstance(step, Load) else step for step in segment.steps),
        tuple((store.step, numbers[store.access]) for store in segment.stores),
        tuple(access._replace(argument=access.argument == ANCHOR, offset=0) for access in numbers),
        segment.accumulations,
        segment.span,
    )
