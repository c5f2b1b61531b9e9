"""The one cost function. Every choice of algorithm, tile and fusion counts its `Work` and asks `seconds`.

It is a roofline with a term for each resource. It never times anything, so plans are reproducible.
"""

from operator import mul
from typing import NamedTuple

from fuseline.ir.layout import ceil_divide
from fuseline.perf.machine import Machine

FLOAT_BYTES = 4


class Work(NamedTuple):
    """Totals over all threads."""

    multiply_adds: float = 0
    """Vector instructions in matrix products, counting the slots that a poor register tile leaves empty."""
    tile_vectors: float = 0
    """Sums that register tiles start and write out."""
    loops: float = 0
    """Short inner loops entered."""
    transform_vectors: float = 0
    """Vectors that Winograd's passes load and store."""
    pointwise_vectors: float = 0
    """Vector instructions in prologues, epilogues and sweeps."""
    gathered_numbers: float = 0
    """Numbers read or written one at a time."""
    level2_bytes: float = 0
    streamed_bytes: float = 0
    """Weights and halos that come again from beyond the second-level cache, in order and prefetched."""
    spilled_bytes: float = 0
    """Scratch memory and sums that have left the second-level cache before they are used again."""
    filter_bytes: float = 0
    """Packed weights written, or shares of their gradient read."""
    memory_bytes: float = 0


# Seconds for one unit on one thread, fitted by benchmarks/fit_costs.py on a 2.0 GHz Skylake Xeon.
UNIT_SECONDS = Work(
    multiply_adds=4.1e-10,
    tile_vectors=9.2e-10,
    loops=3.5e-09,
    transform_vectors=8.9e-10,
    pointwise_vectors=4.6e-10,
    gathered_numbers=3e-09,
    level2_bytes=3e-12,
    streamed_bytes=1.2e-11,
    spilled_bytes=3.5e-11,
    filter_bytes=5.1e-10,
    memory_bytes=1.9e-10,
)
LAUNCH_SECONDS = 1.5e-5
TASK_SECONDS = 2e-7


def seconds(work: Work, machine: Machine, tasks: int | None = None, launches: int = 1) -> float:
    """`tasks` is how many equal pieces the work comes in; None says that it divides evenly."""
    total: float = sum(map(mul, work, UNIT_SECONDS))
    if tasks is None:
        return launches * LAUNCH_SECONDS + total / machine.threads
    return launches * LAUNCH_SECONDS + (total / tasks + TASK_SECONDS) * ceil_divide(tasks, machine.threads)
