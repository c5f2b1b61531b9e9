"""Times and counts the steps of a PyTorch module."""

from typing import Any

import torch
from torch import nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.in_place import compile, is_frozen
from fuseline.runtime.runner import Event, recording
from fuseline.tools.coverage import convolutions_in
from fuseline.tools.explain import STEPS, Observed, report_of
from fuseline.tools.probes import measure_ceilings
from fuseline.tools.report import Report
from fuseline.tools.running import device_of, fresh, keeping_random_state, options_on, plain_copy, results_of
from fuseline.tools.timing import clock


def explain_module(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Report:
    twin = compile(plain_copy(model, "explain", takes_global=True), freeze=is_frozen(model))
    options = options_on(device := device_of(model, (inputs, keywords)), is_frozen(model))
    leaves = torch_internals.tree_leaves((inputs, keywords, [*model.parameters()]))
    is_global = any(map(torch_internals.is_global, leaves))
    with keeping_random_state(device), torch.set_grad_enabled(model.training):
        if is_global:
            from fuseline.tools import ranks

            ranks.sum_gradients_of(twin)
        _, *steps = (timed_step(twin, *fresh((inputs, keywords))) for _ in range(1 + STEPS))
        counts = count_convolutions(twin, inputs, keywords)
        arguments = fresh((inputs, keywords))
        traffic = ranks.traffic_of(lambda: timed_step(twin, *arguments)) if is_global else []
    observed = Observed(type(model).__name__, model.training, "PyTorch", steps, counts)
    report = report_of(observed, options, measure_ceilings)
    return ranks.with_all_ranks(report, twin, traffic) if is_global else report


def timed_step(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[float, list[Event]]:
    """Forward, and backward from random gradients if any result needs one."""
    model.zero_grad()
    with recording() as events:
        start = clock()
        output = model(*inputs, **keywords)
        total = clock() - start
        if results := [result for result in results_of(output) if result.requires_grad]:
            gradients = [torch.randn_like(result) for result in results]
            start = clock()
            torch.autograd.backward(results, gradients)
            total += clock() - start
    return total, events


def count_convolutions(compiled: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[int, int]:
    """All of a forward pass, with those in TorchScript and in code that was never traced, and then ours."""
    operators: list[Any] = []
    with recording() as events:
        _forward(compiled, inputs, keywords)
    # In inference mode, the operators would come before they are broken down to the one that we count.
    learning = compiled.training
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(learning),
        torch_internals.plain_operators(operators.append),
    ):
        _forward(compiled, inputs, keywords)
    _, ours = convolutions_in(events)
    # A model may take another path on each call.
    return max(ours, sum(str(operator).endswith("convolution.default") for operator in operators)), ours


def _forward(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    arguments, named = fresh((inputs, keywords))
    model(*arguments, **named)
