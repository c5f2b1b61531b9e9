"""Memory for the values that live and die within one run. Those that are never alive together share a slot."""

from fuseline.ir.graph import Value
from fuseline.ir.layout import reach
from fuseline.ir.program import Run


def assign_slots(run: Run) -> list[list[Value]]:
    """The values of each slot, the largest first."""
    # A lifetime is a set of launches, one bit for each.
    born = {value: 1 << index for index, launch in enumerate(run.launches) for value in launch.outputs}
    last = {value: 1 << index for index, launch in enumerate(run.launches) for value in launch.arguments}
    slots: list[list[Value]] = []
    busy: list[int] = []
    for value in sorted((value for value in born if value not in run.kept), key=_size, reverse=True):
        lifetime = 2 * last[value] - born[value]
        free = next((index for index, taken in enumerate(busy) if not taken & lifetime), len(slots))
        if free == len(slots):
            slots.append([])
            busy.append(0)
        slots[free].append(value)
        busy[free] |= lifetime
    return slots


def _size(value: Value) -> int:
    return reach(value.shape, value.strides or ()) * value.dtype.itemsize
