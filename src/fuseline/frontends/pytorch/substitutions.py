"""Swaps the few functions that AOTAutograd would break up before any rule could see their ATen operator, or would
give another layout than eager does.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.attention import Recognising
from fuseline.frontends.pytorch.driver import current_options, why_no_kernels
from fuseline.frontends.pytorch.interpolation import UPSAMPLING_NAMES, interpolate
from fuseline.frontends.pytorch.planes import CHANNELS_LAST, layout_of
from fuseline.frontends.pytorch.tensors import our_dtype


def run_substituted(module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    """Runs it node by node, so that the traced operators know their layers."""
    substitutes = SUBSTITUTES | {torch_internals.traced_pad(): _pad}
    with (
        fx.traceback.preserve_node_meta(),
        torch_internals.only_function_mode(Substituting(substitutes)),
        Recognising(),
    ):
        return _Interpreter(module).run(*arguments)


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if not torch_internals.is_checkpoint(node):
            return super().run_node(node)
        # Nothing in it learns, or it would not be in a piece.
        region, *arguments = self.fetch_args_kwargs_from_env(node)[0]
        return _Interpreter(region).run(*arguments)


class Substituting(TorchFunctionMode):
    def __init__(self, substitutes: Mapping[Any, Any]) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return self.substitutes.get(function, function)(*arguments, **(keywords or {}))


def _batch_norm(input: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Traced, the result takes any order of axes from the input. In eager it only does so for channels-last."""
    result = functional.batch_norm(input, *arguments, **keywords)
    return result if _is_channels_last(result) or not result.is_cpu else result.contiguous()


def _group_norm(input: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Traced by PyTorch 2.14, the result is contiguous. In eager it stays channels-last."""
    return _laid_out_like(input, functional.group_norm(input, *arguments, **keywords))


def _pad(input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> torch.Tensor:
    """Likewise, in PyTorch 2.11."""
    result = functional.pad(input, pad, mode, value)
    keeps = mode in ("reflect", "replicate") and len(pad) == 2 * (input.dim() - 2)
    return _laid_out_like(input, result) if keeps else result


def _laid_out_like(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    keeps = x.is_cpu and (layout := layout_of(x)) != torch.contiguous_format
    return result.contiguous(memory_format=layout) if keeps else result


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() in CHANNELS_LAST and x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])


def _instance_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None = None,
    running_var: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """PyTorch traces instance norm as a batch norm between two reshapes, which would rule out channels-last."""
    dtypes = {tensor.dtype for tensor in (weight, bias) if tensor is not None}
    are_vectors = all(tensor is None or tensor.dim() == 1 for tensor in (weight, bias))
    if input.numel() and _has_kernels(input) and are_vectors and dtypes <= {input.dtype, torch.float32}:
        if not use_input_stats:
            return functional.batch_norm(
                input, running_mean, running_var, weight, bias, False, momentum, eps
            ).contiguous()
        if running_mean is None and running_var is None:
            # Group norm takes no mixed dtypes, and autocast would widen its result.
            wide = [None if tensor is None else tensor.float() for tensor in (weight, bias)]
            return torch.group_norm(input.float(), input.shape[1], wide[0], wide[1], eps).to(input.dtype).contiguous()
    return functional.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _has_kernels(x: torch.Tensor) -> bool:
    return not why_no_kernels(x.device) and our_dtype(x.dtype) in current_options(device=x.device).machine.target.dtypes


def _aten_instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> torch.Tensor:
    return _instance_norm(x, mean, variance, weight, bias, *settings[:3])


def _aten_upsample(mode: str, x: torch.Tensor, size: Any, *rest: Any) -> torch.Tensor:
    *align_corners, scales = rest
    return interpolate(x, size, scales, mode, *align_corners)


BEFORE_DYNAMO: dict[Any, Any] = {functional.interpolate: interpolate}
"""For global tensors, on which Dynamo could not trace it: the indices would be local."""
SUBSTITUTES: dict[Any, Any] = {
    **BEFORE_DYNAMO,
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    functional.pad: _pad,
    # As exported programs and TorchScript call them.
    torch.ops.aten.instance_norm.default: _aten_instance_norm,
    **{getattr(torch.ops.aten, name).vec: partial(_aten_upsample, mode) for name, _, mode in UPSAMPLING_NAMES},
}
