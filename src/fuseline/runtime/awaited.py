"""Which launches of a run must wait for which."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fuseline.ir.program import LAUNCHES_IN_SIGHT, Run
from fuseline.ir.terms import Value


def awaited_launches(run: Run, slots: Sequence[Sequence[Value]]) -> list[list[int]]:
    """For each, the earlier ones that write what it touches, or read what it writes. Those out of sight are done."""
    homes: dict[Value, Hashable] = {value: number for number, values in enumerate(slots) for value in values}
    writer, readers = dict[Hashable, int](), defaultdict[Hashable, list[int]](list)
    found = []
    for index, launch in enumerate(run.launches):
        earlier = {writer[home] for value in launch.arguments if (home := homes.get(value, value)) in writer}
        for value in launch.outputs:
            earlier.update(readers.pop(homes.get(value, value), ()))
            writer[homes.get(value, value)] = index
        for value in launch.inputs:
            readers[homes.get(value, value)].append(index)
        # One without outputs updates an operand of the caller's, which may be in any other's memory. It ends its
        # program, so that nothing has to wait for it in turn.
        waits = earlier if launch.outputs else range(index)
        found.append(sorted(other for other in waits if 0 < index - other < LAUNCHES_IN_SIGHT))
    return found
