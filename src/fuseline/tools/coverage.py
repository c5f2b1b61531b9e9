"""How much of a model reaches our kernels."""

from collections.abc import Iterable

from fuseline.ir.kernels import Correlate
from fuseline.ir.program import Launch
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
