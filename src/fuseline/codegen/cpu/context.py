"""What the runtime tells generated code."""

from enum import IntEnum


class Context(IntEnum):
    """Positions in the array of 64-bit words that describes a launch. Those of a run lie one after the other."""

    NEXT_TASK = 0
    WORKING = 1
    """How many threads are in the worker."""
    # All threads write those two, so nothing that they read shares their cache line.
    STATE = 9
    WORDS = 10
    AWAITED = 11
    """So many words at the end say where the launches lie that must be done first, counted from this one."""
    WORKER = 12
    TASKS = 13
    TASKS_PER_DRAW = 14
    BATCH = 15
    SCRATCH = 16
    SCRATCH_FLOATS = 17
    ARGUMENTS = 18


class Order(IntEnum):
    """Likewise, for what the dispatcher is given."""

    FIRST = 0
    LAUNCHES = 1
    THREADS = 2
    GIVE_WAY = 3
    """A function that yields the core."""
