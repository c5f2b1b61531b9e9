"""The work of a kernel that resamples or reduces across channels, and the box that makes it least."""

from dataclasses import replace
from math import prod

from fuseline.ir.kernels import Remap
from fuseline.ir.layout import ceil_divide, round_up
from fuseline.ir.maps import source_ranges
from fuseline.ir.terms import ReduceChannels
from fuseline.perf.census import BODY_INSTRUCTIONS, overflow
from fuseline.perf.cost import seconds
from fuseline.perf.machine import Machine
from fuseline.perf.work import FLOAT_BYTES, Work

# Vectors of channels whose sums a resampling keeps in registers.
MOST_VECTORS = 8


def remap_work(kernel: Remap, batch: int, machine: Machine) -> Work:
    lanes, blocks = machine.target.lanes, ceil_divide(kernel.channels, kernel.channel_block)
    staged, largest, entries = [], [], []
    for matrix, length, size in zip(kernel.maps, kernel.extent, kernel.box, strict=True):
        spans = [high - low for low, high in source_ranges(matrix, size)] if matrix else []
        staged.append(sum(spans) if matrix else length)
        largest.append(max(spans, default=size))
        entries.append(len(matrix.sources) if matrix else length)
    vectors, outputs = batch * ceil_divide(kernel.channels, lanes), prod(kernel.extent)
    rows, pieces = prod(kernel.extent[:-1]), ceil_divide(kernel.extent[-1], kernel.box[-1])
    moved = (prod(staged) + outputs) * vectors
    scratch = FLOAT_BYTES * (prod(largest) + prod(kernel.box)) * round_up(kernel.channel_block, lanes)
    written = FLOAT_BYTES * lanes * moved
    spilled = 2 * written * overflow(2 * scratch, machine.level2_bytes) * max(1, scratch / machine.level3_bytes)
    return Work(
        multiply_adds=2 * vectors * (prod(entries[:-1]) * staged[-1] + rows * entries[-1]),
        loops=batch * blocks * (outputs + 3 * pieces * (prod(entries[:-1]) + prod(staged[:-1]))),
        pointwise_vectors=moved * BODY_INSTRUCTIONS,
        level2_bytes=2 * written * overflow(scratch, machine.level1_bytes),
        spilled_bytes=spilled,
        memory_bytes=FLOAT_BYTES * batch * kernel.channels * (prod(staged) + outputs),
        tasks=kernel.tasks(batch),
        launches=1,
    )


def choose_remap_box(kernel: Remap, batch: int, machine: Machine) -> Remap:
    """Starts from the whole field, and halves whichever axis costs least until one voxel is left."""
    block = round_up(kernel.channels, machine.target.lanes)
    if not isinstance(kernel.operation, ReduceChannels):
        block = min(block, MOST_VECTORS * machine.target.lanes)

    def cost(candidate: Remap) -> float:
        return seconds(remap_work(candidate, batch, machine), machine)

    path = [replace(kernel, box=kernel.extent, channel_block=block)]
    while max(box := path[-1].box) > 1:
        halved = ((*box[:axis], ceil_divide(size, 2), *box[axis + 1 :]) for axis, size in enumerate(box) if size > 1)
        path.append(min((replace(path[-1], box=smaller) for smaller in halved), key=cost))
    return min(path, key=cost)
