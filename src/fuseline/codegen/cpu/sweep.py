"""The kernel without an anchor."""

from fuseline.codegen.cpu.body import Box, emit_body
from fuseline.codegen.cpu.code import Index, dot, unravel
from fuseline.codegen.cpu.statistics import Parts
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Sweep
from fuseline.ir.layout import ceil_divide, dense_strides
from fuseline.ir.terms import CHANNEL

# One core's bandwidth is limited by how many lines it has in flight. On a Skylake Xeon, prefetching took a
# quarter off the fused batch norm, and walking four places at once a further twentieth.
FLOATS_AHEAD = 256
STREAMS = 4
SHORTEST_STREAM = 1 << 13


def generate_sweep(task: Task, kernel: Sweep) -> None:
    sizes = (kernel.box[0], kernel.channel_block, *kernel.box[1:])
    limits = (kernel.channels, *kernel.extent)
    counts = list(map(ceil_divide, limits, sizes[1:]))
    position = unravel(task.index, counts)
    starts = [index * size for index, size in zip(position, sizes, strict=True)]
    ends: tuple[Index, ...] = (task.batch, *limits)
    stops = [task.minimum(start + size, end) for start, size, end in zip(starts, sizes, ends, strict=True)]
    voxel_floats = kernel.channels if kernel.vector_axis == CHANNEL else 1
    box = Box(
        starts,
        stops,
        channel_block=kernel.channel_block if counts[0] > 1 else None,
        whole_vectors=kernel.extent[-1] % task.lanes == 0,
        ahead=(0, 0, 0, 0, ceil_divide(FLOATS_AHEAD, voxel_floats)),
        streams=max(1, min(STREAMS, kernel.box[-1] * voxel_floats // SHORTEST_STREAM)),
    )
    number = dot(position[2:], dense_strides(counts[1:]))
    parts = Parts(number, kernel.boxes_per_sample, kernel.box[0], kernel.channels)
    emit_body(task, kernel.body, box, kernel.vector_axis, parts=parts)
