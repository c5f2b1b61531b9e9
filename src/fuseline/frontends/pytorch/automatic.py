"""Compiles each network when the program first calls it. Only `fuseline run` turns this on.

It replaces `Module.__call__`. A global hook would come too late for the call that fires it, as `forward` has been
looked up by then, and Dynamo would trace the hook into every layer.
"""

import functools
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.frontends.pytorch import networks, torch_internals
from fuseline.settings import read_settings

Note = Callable[[str, str, str], None]
"""Takes `compiled` or `left`, a network's name, and the reason for leaving it."""

# Tracing takes seconds, so a network that is dropped after fewer calls has cost more time than it saved.
_WORTHWHILE_CALLS = 20
_MOST_WASTED = 2


@dataclass
class _Network:
    reference: weakref.ref[nn.Module]
    calls: int = 0
    is_compiled: bool = False
    is_ours: bool = False
    """It was not the program that compiled it."""


class _Thread(threading.local):
    is_settled = False
    """The call under way has been decided on, and with it all that it calls."""


class _Chooser:
    def __init__(self, note: Note) -> None:
        self._note, self._note_once = note, functools.cache(note)
        self._networks = WeakIdKeyDictionary()
        self._without_convolutions: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        """By `id`, which is several times quicker to look up. Every layer of such a model passes through here."""
        self._hindrances = WeakIdKeyDictionary()
        self._unproven: dict[type, list[_Network]] = {}
        """By class, those that we have compiled and that have not yet had their worthwhile calls."""

    def settle(self, module: nn.Module) -> bool:
        """Compiles or leaves it. False if the modules that it calls are to be looked at instead."""
        if id(module) in self._without_convolutions:
            return False
        try:
            return self._settle(module)
        except Exception as error:
            # A class may override any method that is used here, and the program runs well without us.
            return self._leave(module, f"{type(error).__name__} on looking at it: {error}")

    def _settle(self, module: nn.Module) -> bool:
        # A checkpoint must be recomputed in the way that it first ran.
        if torch_internals.is_in_backward() or torch_internals.needs_plain_operators():
            return True
        if isinstance(module, torch.jit.ScriptModule):
            return self._leave(module, "TorchScript")
        if (weight := next(networks.convolution_weights(module), None)) is None:
            self._without_convolutions[id(module)] = module
            return False
        known = self._networks.get(module)
        if known and known.is_compiled:
            known.calls += 1
            if known.is_ours and not weight.is_cpu:
                self._take_back(module, known)
            return True
        hindrance = networks.why_not_now(weight)
        if hindrance and hindrance == self._hindrances.get(module):
            # A step on a GPU is short enough for the rest of this to show.
            return True
        if torch_internals.is_compiled_by_pytorch(module):
            return self._leave(module, "the program gave it to torch.compile")
        if not networks.other_purpose(module) and networks.is_wrapper(module):
            return False
        # A list that held this very frame would keep all the callers' tensors until the next collection.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        if networks.is_redirected(module, frames):
            return False
        whole = networks.whole_network(module, frames)
        if type(whole).__reduce__ is not object.__reduce__:
            # As an FX graph does. It would never get to the end of a `forward` that is bound to it.
            return self._leave(whole, "it pickles itself in its own way, which compiling would break")
        if reason := networks.other_purpose(whole) or networks.purpose_of_callers(frames):
            return self._leave(whole, reason)
        if reason := self._compile(whole, hindrance, is_called=whole is module):
            self._hindrances[module] = reason
            self._leave(whole, reason)
        return True

    def _compile(self, module: nn.Module, hindrance: str | None, is_called: bool) -> str | None:
        """Returns the reason for not doing so."""
        # The compiler takes a second to import, which a program with no network to compile is spared.
        if read_settings().off:
            return "FUSELINE_OFF is 1"
        if hindrance and "forward" not in vars(module):
            return hindrance
        from fuseline.frontends.pytorch import driver, in_place

        _unbind_shallow_copy(module)
        known = self._networks.get(module) or self._networks.setdefault(module, _Network(weakref.ref(module)))
        if known.is_compiled or in_place.is_compiled_part(module):
            return None
        if in_place.has_foreign_forward(module):
            return "its forward has been replaced"
        if missing := torch_internals.missing_interface(tracer=True):
            return f"PyTorch {torch.__version__} has no {missing}"
        # A deep copy of one of ours comes compiled already.
        is_copy = type(module) in self._unproven and not in_place.is_frozen(module)
        known.is_ours = is_copy or not in_place.is_compiled(module)
        if known.is_ours:
            known.calls += 1
            if reason := hindrance or driver.why_no_kernels(torch.device("cpu")) or self._why_wait(module, known):
                in_place.uncompile(module)
                return reason
            in_place.compile(module)
            # Direct calls of `forward` cannot be counted.
            self._unproven.setdefault(type(module), []).extend([known] * is_called)
        known.is_compiled = True
        self._note("compiled", type(module).__name__, "")
        return None

    def _why_wait(self, module: nn.Module, known: _Network) -> str | None:
        """Some programs make a network for each step, as `layers[:3](x)` does, or a copy of it."""
        unproven = self._unproven.get(type(module), [])
        unproven[:] = [network for network in unproven if network.calls < _WORTHWHILE_CALLS]
        if known.calls >= _WORTHWHILE_CALLS or len(unproven) < _MOST_WASTED:
            return None

        def is_wasteful() -> bool:
            return sum(network.reference() is None for network in unproven) >= _MOST_WASTED

        if not is_wasteful():
            # A compiled network refers to itself.
            gc.collect()
        return "made anew for a few calls" if is_wasteful() else None

    def _take_back(self, module: nn.Module, known: _Network) -> None:
        """On a GPU only some networks gain, so compiling for it is the program's choice."""
        from fuseline.frontends.pytorch import in_place

        in_place.uncompile(module)
        known.is_compiled = False

    def _leave(self, module: nn.Module, reason: str) -> bool:
        self._note_once("left", _name_of(module), reason)
        return True


def _name_of(module: nn.Module) -> str:
    """Of the class that the program wrote."""
    with suppress(AttributeError, RuntimeError):
        if isinstance(module, torch.jit.ScriptModule):
            return str(module.original_name)
        return type(getattr(module, torch_internals.COMPILED)).__name__
    return type(module).__name__


def _unbind_shallow_copy(module: nn.Module) -> None:
    """It would run the original, which the program cannot expect. DataParallel's replicas are such copies."""
    from fuseline.frontends.pytorch import in_place

    for part in module.modules():
        forward = vars(part).get("forward")
        if isinstance(forward, MethodType) and forward.__self__ is not part and in_place.is_compiled(part):
            del vars(part)["forward"]


def compile_when_called(note: Note) -> None:
    """For the rest of this process's life."""
    plain_call, chooser, thread = nn.Module.__call__, _Chooser(note), _Thread()
    is_traced, watcher = torch.compiler.is_dynamo_compiling, torch_internals.frame_watcher()

    def call(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        # Dynamo must meet nothing else here, whether it follows this call or is waiting for the next function.
        if is_traced() or watcher() is not None:
            return plain_call(module, *arguments, **keywords)
        was_settled = thread.is_settled
        try:
            thread.is_settled = was_settled or chooser.settle(module)
            return plain_call(module, *arguments, **keywords)
        except BaseException as error:
            # The program's tracebacks have no need of this frame.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            thread.is_settled = was_settled

    torch_internals.never_trace_alone_without_import(call.__code__)
    nn.Module.__call__ = functools.wraps(plain_call)(call)  # type: ignore[method-assign]
