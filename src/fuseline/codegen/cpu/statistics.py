"""Sums and moments: each box accumulates its part, and a kernel of its own merges the parts."""

from collections.abc import Callable
from dataclasses import dataclass

from fuseline.codegen.cpu.code import DOUBLE, INDEX, Index, Register, dot, unravel
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Accumulate, Merge
from fuseline.ir.layout import ceil_divide
from fuseline.ir.terms import Statistic


@dataclass(frozen=True)
class Parts:
    """Where the current box's parts go."""

    box: Index
    """The box's number within its sample."""
    boxes_per_sample: int
    samples_per_box: int
    channels: int


class Accumulator:
    """A vector of running sums. Its lanes are channels, or else all belong to one channel."""

    def __init__(
        self, task: Task, accumulation: Accumulate, first: Register, lanes_are_channels: bool, by_rows: bool
    ) -> None:
        """With `by_rows`, it sums in float32 between calls of `end_row`."""
        self.task, self.accumulation, self.lanes_are_channels = task, accumulation, lanes_are_channels
        self.wide = task.vector.of("double")
        self.sum = task.variable(self.wide, 0)
        self.squares = task.variable(self.wide, 0)
        self.row = (task.variable(task.vector, 0), task.variable(task.vector, 0)) if by_rows else None
        # Moments are taken about the box's first value, so a large mean cannot cancel the variance.
        self.pivot = first if lanes_are_channels else task.first_lane(first)

    def add(self, value: Register, mask: Register | None) -> None:
        task, centred = self.task, self.accumulation.statistic is Statistic.MOMENTS
        if centred:
            value = value - self.pivot
        if mask is not None:
            value = task.select(mask, value, 0)
        total, squares = self.row or (self.sum, self.squares)
        value = task.convert("fpext", value, total.type)
        total.set(total.get() + value)
        if centred:
            squares.set(task.multiply_add(value, value, squares.get()))

    def end_row(self) -> None:
        for narrow, wide in zip(self.row or (), (self.sum, self.squares), strict=False):
            wide.set(wide.get() + self.task.convert("fpext", narrow.get(), self.wide))
            narrow.set(0)

    def write(self, parts: Parts, sample: Index, channel: Index, count: Index, mask: Register | None) -> None:
        task, accumulation = self.task, self.accumulation
        numbers = [self._across_lanes(self.sum.get())]
        if accumulation.statistic is Statistic.MOMENTS:
            size = task.splat(_to_double(task, count))
            shift = numbers[0] / size
            mean = task.convert("fpext", self.pivot, self.wide) + shift
            numbers = [size, mean, self._across_lanes(self.squares.get()) - numbers[0] * shift]
        row = sample if accumulation.per_sample else sample // parts.samples_per_box
        first = (row * parts.boxes_per_sample + parts.box) * len(numbers) * parts.channels + channel
        for index, number in enumerate(numbers):
            address = task.offset(task.argument(accumulation.argument), first + index * parts.channels, DOUBLE)
            if self.lanes_are_channels:
                task.store(number, address, mask)
            else:
                task.store(task.assign(DOUBLE, f"extractelement {number}, i32 0"), address)

    def _across_lanes(self, sums: Register) -> Register:
        if self.lanes_are_channels:
            return sums
        task = self.task
        return task.splat(
            task.call(DOUBLE, f"llvm.vector.reduce.fadd.{sums.type.suffix}", task.constant(DOUBLE, 0), sums)
        )


def generate_merge(task: Task, kernel: Merge) -> None:
    """Lanes are groups of channels, so that without groups it reads whole vectors."""
    channels, numbers, wide = kernel.channels, kernel.statistic.partials, task.vector.of("double")
    groups = channels // kernel.group
    sample, block = unravel(task.index, [ceil_divide(groups, task.lanes)])
    first_channel = block * (task.lanes * kernel.group)
    mask = task.lanes_below(groups - block * task.lanes) if groups % task.lanes else None
    samples: Index = task.batch if kernel.over_batch else 1
    rows = (samples + (kernel.samples_per_part - 1)) // kernel.samples_per_part
    source = task.offset(
        task.argument(0), sample * kernel.boxes_per_sample * numbers * channels + first_channel, DOUBLE
    )

    def total(term: Callable[..., Register]) -> Register:
        result = task.variable(wide, 0)
        with task.loops([rows * kernel.boxes_per_sample, kernel.group]) as (part, member):
            addresses = (task.offset(source, (part * numbers + n) * channels + member, DOUBLE) for n in range(numbers))
            loaded = (task.load(wide, task.strided(address, kernel.group, DOUBLE), mask) for address in addresses)
            result.set(result.get() + term(*loaded))
        return result.get()

    count = task.splat(_to_double(task, samples * kernel.voxels * kernel.group))
    if kernel.statistic is Statistic.TOTAL:
        whole = total(lambda part: part)
        results = [whole, whole / count]
    else:
        mean = total(lambda size, centre, _: size * centre) / count
        squares = total(lambda size, centre, spread: spread + size * (centre - mean) * (centre - mean))
        results = [mean, squares / count, squares / (count - 1)]
    with task.loop(0, kernel.group) as member:
        for index, (result, strides) in enumerate(zip(results, kernel.result_strides, strict=True)):
            address = task.offset(task.argument(1 + index), dot([sample, first_channel + member], strides))
            narrow = task.convert("fptrunc", result, task.vector)
            task.store(narrow, task.strided(address, strides[1] * kernel.group or 1), mask)


def _to_double(task: Task, number: Index) -> Register:
    return task.convert("sitofp", task.coerce(INDEX, number), DOUBLE)
