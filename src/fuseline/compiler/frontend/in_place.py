"""`compile` and `uncompile`: they swap a model's `forward` and leave everything else about it alone."""

import functools
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import handle_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from fuseline import torch_internals
from fuseline.compiler.driver import has_no_kernels_at_all
from fuseline.compiler.frontend.backend import backend, frozen_backend
from fuseline.compiler.frontend.interpolation import Interpolating
from fuseline.compiler.frontend.interrupts import held_while_tracing
from fuseline.compiler.frozen import Freezer
from fuseline.compiler.runner import Event, recording
from fuseline.ir.kernels import Correlate
from fuseline.ir.program import Fallback, Launch
from fuseline.settings import read_settings

Model = TypeVar("Model", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Kept off the model, so that copying or pickling it never meets compiled code.
_compiled = WeakIdKeyDictionary()


@dataclass
class _State:
    run: Callable[..., Any]
    freezer: Freezer | None
    has_run: bool = False
    warned_of_limit: bool = False


def compile(model: Model, *, freeze: bool = False) -> Model:
    """Makes `model` run through Fuseline's kernels, in training and in inference, and returns it.

    The model is changed in place. Its class, parameters and `state_dict` keys stay as they are. Kernels are
    generated on the first call with each input shape, and operators that have none run in PyTorch.

    `freeze` is for inference only: weights are packed once and not on every call, and results have no gradient.
    They are packed again when they change. Only a write to a part of a weight through `.data` or NumPy can go
    unseen; call `compile` again after that.

    A deep copy is compiled too, and uses its own weights. An unpickled model comes back uncompiled.
    """
    _require_module(model, "compile")
    if not isinstance(freeze, bool):
        raise TypeError(f"compile: freeze is {freeze!r}; give True or False")
    if isinstance(model, DistributedDataParallel):
        # Its own forward only prepares the collectives, and is not for tracing.
        compile(model.module, freeze=freeze)
        return model
    own = vars(model).get("forward")
    if own is not None and not _is_compiled(model) and own != MethodType(type(model).forward, model):
        raise ValueError(
            f"compile: this {type(model).__name__} has had its forward replaced by {own!r}, which would be lost; "
            'use torch.compile(model, backend="fuseline") instead'
        )
    if read_settings().off and not freeze and not _is_compiled(model):
        return model
    if is_frozen(model) != freeze:
        _compiled.pop(model, None)
    elif freeze and model in _compiled:
        _compiled[model].freezer.clear()

    # A bound method is what `deepcopy` binds anew to the copy, and what `pickle` stores by name alone.
    @functools.wraps(type(model).forward, assigned=("__doc__",), updated=())
    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        # Whether a frozen model learns must not hang on whether our kernels run it.
        if freeze:
            _require_inference(self, (arguments, keywords))
        with torch.no_grad() if freeze else nullcontext():
            if torch_internals.needs_plain_operators() or has_no_kernels_at_all():
                return type(self).forward(self, *arguments, **keywords)
            return _call(self, arguments, keywords)

    forward.fuseline_freezes = freeze  # type: ignore[attr-defined]
    model.forward = MethodType(forward, model)
    torch_internals.load_tracer()
    return model


def uncompile(model: Model) -> Model:
    """Undoes `compile`, and returns the model. A model that is not compiled stays as it is."""
    _require_module(model, "uncompile")
    if isinstance(model, DistributedDataParallel):
        uncompile(model.module)
    if _is_compiled(model):
        del model.forward
        _compiled.pop(model, None)
    return model


def _require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"{caller}: expected a torch.nn.Module that is not TorchScript, got {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="fuseline")'
        )


def _is_compiled(model: nn.Module) -> bool:
    return hasattr(vars(model).get("forward"), "fuseline_freezes")


def is_frozen(model: nn.Module) -> bool:
    return getattr(vars(model).get("forward"), "fuseline_freezes", False)


def _require_inference(model: nn.Module, inputs: Any) -> None:
    frozen = f"this {type(model).__name__} was compiled with freeze=True"
    if model.training:
        raise RuntimeError(f"{frozen} and is in training mode; call its eval(), or compile it again without freeze")
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in torch_internals.tree_leaves(inputs)):
        raise RuntimeError(
            f"{frozen}, and an input requires a gradient; call it under torch.no_grad(), or compile it again "
            "without freeze"
        )


def _trampoline(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return type(model).forward(model, *arguments, **keywords)


def _call(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    leaves = torch_internals.tree_leaves((arguments, keywords))
    held = [leaf.device_mesh.get_coordinate() is not None for leaf in leaves if torch_internals.is_global(leaf)]
    if held and not any(held):
        # This rank is outside the placement, and only follows the shapes.
        return _trampoline(model, arguments, keywords)
    if subclassed := [leaf for leaf in leaves if _is_subclassed(leaf)]:
        # Tracing cannot see through such tensors. Passing the model off as one operator lets their class wrap
        # the results in its own way, which for MONAI's carries the metadata along.
        def forward(*arguments: Any, **keywords: Any) -> Any:
            plain = torch_internals.tree_map_only(
                _is_subclassed, lambda t: t.as_subclass(torch.Tensor), (arguments, keywords)
            )
            # The class has switched its own kind's handlers off, which to Dynamo is a reason to trace again.
            with torch_internals.subclass_handlers_on():
                return _call(model, *plain)

        return handle_torch_function(forward, subclassed, *arguments, **keywords)
    state = _compiled.get(model) or _compiled.setdefault(model, _new_state(is_frozen(model)))
    try:
        with (
            Interpolating() if held else nullcontext(),
            state.freezer.calling(model) if state.freezer else nullcontext(),
        ):
            return _run(state, model, arguments, keywords)
    except torch_internals.tracing_error() as error:
        failure = error
    # The tracer buries the message under its own. Eager raises the error that the user's code knows.
    result = _trampoline(model, arguments, keywords)
    if any(code.co_name == _trampoline.__name__ for code in torch_internals.code_passed_by(failure)):
        # The part before a graph break has now run twice, so this result cannot be trusted.
        raise failure
    state.run, state.has_run = _trampoline, True
    warnings.warn(
        f"This {type(model).__name__} runs without Fuseline, as PyTorch cannot trace it: {failure}", stacklevel=2
    )
    return result


def _new_state(freeze: bool) -> _State:
    # Dynamo keeps its traces on the code object, so each model needs its own.
    trampoline = FunctionType(_trampoline.__code__.replace(), globals())
    run = torch.compile(trampoline, backend=frozen_backend if freeze else backend, dynamic=False)
    state = _State(run, Freezer() if freeze else None)
    weakref.finalize(state, torch_internals.forget_traces, trampoline.__code__).atexit = False
    return state


def _run(state: _State, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with held_while_tracing(), torch_internals.capturing() as capture:
        result = (state.run if state.has_run else functools.partial(_first_run, state))(model, arguments, keywords)
    if capture.reached_limit and not state.warned_of_limit:
        # Dropping old traces instead would spend seconds on each new size, which may never come again.
        state.warned_of_limit = True
        warnings.warn(
            f"Fuseline has compiled this {type(model).__name__} for {torch_internals.RECOMPILE_LIMIT} combinations of "
            "input shape, mode and thread count. Those stay fast, and any others run at PyTorch's speed. "
            "Pad or crop the inputs to fewer sizes, or run with TORCH_LOGS=recompiles to see what varies.",
            stacklevel=2,
        )
    return result


def _first_run(state: _State, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    before = torch_internals.graph_breaks()
    with recording() as events:
        result = state.run(model, arguments, keywords)
    state.has_run = True
    breaks = [reason for reason, count in torch_internals.graph_breaks().items() if count > before.get(reason, 0)]
    if breaks:
        _warn_of_uncaptured_layers(model, events, breaks[0])
    return result


def _is_subclassed(value: Any) -> bool:
    """True for subclasses that only dress up a plain tensor. Those that hold their data elsewhere can be traced."""
    kind = type(value)
    if not issubclass(kind, torch.Tensor) or kind is torch.Tensor or issubclass(kind, nn.Parameter):
        return False
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _warn_of_uncaptured_layers(model: nn.Module, events: list[Event], reason: str) -> None:
    layers = sum(isinstance(module, _CONVOLUTIONS) for module in model.modules())
    captured = sum(
        (isinstance(instruction, Launch) and isinstance(instruction.kernel, Correlate))
        or (isinstance(instruction, Fallback) and instruction.operation.name == "aten.convolution")
        for instruction in (event.instruction for event in events)
    )
    if captured < layers:
        warnings.warn(
            f"Fuseline saw {captured} of the {layers} convolutions in this {type(model).__name__}, because PyTorch "
            f"could not trace all of it ({reason.strip().splitlines()[0]}). The rest runs at PyTorch's speed. "
            "Run with TORCH_LOGS=graph_breaks to find the line.",
            stacklevel=2,
        )
