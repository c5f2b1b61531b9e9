"""The kernel without an anchor."""

from fuseline.compiler.cpu.body import Box, emit_body
from fuseline.compiler.cpu.code import Index, dot, unravel
from fuseline.compiler.cpu.statistics import Parts
from fuseline.compiler.cpu.task import Task
from fuseline.ir.kernels import Sweep
from fuseline.ir.layout import ceil_divide, dense_strides


def generate_sweep(task: Task, kernel: Sweep) -> None:
    sizes = (kernel.box[0], kernel.channel_block, *kernel.box[1:])
    limits = (kernel.channels, *kernel.extent)
    counts = list(map(ceil_divide, limits, sizes[1:]))
    position = unravel(task.index, counts)
    starts = [index * size for index, size in zip(position, sizes, strict=True)]
    ends: tuple[Index, ...] = (task.batch, *limits)
    stops = [task.minimum(start + size, end) for start, size, end in zip(starts, sizes, ends, strict=True)]
    box = Box(starts, stops, kernel.channel_block if counts[0] > 1 else None, kernel.extent[-1] % task.lanes == 0)
    number = dot(position[2:], dense_strides(counts[1:]))
    parts = Parts(number, kernel.boxes_per_sample, kernel.box[0], kernel.channels)
    emit_body(task, kernel.body, box, kernel.vector_axis, parts=parts)
