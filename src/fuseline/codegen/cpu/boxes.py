"""What a task takes: where its *box* of cells lies, and its block of channels. `ir.tiling` defines boxes and cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from fuseline.codegen.cpu.code import Index, unravel
from fuseline.codegen.cpu.statistics import Parts
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Filters, Tiled, halo_axis
from fuseline.ir.layout import ceil_divide
from fuseline.ir.terms import CHANNEL, DEPTH, Shape


@dataclass(frozen=True)
class Channels:
    """The block of channels that a task takes."""

    start: Index
    stop: Index
    block: int | None
    """What its start is a multiple of; None if it takes them all."""
    group: Index = 0
    start_in_group: Index = 0

    @property
    def count(self) -> Index:
        return self.stop - self.start

    def column_tile(self, filters: Filters, column: Index) -> Index:
        """Of the packed weights, for a column within the block."""
        return self.group * filters.tiles_per_group + (self.start_in_group + column) // filters.columns


def channel_block(task: Task, number: Index, block: int, channels: int, groups: int = 1) -> Channels:
    """`channels` is for one group, and blocks are numbered through all groups."""
    if block >= channels and groups == 1:
        return Channels(0, channels, None)
    group, within = unravel(number, [ceil_divide(channels, block)]) if groups > 1 else (0, number)
    start, stop = within * block, task.minimum((within + 1) * block, channels)
    multiple = block if groups == 1 else channels if block >= channels else gcd(block, channels)
    return Channels(group * channels + start, group * channels + stop, multiple, group, start)


@dataclass(frozen=True)
class Place:
    """Where a box lies, along batch, depth, height and width."""

    first_cells: list[Index]
    cells: list[Index]
    """Fewer than the schedule's at the far edges."""
    number: Index
    """Within its sample."""

    def tile_at(self, cell: Sequence[Index], rows: Shape) -> list[tuple[Index, int]]:
        """A register tile, as `each_tap` takes it."""
        return [(first + index, size) for first, index, size in zip(self.first_cells, cell, rows, strict=True)][1:]


def locate_box(task: Task, kernel: Tiled, number: Index) -> Place:
    box = kernel.schedule.box
    totals: list[Index] = [task.batch, *(axis.cells for axis in kernel.cuts)]
    counts = [ceil_divide(axis.cells, size) for axis, size in zip(kernel.cuts, box[1:], strict=True)]
    position = list(unravel(number, counts))
    if (along := halo_axis(kernel)) is not None:
        # The first boxes need a halo, so they go after the last, and it has the time of the others to arrive.
        position[along - CHANNEL] = (position[along - CHANNEL] + 1) % counts[along - DEPTH]
    first = [index * size for index, size in zip(position, box, strict=True)]
    cells = [
        size if size == 1 or (isinstance(total, int) and total % size == 0) else task.minimum(size, total - start)
        for size, total, start in zip(box, totals, first, strict=True)
    ]
    return Place(first, cells, number % kernel.boxes_per_sample)


def parts_of(kernel: Tiled, place: Place) -> Parts:
    return Parts(place.number, kernel.boxes_per_sample, kernel.schedule.box[0], kernel.convolution.output_channels)
