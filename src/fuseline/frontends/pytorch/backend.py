"""The `torch.compile` backend: from Dynamo's graph to a function that runs it, in pieces, through our kernels."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from fuseline.frontends.pytorch import notices, torch_internals
from fuseline.frontends.pytorch.checkpoints import Checkpointed
from fuseline.frontends.pytorch.cuts import cut, tensors_of
from fuseline.frontends.pytorch.driver import has_no_kernels_at_all
from fuseline.frontends.pytorch.piece import Piece
from fuseline.frontends.pytorch.repairs import repair


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], *, frozen: bool = False) -> Callable[..., Any]:
    """With `frozen`, calls belong within `Freezer.call`."""
    if missing := torch_internals.missing_interface(tracer=True):
        notices.tell(f"PyTorch {torch.__version__} has no {missing}")
    if missing or has_no_kernels_at_all():
        return module.forward
    numbers = [torch_internals.is_wrapped_number(node) for node in module.graph.find_nodes(op="placeholder")]
    repair(module)
    compiled = _compile(module, frozen)

    def run(*arguments: Any) -> Any:
        if any(numbers):
            arguments = tuple(_Number(a.item()) if n else a for a, n in zip(arguments, numbers, strict=True))
        with torch_internals.without_function_modes():
            return compiled(*arguments)

    return run


@dataclass(frozen=True)
class _Number:
    """Kernels have their numbers built in, so a piece must see this one as a constant."""

    value: float

    def item(self) -> float:
        return self.value


def _compile(module: fx.GraphModule, frozen: bool) -> Callable[..., Any]:
    checkpoints = {}
    for node in filter(torch_internals.is_checkpoint, module.graph.nodes):
        if any(result.requires_grad for result in tensors_of([node])):
            region = _compile(operator.attrgetter(node.args[0].target)(module), frozen=False)
            # Backward may be called from a function that Dynamo is watching.
            checkpoints[node] = Checkpointed(node, torch.compiler.disable(region))
    return cut(module, partial(Piece, frozen=frozen), checkpoints)
