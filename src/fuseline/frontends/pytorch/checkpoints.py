"""`torch.utils.checkpoint` around compiled code, so that our kernels also do the recomputation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.cuts import is_written, tensors_of


class Checkpointed:
    """Takes the place of Dynamo's operator, which only leaves a hint for a compiler."""

    def __init__(self, node: fx.Node, region: Callable[..., Any]) -> None:
        self._region = region
        examples = [tensors_of([operand]) if isinstance(operand, fx.Node) else [] for operand in node.args[1:]]
        self._may_change = {
            position
            for position, found in enumerate(examples)
            # A norm updates its running statistics without a trace in the graph.
            if found and not found[0].requires_grad and (found[0].dim() <= 1 or is_written(found[0]))
        }

    def __call__(self, _graph: fx.GraphModule, *arguments: Any, **_options: Any) -> Any:
        tensors = {p: a for p, a in enumerate(arguments) if isinstance(a, Tensor) and not isinstance(a, nn.Parameter)}
        before = {position: tensors[position].clone() for position in self._may_change & tensors.keys()}
        # Whatever `checkpoint` is not given stays out of reach of the hooks on saved tensors, as in eager.
        passed = [position for position in tensors if position not in before]
        others = [None if position in passed else argument for position, argument in enumerate(arguments)]
        has_run = False

        def run(*given: Tensor) -> Any:
            nonlocal has_run
            known = dict(zip(passed, given, strict=True))
            if has_run:
                # The recomputation must see the state that forward saw, and not update it again.
                known |= {position: tensor.clone() for position, tensor in before.items()}
            has_run = True
            with torch_internals.without_function_modes():
                return self._region(*(known.get(position, other) for position, other in enumerate(others)))

        return checkpoint(run, *(arguments[position] for position in passed), use_reentrant=False)
