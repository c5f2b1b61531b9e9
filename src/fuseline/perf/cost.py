"""The one cost function. Every choice of algorithm, tile and fusion counts its `Work` and asks `seconds`.

It never times anything, so the same profile always gives the same plan.
"""

from operator import mul

from fuseline.perf.machine import Machine
from fuseline.perf.work import Work

# Cores and tasks are never quite equal, so the last thread ends about this much of a task after the others.
LATE_SHARE = 0.1

_SHARED_TERMS = Work._fields.index("launches")

_BOUNDS = {
    "arithmetic": (
        "multiply_adds",
        "crowded_loads",
        "tile_vectors",
        "loops",
        "pointwise_vectors",
        "library_flops",
        "library_product_flops",
    ),
    "transforms": ("transform_vectors",),
    "cache": ("level2_bytes", "streamed_bytes", "spilled_bytes"),
    "memory": ("memory_bytes", "swept_bytes", "library_bytes", "fresh_bytes"),
    "reordering": ("gathered_numbers", "converted_numbers", "filter_bytes"),
    "overhead": ("tasks", "launches", "library_calls"),
}


def slowest_thread(work: Work, threads: int) -> list[float]:
    """What falls to the thread that finishes last. Launches are not shared out."""
    late = LATE_SHARE * (threads > 1 and work.tasks > 1)
    share = (-(-work.tasks // threads) + late) / work.tasks if work.tasks else 1 / threads
    return [*(amount * share for amount in work[:_SHARED_TERMS]), *work[_SHARED_TERMS:]]


def seconds(work: Work, machine: Machine) -> float:
    total: float = sum(map(mul, slowest_thread(work, machine.threads), machine.profile.unit_seconds))
    return total


def bound(work: Work, machine: Machine) -> str:
    """The resource that takes the largest part of the time."""
    terms = map(mul, slowest_thread(work, machine.threads), machine.profile.unit_seconds)
    parts = dict(zip(Work._fields, terms, strict=True))
    return max(_BOUNDS, key=lambda name: sum(parts[term] for term in _BOUNDS[name]))
