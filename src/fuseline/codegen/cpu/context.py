"""What the runtime tells a kernel."""

from enum import IntEnum


class Context(IntEnum):
    """Positions in the array of 64-bit words that describes a launch. Those of a run lie one after the other."""

    NEXT_TASK = 0
    WORDS = 1
    WORKER = 2
    WORKING = 3
    """How many of our own threads are in the worker."""
    # All threads write the counter, so nothing that they read shares its cache line.
    TASKS = 8
    TASKS_PER_DRAW = 9
    BATCH = 10
    SCRATCH = 11
    SCRATCH_FLOATS = 12
    ARGUMENTS = 13
