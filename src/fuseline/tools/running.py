"""Runs a copy of a user's model, so that the model itself is left as it was."""

import copy
import dataclasses
import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.driver import current_options, first_accelerator, why_no_kernels
from fuseline.frontends.pytorch.in_place import uncompile
from fuseline.plan.options import Options


def plain_copy(model: nn.Module, caller: str, takes_global: bool = False) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: expected a torch.nn.Module, got {type(model).__name__}")
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError(f"{caller}: this {type(model).__name__} has lazy layers; call it once first")
    if not takes_global and any(map(torch_internals.is_global, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            f"{caller}: this {type(model).__name__} is global; pass it before to_global, or after to_local"
        )
    modules = {id(module) for module in model.modules()}
    attributes = torch_internals.tree_leaves([list(vars(module).values()) for module in model.modules()])
    for function in (value for value in attributes if inspect.isfunction(value)):
        if any(id(value) in modules for value in inspect.getclosurevars(function).nonlocals.values()):
            raise ValueError(
                f"{caller}: {function.__qualname__} closes over a part of the model, so a copy of the model would run "
                "and change the original; make it a method"
            )
    # A computed tensor, such as the weight that spectral norm leaves behind, cannot be deep-copied as it is.
    known = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    twin = copy.deepcopy(model, known)
    for module in twin.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            uncompile(module)
    return twin


def device_of(model: nn.Module, inputs: Any) -> torch.device:
    """The first accelerator that the model or its inputs are on, or else the CPU."""
    tensors = (*model.parameters(), *model.buffers(), *torch_internals.tree_leaves(inputs))
    return first_accelerator(tensors)


def keeping_random_state(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def options_on(device: torch.device, frozen: bool = False) -> Options:
    """Where there are no kernels, nothing depends on them."""
    return current_options() if why_no_kernels(device) else current_options(device=device, frozen=frozen)


def fresh(inputs: Any, dtype: torch.dtype | None = None) -> Any:
    """Copies of the inputs, which the model may change and whose gradients reach nothing of the caller's."""

    def copied(tensor: Tensor) -> Tensor:
        kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        leaf = tensor.detach().to(kind, copy=True).requires_grad_(tensor.requires_grad)
        # Autograd forbids changing a leaf in place, and the caller's tensor may not have been one.
        return leaf if tensor.is_leaf else leaf.clone()

    return torch_internals.tree_map_only(Tensor, copied, inputs)


def results_of(output: Any) -> list[Tensor]:
    """The floating-point tensors in any nest of containers and dataclasses."""
    results = []
    for leaf in torch_internals.tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            results.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            results += results_of([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return results
