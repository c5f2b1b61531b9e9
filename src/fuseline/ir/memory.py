"""How much memory a program needs."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fuseline.ir.program import Fallback, Instruction
from fuseline.ir.terms import Value


def peak_bytes(instructions: Sequence[Instruction]) -> int:
    """The most that the tensors made by these instructions hold at once. What none of them reads is a result."""
    owners: dict[Value, Value] = {}
    last_read: dict[Value, int] = {}
    for index, instruction in enumerate(instructions):
        sources = [owners.get(value, value) for value in instruction.inputs]
        if isinstance(instruction, Fallback) and instruction.operation.is_view:
            owners.update(dict.fromkeys(instruction.outputs, sources[0]))
            # Unless something reads the view, it is a result, and keeps its owner alive.
            last_read.pop(sources[0], None)
        else:
            last_read.update(dict.fromkeys(sources, index))
    released = Counter[int]()
    peak = live = 0
    for index, instruction in enumerate(instructions):
        for value in (value for value in instruction.outputs if value not in owners):
            live += (size := total_bytes([value]))
            released[last_read.get(value, -1)] += size
        peak = max(peak, live)
        live -= released[index]
    return peak


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.elements * value.dtype.itemsize for value in values)
