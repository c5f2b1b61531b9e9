"""From a kernel description to LLVM text."""

from dataclasses import dataclass

from fuseline.codegen.cpu.attention import generate_attention, generate_attention_gradient
from fuseline.codegen.cpu.channelwise import generate_depthwise, generate_depthwise_gradient, generate_pool
from fuseline.codegen.cpu.convolution import generate_correlate, generate_gradient
from fuseline.codegen.cpu.filters import generate_pack, generate_unpack
from fuseline.codegen.cpu.planar import generate_planar
from fuseline.codegen.cpu.remap import generate_remap
from fuseline.codegen.cpu.statistics import generate_merge
from fuseline.codegen.cpu.sweep import generate_sweep
from fuseline.codegen.cpu.task import Task, module
from fuseline.ir.kernels import Attend, Correlate, CorrelateGradient, Kernel, Merge, Pack, Pool, Remap, Sweep, Unpack
from fuseline.perf.machine import Target


@dataclass(frozen=True)
class Source:
    text: str
    scratch_floats: int
    """For each thread."""


def generate(kernel: Kernel, target: Target, architecture: str) -> Source:
    task = Task(target.lanes)
    match kernel:
        case Sweep():
            generate_sweep(task, kernel)
        case Merge():
            generate_merge(task, kernel)
        case Pack():
            generate_pack(task, kernel)
        case Unpack():
            generate_unpack(task, kernel)
        case Correlate() if kernel.convolution.planar:
            generate_planar(task, kernel)
        case Correlate(weight_gradient=None):
            (generate_depthwise if kernel.convolution.channelwise else generate_correlate)(task, kernel)
        case Correlate(weight_gradient=CorrelateGradient() as part) | (CorrelateGradient() as part):
            whole = kernel if isinstance(kernel, Correlate) else None
            (generate_depthwise_gradient if part.convolution.channelwise else generate_gradient)(task, part, whole)
        case Attend():
            (generate_attention_gradient if kernel.parts else generate_attention)(task, kernel)
        case Pool():
            generate_pool(task, kernel)
        case Remap():
            generate_remap(task, kernel)
    return Source(module(task, architecture), task.scratch_floats)
