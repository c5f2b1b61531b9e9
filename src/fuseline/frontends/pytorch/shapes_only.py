"""Captures a model's graph from shapes alone, without Dynamo and without running it."""

from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.lowering import Lowering
from fuseline.frontends.pytorch.rules import RULES
from fuseline.frontends.pytorch.substitutions import SUBSTITUTES, Substituting
from fuseline.ir.graph import Graph
from fuseline.ir.terms import Shape
from fuseline.plan.options import Options


class _Captured(Exception):
    """Carries the graph out of AOTAutograd, which would go on to run it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


def capture_graph(model: nn.Module, input_shape: Shape, options: Options) -> Graph:
    """Its inputs are the parameters and buffers, and last the model's own."""

    def stop(module: fx.GraphModule, _: Any, num_fwd_outputs: int | None = None, **__: Any) -> NoReturn:
        raise _Captured(Lowering(module, RULES, options).lower(num_fwd_outputs))

    def forward(state: dict[str, Tensor], x: Tensor) -> list[Tensor]:
        with Substituting(SUBSTITUTES):
            output = torch.func.functional_call(model, state, (x,))
        return [leaf for leaf in torch_internals.tree_leaves(output) if isinstance(leaf, Tensor)]

    with torch_internals.without_data():
        x = torch.empty(input_shape)
        state = {
            name: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, requires_grad=t.requires_grad)
            for name, t in (*model.named_parameters(), *model.named_buffers())
        }
    try:
        with torch_internals.tracing():
            torch_internals.trace_on_first_call(forward, torch_internals.Compilers(stop, stop, stop))(state, x)
    except _Captured as captured:
        return captured.graph
    raise RuntimeError("it computes nothing")
