"""Predicts a whole network's step, from its plan alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import nn

from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.in_place import is_frozen
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.frontends.pytorch.transfers import EARLY_SUM_BYTES
from fuseline.ir.layout import ceil_divide
from fuseline.ir.memory import peak_bytes, total_bytes
from fuseline.ir.operators import field_axis
from fuseline.perf.cluster import Cluster, play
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
    """Of the tensors that the step makes, gradients included. With several ranks, on each."""
    communication_seconds: float = 0.0
    """The part of the step in which a rank sends or waits."""
    sent_bytes: int = 0
    """By the busiest rank."""


def predict(
    model: nn.Module,
    input_shape: Sequence[int],
    *,
    threads: int | None = None,
    ranks: int = 1,
    split: int = 0,
    bandwidth: float = 1.25e9,
    latency: float = 1e-4,
) -> Prediction:
    """What a step of the compiled model would take on a float32 input of this shape. It follows `model.training`.

    The model is traced and planned, but no kernel is generated and nothing runs, so the shape and the thread count
    may be ones that this machine could not manage.

    With several `ranks`, each is a host like this one, and the input is split along the axis `split`. `bandwidth` is a
    host's bytes a second in each direction, by default 10 Gbit/s, and `latency` a message's seconds.
    """
    if not isinstance(input_shape, Sequence) or not all(isinstance(size, int) and size > 0 for size in input_shape):
        given = "a tensor" if isinstance(input_shape, torch.Tensor) else repr(input_shape)
        raise ValueError(f"predict: the input shape is {given}; give positive sizes, as in (4, 1, 32, 32, 32)")
    cluster = _cluster(len(input_shape), ranks, split, bandwidth, latency)
    planes = input_shape[split] if cluster.axis else 1
    if cluster.axis is None and ranks > 1:
        input_shape = ceil_divide(input_shape[0], ranks), *input_shape[1:]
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
    if ranks == 1:
        demands = filter(None, (demand_in_run(instruction, options.machine) for instruction in instructions))
        return Prediction(sum(seconds(d.work, options.machine) for d in demands), peak_bytes(instructions))
    gradients = total_bytes(filter(None, plan.backward.outputs))
    timeline = play(instructions, gradients, cluster, options.machine)
    # A piece of a volume takes its share of the fields, and two halos.
    share = min(1, (ceil_divide(planes, ranks) + 2) / planes)
    peak = gradients + round((peak_bytes(instructions) - gradients) * share)
    return Prediction(timeline.now, peak, timeline.now - timeline.computing, round(timeline.sent_bytes))


def _cluster(axes: int, ranks: int, split: int, bandwidth: float, latency: float) -> Cluster:
    if not isinstance(ranks, Integral) or ranks < 1:
        raise ValueError(f"predict: ranks is {ranks!r}; give a whole number from 1 up")
    if not isinstance(split, Integral) or not (split == 0 or 1 < split < axes or -axes + 1 < split < 0):
        raise ValueError(f"predict: split is {split!r}; give 0 for the batch, or a spatial axis from 2 to {axes - 1}")
    if not (bandwidth > 0 and 0 <= latency < math.inf):
        raise ValueError(
            f"predict: the bandwidth is {bandwidth!r} and the latency {latency!r}; give bytes a second above zero and "
            "seconds from zero up, as in bandwidth=1.25e9, latency=1e-4"
        )
    return Cluster(int(ranks), bandwidth, latency, field_axis(split, axes) if split else None, EARLY_SUM_BYTES)
