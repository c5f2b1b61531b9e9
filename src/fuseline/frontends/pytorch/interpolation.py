"""`interpolate` as an operator of our own. PyTorch's are traced as index arithmetic, which no rule could recognise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.frontends.pytorch import torch_internals

_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
UPSAMPLING_NAMES = [
    *((f"upsample_nearest{axes}d", axes, "nearest") for axes in (1, 2, 3)),
    *((f"_upsample_nearest_exact{axes}d", axes, "nearest-exact") for axes in (1, 2, 3)),
    *((f"upsample_{mode}{rank - 2}d", rank - 2, mode) for rank, mode in _LINEAR_MODES.items()),
]
"""PyTorch's operators behind it, each with its voxel axes and its mode."""


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    def each(numbers: Any) -> list[Any] | None:
        if numbers is None:
            return None
        return list(numbers) if isinstance(numbers, list | tuple) else [numbers] * (input.dim() - 2)

    sizes, scales = each(size), each(scale_factor)
    known = mode in ("nearest", "nearest-exact", _LINEAR_MODES.get(input.dim())) and not antialias
    plain = all(isinstance(number, int | float) for number in (*(sizes or ()), *(scales or ())))
    single = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if known and plain and single and not torch_internals.is_transformed(input):
        result: Tensor = INTERPOLATE(input, sizes, scales, mode, align_corners, bool(recompute_scale_factor))
        return result
    return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


def _forward(
    x: Tensor, sizes: list[int] | None, scales: list[float] | None, mode: str, align: bool | None, recompute: bool
) -> Tensor:
    return functional.interpolate(x, sizes, scales, mode, align, recompute)


def _backward(
    gradient: Tensor,
    shape: list[int],
    sizes: list[int] | None,
    scales: list[float] | None,
    mode: str,
    align: bool | None,
    recompute: bool,
) -> Tensor:
    name = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}.get(mode, f"upsample_{mode}")
    alignment = [] if mode.startswith("nearest") else [bool(align)]
    backward = getattr(torch.ops.aten, f"{name}{len(shape) - 2}d_backward")
    result: Tensor = backward(gradient, gradient.shape[2:], shape, *alignment, *(() if recompute else scales or ()))
    return result.contiguous()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = list(inputs[0].shape), *inputs[1:]


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return INTERPOLATE_BACKWARD(gradient, *context.arguments), None, None, None, None, None


def _remember_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[2:]


def _differentiate_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return INTERPOLATE(gradient, *context.arguments), None, None, None, None, None, None


_forward_operator = torch.library.custom_op("fuseline::interpolate", _forward, mutates_args=())
_forward_operator.register_fake(_forward)
_forward_operator.register_autograd(_differentiate, setup_context=_remember)
_backward_operator = torch.library.custom_op("fuseline::interpolate_backward", _backward, mutates_args=())
_backward_operator.register_fake(lambda gradient, shape, *_: gradient.new_empty(shape))
_backward_operator.register_autograd(_differentiate_backward, setup_context=_remember_backward)
INTERPOLATE, INTERPOLATE_BACKWARD = (
    torch.ops.fuseline.interpolate.default,
    torch.ops.fuseline.interpolate_backward.default,
)
