"""Gives back the memory that Fuseline keeps only to save time."""

import gc
import sys

from fuseline.ir import tiling
from fuseline.perf import schedule
from fuseline.runtime.kernels import compiled_kernel
from fuseline.runtime.pool import pool


def empty_cache() -> None:
    """Returns idle buffers to the system, and drops the plans and kernels that no compiled model holds.

    Tensors and compiled models stay as they are, and so does the code cache on disk. The next call is slower,
    as it touches fresh memory.
    """
    compiled_kernel.cache_clear()
    for module in filter(None, (sys.modules.get("fuseline.nn.batch_norm_kernels"), schedule, tiling)):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    # The first round frees dead models, which only then let go of their traces. Those are cycles too.
    gc.collect()
    gc.collect()
    pool.release()
