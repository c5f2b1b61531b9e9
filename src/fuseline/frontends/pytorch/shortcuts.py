"""Takes a call that is like an earlier one straight to what that one ran.

Kernels push Python's code and data out of the caches. So each function on the way costs up to ten microseconds, and
the whole way through Dynamo as much as a small network.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import interrupts
from fuseline.frontends.pytorch.torch_internals import WholeTrace


class Shortcuts:
    """Of one module."""

    def __init__(self) -> None:
        self.without_gain: set[Hashable] = set()
        """The signatures for which all of it is left to PyTorch. They need no guards."""
        self._traces: dict[Hashable, list[WholeTrace]] = {}

    def add(self, kind: Hashable, trace: WholeTrace) -> None:
        """`kind` is what the trace hangs on beside its guards."""
        self._traces[kind] = [trace, *(each for each in self._traces.get(kind, ()) if each.is_alive())]

    def find(self, kind: Hashable, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        traces = self._traces.get(kind, [])
        for trace in traces:
            if interrupts.none_lost_in(trace.holds_for, arguments):
                if trace is not traces[0]:
                    self._traces[kind] = [trace, *(each for each in traces if each is not trace)]
                return trace.function
        return None


def signature(module: nn.Module, arguments: tuple[Any, ...]) -> Hashable | None:
    """None unless they are all plain tensors."""
    found: list[Hashable] = [module.training, torch.is_grad_enabled(), torch.get_num_threads()]
    for x in arguments:
        if type(x) is not Tensor or x.is_nested:
            return None
        found += x.shape, x.dtype, x.is_cpu, x.layout
    return tuple(found)
