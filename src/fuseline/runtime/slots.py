"""Memory for the values that live and die within one run. Those that are never alive together share a slot."""

from collections.abc import Iterator, Set

from fuseline.ir.kernels import Body, Correlate, Pack, Unpack
from fuseline.ir.layout import reach
from fuseline.ir.program import LAUNCHES_IN_SIGHT, Launch, Run
from fuseline.ir.terms import Value

# Beyond so many threads, launches mostly have too few tasks for all, and should run beside their neighbours.
FEW_THREADS = 4


def assign_slots(run: Run, overwrites: bool, threads: int) -> list[list[Value]]:
    """The values of each slot, the largest first. `overwrites` lets a launch write over its own operand."""
    born = {value: index for index, launch in enumerate(run.launches) for value in launch.outputs}
    last = {value: index for index, launch in enumerate(run.launches) for value in launch.arguments}
    # To share a slot is to wait for each other. Packing may run long before its turn, and unpacking long after.
    for index, launch in enumerate(run.launches if threads > FEW_THREADS else ()):
        if isinstance(launch.kernel, Pack):
            born[launch.arguments[1]] = max(0, index - LAUNCHES_IN_SIGHT // 2)
        elif isinstance(launch.kernel, Unpack):
            last[launch.arguments[0]] = index + LAUNCHES_IN_SIGHT // 4
    # Values that each overwrite the one before, by the last of them.
    chains = {value: [value] for value in born if value not in run.kept}
    for index, launch in enumerate(run.launches if overwrites else ()):
        for dying, result in _overwritable(launch, {value for value in launch.arguments if last[value] == index}):
            if dying in chains and chains.get(result) == [result] and _size(dying) == _size(result):
                chains[result] = [*chains.pop(dying), result]
    slots: list[list[Value]] = []
    busy: list[int] = []
    for chain in sorted(chains.values(), key=lambda chain: _size(chain[0]), reverse=True):
        # A set of launches, one bit for each.
        lifetime = (2 << last[chain[-1]]) - (1 << born[chain[0]])
        free = next((index for index, taken in enumerate(busy) if not taken & lifetime), len(slots))
        if free == len(slots):
            slots.append([])
            busy.append(0)
        slots[free] += chain
        busy[free] |= lifetime
    return slots


def _overwritable(launch: Launch, dying: Set[Value]) -> Iterator[tuple[Value, Value]]:
    """An operand that an epilogue reads only where it then writes a result, as a residual block reads its shortcut."""
    kernel = launch.kernel
    if not isinstance(kernel, Correlate) or len(kernel.epilogue) > 1:
        return
    for store in kernel.epilogue[0].stores:
        for position, value in enumerate(launch.arguments):
            is_read_there = _accesses(kernel.epilogue, position) == {
                store.access._replace(argument=position, streamed=False)
            }
            if (
                value in dying
                and value not in launch.outputs
                and is_read_there
                and not _accesses(kernel.prologues, position)
            ):
                yield value, launch.arguments[store.access.argument]


def _accesses(body: Body, position: int) -> set[object]:
    return {access for segment in body for access in segment.accesses if access.argument == position}


def _size(value: Value) -> int:
    return reach(value.shape, value.strides or ()) * value.dtype.itemsize
