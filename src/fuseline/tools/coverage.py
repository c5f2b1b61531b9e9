"""How much of a model reaches our kernels."""

from typing import Any

import torch
from torch import nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.kernels import Correlate
from fuseline.ir.program import Launch
from fuseline.runtime.runner import recording
from fuseline.tools.running import fresh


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
    launches = (event.instruction for event in events if isinstance(event.instruction, Launch))
    ours = sum(isinstance(launch.kernel, Correlate) and not launch.backward for launch in launches)
    # A model may take another path on each call.
    return max(ours, sum(str(operator).endswith("convolution.default") for operator in operators)), ours


def _forward(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    arguments, named = fresh((inputs, keywords))
    model(*arguments, **named)
