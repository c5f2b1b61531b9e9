"""How much of a model reaches our kernels."""

import statistics
from collections import Counter
from collections.abc import Iterable

from fuseline.ir.kernels import Correlate
from fuseline.ir.program import Fallback, Launch
from fuseline.runtime.runner import Event

_CONVOLUTIONS = ("aten.convolution", "aten._convolution", "Conv", "ConvTranspose")


def convolutions_in(events: Iterable[Event]) -> tuple[int, int]:
    """Those of a forward pass that a program ran or fell back on, and then ours. A linear layer is none."""
    named = [
        event.instruction
        for event in events
        if event.instruction.origins and event.instruction.origins[0].operator in _CONVOLUTIONS
    ]
    kernels = [each.kernel for each in named if isinstance(each, Launch) and not each.backward]
    ours = sum(1 + bool(kernel.expansion) for kernel in kernels if isinstance(kernel, Correlate))
    return ours + sum(not isinstance(each, Launch) for each in named), ours


def fallbacks_in(events: Iterable[Event]) -> dict[str, int]:
    """How often each operator was left to the frontend."""
    return dict(Counter(e.instruction.operation.name for e in events if isinstance(e.instruction, Fallback)))


def share_outside_kernels(steps: Iterable[tuple[float, list[Event]]]) -> float:
    """Of a step's time, as the median over steps with these seconds and events."""
    return statistics.median(
        1 - sum(e.seconds for e in events if isinstance(e.instruction, Launch)) / total for total, events in steps
    )
