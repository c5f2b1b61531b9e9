"""One call of a compiled model, or of one of its parts: whether and how Dynamo traces it."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fuseline import progress
from fuseline.frontends.pytorch import interrupts, notices, torch_internals
from fuseline.frontends.pytorch.backend import backend
from fuseline.frontends.pytorch.driver import has_no_kernels_at_all
from fuseline.frontends.pytorch.frozen import Freezer
from fuseline.frontends.pytorch.inputs import in_usual_layouts, is_unusual
from fuseline.frontends.pytorch.piece import tally
from fuseline.frontends.pytorch.shortcuts import Shortcuts, signature
from fuseline.frontends.pytorch.subclasses import call_unwrapped, is_subclassed
from fuseline.frontends.pytorch.substitutions import BEFORE_DYNAMO, Substituting
from fuseline.runtime.runner import is_observed
from fuseline.settings import is_off
from fuseline.warning import warn

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_CONVOLUTIONS = frozenset(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))


@dataclass
class _State:
    """Of one module. It is kept off the module, so that copying or pickling that never meets compiled code."""

    freezer: Freezer = field(default_factory=Freezer)
    traced: dict[tuple[Any, ...], Callable[..., Any]] = field(default_factory=dict)
    entries: dict[tuple[str, ...] | None, FunctionType] = field(default_factory=dict)
    told: set[str] = field(default_factory=set)
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    has_run: bool = False
    is_lazy: bool = True
    is_untraceable: bool = False
    is_at_limit: bool = False
    needs_own_layouts: bool = False
    """It takes a `view` that only the strides of the caller's tensor allow."""


@dataclass
class _Outermost:
    """What a call means for the calls of parts within it."""

    is_at_limit: bool
    runs_plainly: bool = False
    whole_traces: dict[int, torch_internals.WholeTrace] = field(default_factory=dict)
    """Those that it has made, by the identity of the code that was traced."""
    rearranged_for: CodeType | None = None
    """The entry that is being given its inputs in other layouts than the caller's."""
    rejection: str | None = None
    """The tracer's. The rest of the call that met it runs in PyTorch, which raises the error that the user knows."""


class _LayoutRejectedError(Exception):
    """Raised at an entry, so before any of the model has run."""


_states: dict[int, _State] = {}
"""By the module's identity. A weak dictionary takes too long to ask."""
_PLAINLY = _Outermost(is_at_limit=False, runs_plainly=True)
_outermost: ContextVar[_Outermost | None] = ContextVar("outermost_call", default=None)


def forget(module: nn.Module) -> None:
    _states.pop(id(module), None)


def repack(module: nn.Module) -> None:
    if state := _states.get(id(module)):
        state.freezer.clear()
        state.shortcuts.without_gain.clear()


def plain(module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
    return type(module).forward(module, *arguments, **keywords)


def caller(freeze: bool, is_part: bool) -> Callable[[nn.Module, Arguments, Keywords], Any]:
    # A part is called from functions that Dynamo is watching.
    in_full = torch.compiler.disable(partial(_call, freeze=freeze, is_part=is_part))
    watcher = torch_internals.frame_watcher()

    def call(module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        if watcher() is not None:
            return in_full(module, arguments, keywords)
        if _must_be_plain():
            return plain(module, arguments, keywords)
        if state := _states.get(id(module)):
            without_gain = state.shortcuts.without_gain
            if without_gain and not keywords and signature(module, arguments) in without_gain and not is_observed():
                return _plain_throughout(module, arguments, keywords)
            kind = _kind(module, arguments, keywords, freeze)
            if traced := state.shortcuts.find(kind, {"module": module, "arguments": arguments, "keywords": keywords}):
                return (state.freezer.call if kind.freeze else operator.call)(traced, module, arguments, keywords)
        return in_full(module, arguments, keywords)

    torch_internals.never_trace_alone(call.__code__)
    return call


def _must_be_plain() -> bool:
    outer = _outermost.get()
    return (
        bool(outer and (outer.runs_plainly or outer.rejection)) or torch_internals.needs_plain_operators() or is_off()
    )


class _Kind(NamedTuple):
    """What a trace hangs on, and Dynamo's guards do not check."""

    layers: tuple[str, ...] | None
    """Those of a `Sequential`."""
    freeze: bool
    has_global_hooks: bool


def _kind(module: nn.Module, arguments: Arguments, keywords: Keywords, freeze: bool) -> _Kind:
    is_chain = len(arguments) == 1 and not keywords and type(module).forward is nn.Sequential.forward
    layers = torch_internals.child_names(module) if is_chain else None
    freeze = freeze and not torch.is_grad_enabled() and not module.training
    return _Kind(layers, freeze, torch_internals.has_global_hooks())


def _call(module: nn.Module, arguments: Arguments, keywords: Keywords, freeze: bool, is_part: bool) -> Any:
    if _must_be_plain() or has_no_kernels_at_all():
        return plain(module, arguments, keywords)
    outer, flat = _outermost.get(), None if keywords else signature(module, arguments)
    leaves = list(arguments) if flat else torch_internals.tree_leaves((arguments, keywords))
    held = [leaf.device_mesh.get_coordinate() is not None for leaf in leaves if torch_internals.is_global(leaf)]
    # A rank outside the placement only follows the shapes, and so does FX.
    if (held and not any(held)) or any(isinstance(leaf, fx.Proxy) for leaf in leaves):
        return plain(module, arguments, keywords)
    if subclassed := [leaf for leaf in leaves if is_subclassed(leaf)]:
        return call_unwrapped(partial(_call, module, freeze=freeze, is_part=is_part), subclassed, arguments, keywords)
    if not (state := _states.get(id(module))):
        state = _states.setdefault(id(module), _State())
        weakref.finalize(module, _states.pop, id(module), None).atexit = False
    if is_part and not state.has_run and torch_internals.is_in_backward():
        # A checkpoint is recomputing what PyTorch ran, and must save the same tensors.
        return plain(module, arguments, keywords)
    kind = _kind(module, arguments, keywords, freeze)
    with (
        interrupts.none_lost(),
        notices.gathering(type(module).__name__, state.told),
        _within(module, state) as outermost,
        Substituting(BEFORE_DYNAMO) if held else nullcontext(),
    ):
        is_first, state.has_run = not state.has_run, True
        if is_first and not outer:
            _tell_of_torchscript(module)
        state.is_lazy = state.is_lazy and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
        if state.is_lazy and is_first:
            # Dynamo would take back the random numbers that a lazy layer draws for its weights.
            return _plain_throughout(module, arguments, keywords)
        if state.is_lazy or state.is_untraceable:
            return plain(module, arguments, keywords)
        before = tally.pieces, tally.without_gain
        try:
            result = _run(module, state, kind, outermost, (arguments, keywords), leaves)
        finally:
            rejection, outermost.rejection = outermost.rejection, None
        if rejection:
            # PyTorch has accepted the input, so the fault is the tracer's.
            state.is_untraceable = True
            name = type(module).__name__
            notices.tell(f"its {name}.forward runs without Fuseline, as PyTorch cannot trace it: {rejection}")
            return result
        gains_nothing = (tally.pieces - 1, tally.without_gain - 1) == before
        if flat and gains_nothing and not any(map(is_unusual, leaves)):
            state.shortcuts.without_gain.add(flat)
        # Only now has all been compiled, and told, that the trace will run.
        if (whole := outermost.whole_traces.pop(id(state.entries[kind.layers].__code__), None)) and not held:
            state.shortcuts.add(kind, whole)
        return result


def _run(
    module: nn.Module, state: _State, kind: _Kind, outermost: _Outermost, given: tuple[Any, ...], leaves: list[Any]
) -> Any:
    run = partial(state.freezer.call if kind.freeze else operator.call, _traced(state, kind), module)
    if not state.needs_own_layouts and any(map(is_unusual, leaves)):
        outermost.rearranged_for = state.entries[kind.layers].__code__
        try:
            with in_usual_layouts(given, leaves) as usual:
                return run(*usual)
        except _LayoutRejectedError:
            state.needs_own_layouts = True
        finally:
            outermost.rearranged_for = None
    return run(*given)


def _plain_throughout(module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
    token = _outermost.set(_PLAINLY)
    try:
        return plain(module, arguments, keywords)
    finally:
        _outermost.reset(token)


@contextmanager
def _within(module: nn.Module, state: _State) -> Iterator[_Outermost]:
    """Past the limit a model runs in Python, where each of its parts would start tracing every new size."""
    if outer := _outermost.get():
        state.is_at_limit |= outer.is_at_limit
        yield outer
        return
    token = _outermost.set(outermost := _Outermost(state.is_at_limit))
    try:
        yield outermost
    finally:
        _outermost.reset(token)
    if outermost.is_at_limit and not state.is_at_limit:
        # Dropping old traces instead would spend seconds on each new size, which may never come again.
        state.is_at_limit = True
        warn(
            f"Fuseline has compiled this {type(module).__name__} for {torch_internals.RECOMPILE_LIMIT} combinations of "
            "input shape, mode and thread count. Those stay fast, and any others run at PyTorch's speed. "
            "Pad or crop the inputs to fewer sizes, or run with TORCH_LOGS=recompiles to see what varies."
        )


def _traced(state: _State, kind: _Kind) -> Callable[..., Any]:
    key, layers = (kind, state.is_at_limit), kind.layers
    if key not in state.traced:
        # Dynamo keeps its traces on the code object, so each module needs its own.
        if layers not in state.entries:
            state.entries[layers] = (
                FunctionType(plain.__code__.replace(), globals()) if layers is None else _chain(layers)
            )
            weakref.finalize(state, torch_internals.forget_traces, state.entries[layers].__code__).atexit = False
        decorator = (
            torch_internals.with_known_traces if state.is_at_limit else _tracer(kind.freeze, kind.has_global_hooks)
        )
        state.traced[key] = decorator(state.entries[layers])
    return state.traced[key]


def _chain(layers: tuple[str, ...]) -> FunctionType:
    """`Sequential.forward` without its loop, in which Dynamo could not go on after a graph break."""
    steps = "".join(f"    x = getattr(module, {name!r})(x)\n" for name in layers)
    source = f"def {plain.__name__}(module, arguments, keywords):\n    x = arguments[0]\n{steps}    return x"
    return FunctionType(compile(source, "<Sequential>", "exec").co_consts[0], globals())


@cache
def _tracer(freeze: bool, _has_global_hooks: bool) -> Callable[..., Any]:
    """Dynamo does not notice the first global hook, but it keeps the traces of different backends apart."""
    return torch_internals.tracer(lambda module, inputs: backend(module, inputs, frozen=freeze), _attempting)


@contextmanager
def _attempting(attempt: torch_internals.Attempt) -> Iterator[None]:
    interrupts.raise_if_lost()
    with interrupts.held(), progress.waiting("tracing the model"):
        yield
    code, outermost = attempt.code, _outermost.get()
    if attempt.rejection and outermost:
        if code is outermost.rearranged_for:
            raise _LayoutRejectedError
        outermost.rejection = attempt.rejection
    elif attempt.whole and outermost:
        outermost.whole_traces[id(code)] = attempt.whole
    elif attempt.reached_limit and outermost:
        outermost.is_at_limit = True
    elif not attempt.traced and not _CONVOLUTIONS.isdisjoint(code.co_names) and code.co_name != "_conv_forward":
        notices.tell(f"PyTorch cannot trace {code.co_qualname}; TORCH_LOGS=graph_breaks names the line")


def _tell_of_torchscript(model: nn.Module) -> None:
    scripted = {name: part for name, part in model.named_modules() if isinstance(part, torch.jit.ScriptModule)}
    for name, part in scripted.items():
        if name.rpartition(".")[0] not in scripted and any(weight.dim() > 2 for weight in part.parameters()):
            notices.tell(f"{name} is TorchScript")
