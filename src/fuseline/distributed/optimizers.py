"""A hook before every optimizer's step, for as long as a global module or a replaced parameter needs it.

PyTorch has no way from a parameter to its optimizers, so the hook has to be on all of them.
"""

import sys
import traceback
import weakref
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.distributed.gradients import settle
from fuseline.distributed.placements import is_ours

_ATTRIBUTE = "_fuseline_optimizer_hook"
_replaced = WeakIdKeyDictionary()
"""For each parameter that a conversion took out of its module, its name and the lease."""
_leases: weakref.WeakValueDictionary[str, "_Lease"] = weakref.WeakValueDictionary()
"""The current one. Threads that make one each only have the hook run twice."""


def watch(layer: nn.Module) -> None:
    """The layer holds the lease, since a cast strips a parameter of its attributes."""
    setattr(layer, _ATTRIBUTE, _lease())


def stop_watching(layer: nn.Module) -> None:
    vars(layer).pop(_ATTRIBUTE, None)


def note_replaced(parameter: Tensor, name: str) -> None:
    _replaced[parameter] = name, _lease()


def replaced_name(parameter: Tensor) -> str | None:
    """Its name in the module that a conversion took it out of, if one did."""
    return str(_replaced[parameter][0]) if parameter in _replaced else None


class _Lease:
    """The hook is registered while this lives. Deep copies and pickles of a holder share it."""

    def __init__(self) -> None:
        _remove_after(self, register_optimizer_step_pre_hook(_before_step))

    def __reduce__(self) -> tuple[Any, ...]:
        return _lease, ()


def _lease() -> _Lease:
    return _leases.get("current") or _leases.setdefault("current", _Lease())


class _Garbage:
    """Lives until the next collection."""

    def __init__(self) -> None:
        self.cycle = self


def _remove_after(owner: object, hook: RemovableHandle) -> None:
    weakref.finalize(owner, _remove, hook).atexit = False


def _remove(hook: RemovableHandle) -> None:
    # The last holder may die at any moment, and a step raises an error if the table of hooks changes under it.
    if _is_any_optimizer_stepping():
        _remove_after(_Garbage(), hook)
    else:
        hook.remove()


def _is_any_optimizer_stepping() -> bool:
    """On any thread. The wrapper that is looked for walks the table of hooks, and then takes the step."""
    wrapper = Optimizer.profile_hook_step(lambda: None).__code__
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is wrapper for stack in stacks for frame, _ in stack)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # A deep copy or a cast of a parameter has lost its hooks.
    settle(p for p in parameters if isinstance(p, DTensor) and is_ours(p.device_mesh))
    for parameter in parameters:
        if (name := replaced_name(parameter)) is not None and parameter.grad is None:
            raise RuntimeError(
                f"this optimizer would train nothing, because to_global or to_local has replaced {name}; "
                "build the optimizer after that call"
            )
