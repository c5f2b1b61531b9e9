"""Converts a module's parameters, gradients and buffers in place, and adapts the few layers that need it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from fuseline.distributed import optimizers
from fuseline.distributed.batches import Batch
from fuseline.distributed.gradients import sum_gradient_after_backward
from fuseline.distributed.pieces import axis_order, dense_strides
from fuseline.distributed.placements import is_member
from fuseline.frontends.pytorch import torch_internals

_INSTANCE_NORMS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
"""With the number of axes of a batch."""


def convert_state(modules: Sequence[nn.Module], convert: Callable[[list[tuple[str, Tensor]]], list[Tensor]]) -> None:
    """Nothing is changed until all is converted. What was one tensor in several places stays one."""
    slots = [
        (layer, key, f"{path}.{key}".lstrip("."), tensor)
        for module in modules
        for path, layer in module.named_modules()
        for named in (layer.named_parameters, layer.named_buffers)
        for key, tensor in named(recurse=False, remove_duplicate=False)
    ]
    state = {id(tensor): (name, tensor) for _, _, name, tensor in reversed(slots)}
    named = [*reversed(state.values())]
    for name, tensor in named:
        _require_convertible(name, tensor)
    named += [(f"the gradient of {name}", t.grad) for name, t in named if t.is_leaf and t.grad is not None]
    with torch.no_grad():
        converted = {id(old): new for (_, old), new in zip(named, convert(named), strict=True)}
    for name, old in state.values():
        if isinstance(old, nn.Parameter) and converted[id(old)] is not old:
            converted[id(old)] = new = nn.Parameter(converted[id(old)], old.requires_grad)
            new.grad = converted.get(id(old.grad))
            if isinstance(new, DTensor):
                sum_gradient_after_backward(new)
            optimizers.note_replaced(old, name)
    for layer, key, _, tensor in slots:
        setattr(layer, key, converted[id(tensor)])


def _require_convertible(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"to_global: {name} has no values yet; run or load the module first")
    if (earlier := optimizers.replaced_name(tensor)) is not None:
        raise ValueError(
            f"to_global: {name} is tied to {earlier} of a module that was converted before; "
            "pass both modules in one call, as a list"
        )


def adapt_layers(module: nn.Module, per_rank_statistics: bool | None) -> None:
    for layer in module.modules():
        if list(layer.parameters(recurse=False)):
            optimizers.watch(layer)
        if isinstance(layer, tuple(_INSTANCE_NORMS)):
            if type(layer) in _INSTANCE_NORMS and not layer.track_running_stats:
                _replace_forward(layer, _instance_norm)
        # Any library's batch norm has these, and ours is no subclass of PyTorch's.
        elif hasattr(layer, "running_mean") and hasattr(layer, "momentum"):
            was_per_rank = getattr(vars(layer).get("forward"), "func", None) is _on_own_samples
            if was_per_rank if per_rank_statistics is None else per_rank_statistics:
                _replace_forward(layer, _on_own_samples)
            else:
                _replace_forward(layer, _batch_norm if _is_cumulative(layer) else None)


def restore_layers(module: nn.Module) -> None:
    for layer in module.modules():
        optimizers.stop_watching(layer)
        _replace_forward(layer, None)


def _replace_forward(layer: nn.Module, forward: Callable[..., Tensor] | None) -> None:
    if getattr(vars(layer).get("forward"), "func", None) in (_instance_norm, _batch_norm, _on_own_samples):
        del layer.forward
    if forward is not None:
        # A partial follows the layer into deep copies and pickles.
        layer.forward = partial(forward, layer)


def _instance_norm(layer: Any, input: Tensor) -> Tensor:
    """PyTorch's folds the batch into the channels, which DTensor cannot do with uneven pieces."""
    if input.dim() != _INSTANCE_NORMS[type(layer)]:
        return type(layer).forward(layer, input)  # type: ignore[no-any-return]
    return functional.group_norm(input, input.shape[1], layer.weight, layer.bias, layer.eps)


def _is_cumulative(layer: nn.Module) -> bool:
    return type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) and layer.momentum is None


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    """For a cumulative average, PyTorch's reads the batch count, which a rank outside the placement cannot."""
    if _is_cumulative(layer) and isinstance(input, DTensor) and not is_member(input.device_mesh):
        measures = layer.training or layer.running_mean is None
        return functional.batch_norm(input, layer.running_mean, layer.running_var, layer.weight, layer.bias, measures)
    return type(layer).forward(layer, input)  # type: ignore[no-any-return]


def _on_own_samples(layer: nn.Module, *inputs: Any, **named_inputs: Any) -> Tensor:
    """Written with DTensor's own conversions, which Dynamo can trace."""
    tensors = [x for x in (*inputs, *named_inputs.values()) if isinstance(x, DTensor)]
    if not tensors or not is_member(mesh := tensors[0].device_mesh):
        plain: Any = _batch_norm if _is_cumulative(layer) else type(layer).forward
        return plain(layer, *inputs, **named_inputs)  # type: ignore[no-any-return]
    sbp = Batch.sbp_for(tensors)
    sums = Batch.sbp_of_sums(sbp)

    def own(x: Any) -> Any:
        return x.redistribute(mesh, sbp).to_local() if isinstance(x, DTensor) else x

    state: dict[str, Any] = dict(layer.named_parameters()) | dict(layer.named_buffers())
    with torch_internals.with_state(layer, {name: t.to_local(grad_placements=sums) for name, t in state.items()}):
        result = type(layer).forward(layer, *map(own, inputs), **{name: own(x) for name, x in named_inputs.items()})
    shape = tensors[0].shape
    return DTensor.from_local(result, mesh, sbp, shape=shape, stride=dense_strides(shape, axis_order(result)))
