"""From a kernel description to Triton source."""

from dataclasses import dataclass

from fuseline.codegen.cuda.code import Code
from fuseline.codegen.cuda.statistics import generate_merge
from fuseline.codegen.cuda.sweep import generate_sweep, tile_places
from fuseline.ir.kernels import Kernel, Merge, Sweep

# Sixteen bytes of a narrow dtype, which is the widest load.
NUMBERS_PER_THREAD, WARP_THREADS = 8, 32
MERGE_WARPS = 8


@dataclass(frozen=True)
class Source:
    text: str
    warps: int


def generate(kernel: Kernel, arguments: int) -> Source:
    code = Code(arguments)
    if isinstance(kernel, Merge):
        generate_merge(code, kernel)
        return Source(code.text, MERGE_WARPS)
    assert isinstance(kernel, Sweep), "the frontend leaves convolutions to cuDNN"
    generate_sweep(code, kernel)
    return Source(code.text, max(1, tile_places(kernel) * kernel.channel_block // (NUMBERS_PER_THREAD * WARP_THREADS)))
