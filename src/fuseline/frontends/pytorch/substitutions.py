"""Swaps functions in Dynamo's graph for equivalents that AOTAutograd traces better."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.driver import current_options, why_no_kernels
from fuseline.frontends.pytorch.interpolation import interpolate

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def run_substituted(module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    """Runs it node by node, so that the traced operators know their layers."""
    with fx.traceback.preserve_node_meta():
        return _Interpreter(module).run(*arguments)


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if not torch_internals.is_checkpoint(node):
            return super().run_node(node)
        # Nothing in it learns, or it would not be in a piece.
        region, *arguments = self.fetch_args_kwargs_from_env(node)[0]
        return _Interpreter(region).run(*arguments)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _substitute(target)(*args, **kwargs)


def _substitute(function: Any) -> Any:
    return _pad if function is torch_internals.traced_pad() else _SUBSTITUTES.get(function, function)


class Substituting(TorchFunctionMode):
    """The same swaps, where a model is traced without Dynamo."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _substitute(function)(*arguments, **(keywords or {}))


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
    keeps = x.is_cpu and _is_channels_last(x) and not x.is_contiguous()
    return result.contiguous(memory_format=_CHANNELS_LAST[x.dim()]) if keeps else result


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])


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
    return not why_no_kernels(x.device) and x.dtype in current_options(device=x.device).machine.target.dtypes


_SUBSTITUTES: dict[Any, Any] = {
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
    functional.group_norm: _group_norm,
    functional.pad: _pad,
    functional.interpolate: interpolate,
}
