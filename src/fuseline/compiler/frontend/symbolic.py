"""Graphs with symbolic sizes, which `torch.compile` makes once a size has varied.

Kernels need their sizes, so such a graph is traced again for each concrete call.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuseline import torch_internals


def is_symbolic(module: fx.GraphModule) -> bool:
    inputs = module.graph.find_nodes(op="placeholder")
    return any(
        isinstance(node.meta.get("example_value"), torch.SymInt) or torch_internals.is_wrapped_number(node)
        for node in inputs
    )


class PerSignature:
    def __init__(self, module: fx.GraphModule, trace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._module, self._trace = module, trace
        self._numbers = [torch_internals.is_wrapped_number(node) for node in module.graph.find_nodes(op="placeholder")]
        self._traces: OrderedDict[tuple[Any, ...], Callable[..., Any]] = OrderedDict()

    def __call__(self, *arguments: Any) -> Any:
        plain = [a.item() if number else a for a, number in zip(arguments, self._numbers, strict=True)]
        tensors = [argument for argument in plain if isinstance(argument, torch.Tensor)]
        constants = {index: a for index, a in enumerate(plain) if not isinstance(a, torch.Tensor)}
        key = (*constants.values(), *_signatures(tensors))
        traced = self._traces.pop(key, None) or self._trace(self._with(constants))
        self._traces[key] = traced
        if len(self._traces) > torch_internals.RECOMPILE_LIMIT:
            self._traces.popitem(last=False)
        return traced(*tensors)

    def _with(self, constants: dict[int, Any]) -> Callable[..., Any]:
        def function(*tensors: torch.Tensor) -> Any:
            remaining = iter(tensors)
            known = {index: _Number(a) if self._numbers[index] else a for index, a in constants.items()}
            return self._module(*(known[i] if i in known else next(remaining) for i in range(len(self._numbers))))

        return function


class _Number:
    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value


def _signatures(tensors: Sequence[torch.Tensor]) -> list[tuple[Any, ...]]:
    """All that a trace builds in, including which inputs are the same tensor or share memory."""
    owners: dict[int, int] = {}
    signatures = []
    for index, tensor in enumerate(tensors):
        owner = owners.setdefault(torch_internals.memory_identity(tensor), index)
        sharing = owner, tensor is tensors[owner], tensor.storage_offset() - tensors[owner].storage_offset()
        signatures.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, sharing))
    return signatures
