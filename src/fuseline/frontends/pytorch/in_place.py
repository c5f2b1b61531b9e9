"""`compile` and `uncompile`: they swap the `forward` of a model and of its parts, and leave all else alone.

A call of the model is traced as a whole, straight through its parts. Their own `forward` comes into play when
Python calls them: from another method of the model, or from one that Dynamo has given up on.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fuseline import progress
from fuseline.frontends.pytorch import calls, torch_internals
from fuseline.settings import read_settings
from fuseline.warning import warn

Model = TypeVar("Model", bound=nn.Module)

_WRAPPERS = nn.DataParallel, DistributedDataParallel


@dataclass(frozen=True)
class _Role:
    freeze: bool
    is_part: bool


def compile(model: Model, *, freeze: bool = False) -> Model:
    """Makes `model` run through Fuseline's kernels, in training and in inference, and returns it.

    The model is changed in place. Its class, parameters and `state_dict` keys stay as they are. Kernels are
    generated on the first call with each input shape, and operators that have none run in PyTorch. Parts of the
    model that hold convolutions are compiled too when they are called on their own.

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
    if has_foreign_forward(model):
        raise ValueError(
            f"compile: this {type(model).__name__} has had its forward replaced by {model.forward!r}, which would be "
            'lost; use torch.compile(model, backend="fuseline") instead'
        )
    if read_settings().off and not freeze and not _role_of(model):
        return model
    if missing := torch_internals.missing_interface(tracer=True):
        warn(
            f"This {type(model).__name__} runs without Fuseline, as PyTorch {torch.__version__} has no {missing}. "
            "Install a newer Fuseline, or an older PyTorch."
        )
        _bind(model, _Role(freeze, is_part=False))
        return model
    with progress.waiting("importing PyTorch's tracer"):
        torch_internals.load_tracer()
    _bind(model, _Role(freeze, is_part=False))
    for part in _parts(model):
        _bind(part, _Role(freeze, is_part=True))
    return model


def uncompile(model: Model) -> Model:
    """Undoes `compile`, and returns the model. A model that is not compiled stays as it is."""
    _require_module(model, "uncompile")
    if isinstance(model, DistributedDataParallel):
        uncompile(model.module)
    elif _role_of(model):
        modules: list[nn.Module] = [model, *_parts(model)]
        for module in modules:
            if _role_of(module):
                del vars(module)["forward"]
                calls.forget(module)
    return model


def is_compiled(module: nn.Module) -> bool:
    return _role_of(module) is not None


def is_compiled_part(module: nn.Module) -> bool:
    role = _role_of(module)
    return role is not None and role.is_part


def is_frozen(model: nn.Module) -> bool:
    return _role_of(model) == _Role(freeze=True, is_part=False)


def _require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"{caller}: expected a torch.nn.Module that is not TorchScript, got {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="fuseline")'
        )


def _role_of(module: nn.Module) -> _Role | None:
    forward = vars(module).get("forward")
    # A wrapper of our `forward` may have copied its attributes.
    return getattr(forward, "fuseline_role", None) if isinstance(forward, MethodType) else None


def has_foreign_forward(module: nn.Module) -> bool:
    own = vars(module).get("forward")
    return own is not None and not _role_of(module) and own != MethodType(type(module).forward, module)


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """The modules within it that may hold a convolution, less those that were compiled for their own sake."""
    for child in model.children():
        role = _role_of(child)
        is_sealed = isinstance(child, torch.jit.ScriptModule) or isinstance(model, nn.DataParallel)
        if is_sealed or (role and not role.is_part):
            continue
        if any(nn.parameter.is_lazy(weight) or weight.dim() > 2 for weight in child.parameters()):
            kind = type(child)
            # A class that pickles itself in its own way would never get to the end of a method that is bound to it.
            is_ordinary = kind.__reduce__ is object.__reduce__ and not isinstance(child, _WRAPPERS)
            has_forward = isinstance(kind.forward, FunctionType) and kind.forward is not nn.Module.forward
            if is_ordinary and has_forward and not has_foreign_forward(child):
                yield child
            yield from _parts(child)


def _bind(module: nn.Module, role: _Role) -> None:
    earlier = _role_of(module)
    if earlier and earlier.freeze == role.freeze:
        calls.repack(module)
    else:
        calls.forget(module)
    if role == _Role(freeze=True, is_part=False):
        forward = _forward(lambda: False, functools.partial(_call_frozen, _runner(role)))
    else:
        forward = _forward(torch.compiler.is_dynamo_compiling, _runner(role))
    # TorchScript reads the class's source, and looks its names up in this function's globals.
    original = type(module).forward
    names = getattr(original, "__globals__", globals())
    forward = FunctionType(forward.__code__.replace(), names, "forward", None, forward.__closure__)
    functools.update_wrapper(forward, original, assigned=("__doc__",), updated=())
    forward.fuseline_role = role  # type: ignore[attr-defined]
    if role.is_part:
        torch_internals.never_trace_alone(forward.__code__)
    # A bound method is what `deepcopy` binds anew to the copy, and what `pickle` stores by name alone.
    # It goes past `__setattr__`, with which a wrapper such as Fabric's would hand it to the module within.
    vars(module)["forward"] = MethodType(forward, module)


def _forward(fuseline_is_traced: Callable[[], bool], fuseline_call: Callable[..., Any]) -> Any:
    """It uses no globals, and the names in its closure must hide none of the model's from TorchScript."""

    def forward(self: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if fuseline_is_traced():
            return self.__class__.forward(self, *arguments, **keywords)
        return fuseline_call(self, arguments, keywords)

    return forward


def _call_frozen(
    run: Callable[..., Any], model: nn.Module, arguments: calls.Arguments, keywords: calls.Keywords
) -> Any:
    """Whether a frozen model learns must not hang on whether our kernels run it."""
    frozen = f"this {type(model).__name__} was compiled with freeze=True"
    if model.training:
        raise RuntimeError(f"{frozen} and is in training mode; call its eval(), or compile it again without freeze")
    run = calls.plain if torch.compiler.is_dynamo_compiling() else run
    if not torch.is_grad_enabled():
        return run(model, arguments, keywords)
    if _requires_grad((arguments, keywords)):
        raise RuntimeError(
            f"{frozen}, and an input requires a gradient; call it under torch.no_grad(), or compile it again "
            "without freeze"
        )
    with torch.no_grad():
        return run(model, arguments, keywords)


def _requires_grad(inputs: Any) -> bool:
    return any(getattr(x, "requires_grad", False) for x in torch_internals.tree_leaves(inputs))


def _runner(role: _Role) -> Callable[..., Any]:
    if torch_internals.missing_interface(tracer=True):
        return calls.plain
    return calls.caller(role.freeze, role.is_part)
