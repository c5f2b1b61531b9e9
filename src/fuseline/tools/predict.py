"""Predicts a whole network's step, from its plan alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.in_place import is_frozen
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.memory import peak_bytes
from fuseline.perf.cost import seconds
from fuseline.perf.demands import demand_in_run
from fuseline.plan.constants import split_off_constants
from fuseline.plan.planner import plan_graph
from fuseline.settings import read_settings
from fuseline.tools.running import plain_copy


@dataclass(frozen=True)
class Prediction:
    step_seconds: float
    """Forward, and in training backward too; neither the loss nor the optimizer."""
    peak_bytes: int
    """Of the tensors that the step makes, gradients included."""


def predict(model: nn.Module, input_shape: Sequence[int], *, threads: int | None = None) -> Prediction:
    """What a step of the compiled model would take on a float32 input of this shape. It follows `model.training`.

    The model is traced and planned, but no kernel is generated and nothing runs, so the shape and the thread count
    may be ones that this machine could not manage.
    """
    if not isinstance(input_shape, Sequence) or not all(isinstance(size, int) and size > 0 for size in input_shape):
        given = "a tensor" if isinstance(input_shape, torch.Tensor) else repr(input_shape)
        raise ValueError(f"predict: the input shape is {given}; give positive sizes, as in (4, 1, 32, 32, 32)")
    twin, frozen = plain_copy(model, "predict"), is_frozen(model) and not model.training
    options = current_options(threads, frozen=frozen)
    try:
        with torch.set_grad_enabled(model.training):
            graph = capture_graph(twin, tuple(input_shape), options)
    except Exception as error:
        raise ValueError(
            f"predict: this {type(model).__name__} cannot be traced whole on an input of shape {tuple(input_shape)} "
            f"({error}); if it runs on such an input, use fuseline.explain"
        ) from error
    plan = plan_graph(graph, options)
    forward = (
        split_off_constants(plan.forward, graph.inputs[:-1], read_settings().packed_bytes)[1]
        if frozen
        else plan.forward
    )
    instructions = (*forward.instructions, *plan.backward.instructions)
    demands = filter(None, (demand_in_run(instruction, options.machine) for instruction in instructions))
    return Prediction(sum(seconds(d.work, options.machine) for d in demands), peak_bytes(instructions))
