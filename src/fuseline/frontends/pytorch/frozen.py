"""Runs inference with all that follows from the weights alone, above all their packing, done once."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from operator import add, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.layout import ceil_divide, reach
from fuseline.plan.constants import packed_bytes, split_off_constants
from fuseline.runtime.runner import Runner
from fuseline.settings import read_settings

# Writes that leave no trace in a version mostly change a whole weight, so a sample gives them away.
SAMPLES = 32
_WORDS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}


class _Stamp:
    """Tells whether a weight is still what it was."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._place = weight, _place(weight)
        # Held so that no other weight can come to have the same address.
        self._storage = weight.untyped_storage()
        flat = weight.detach().as_strided((reach(weight.shape, weight.stride()),), (1,))
        step = ceil_divide(len(flat), SAMPLES)
        # From all over it, and not the zeros of a pruned weight, which scaling would leave as they are.
        firsts = [int((part != 0).byte().argmax()) for part in flat.split(step)]
        word = min(weight.itemsize, 8)
        starts = map(add, range(0, len(flat), step), firsts)
        self._take = itemgetter(*(start * weight.itemsize // word for start in starts))
        memory = (ctypes.c_char * flat.nbytes).from_address(weight.data_ptr())
        self._words = memoryview(memory).cast("B").cast(_WORDS[word])
        self._sample = self._take(self._words)

    def is_current(self) -> bool:
        is_in_place = _can_be_stamped(self._weight) and _place(self._weight) == self._place
        return is_in_place and self._take(self._words) == self._sample


@dataclass(eq=False)
class _Prepared:
    """A program whose constant part has run on these weights."""

    weights: dict[int, Tensor]
    """By their position among the arguments."""
    stamps: list[_Stamp]
    constants: list[Any]
    rest: Runner
    packed_bytes: int
    last_call: int = -1

    def is_current(self) -> bool:
        return all(map(_Stamp.is_current, self.stamps))


class Freezer:
    """Holds what was worked out from one model's weights. Models may share a runner, but never this."""

    def __init__(self) -> None:
        self._prepared: dict[Runner, list[_Prepared]] = {}
        self._calls = count()

    def clear(self) -> None:
        self._prepared = {}

    def call(self, function: Callable[..., Any], model: nn.Module, *arguments: Any) -> Any:
        """`function(model, *arguments)`, whose pieces then find this freezer."""
        token = _call.set((self, model, next(self._calls)))
        try:
            return function(model, *arguments)
        finally:
            _call.reset(token)

    def run(self, runner: Runner, model: nn.Module, call: int, arguments: list[Any]) -> list[Any]:
        prepared = self._find(runner, arguments) or self._prepare(runner, model, call, arguments)
        prepared.last_call = call
        arguments += prepared.constants
        return prepared.rest(arguments)

    def _find(self, runner: Runner, arguments: list[Any]) -> _Prepared | None:
        # After a graph break, one runner may serve several layers of the model.
        for prepared in self._prepared.get(runner, ()):
            if all(map(is_, map(arguments.__getitem__, prepared.weights), prepared.weights.values())):
                return prepared if prepared.is_current() else None
        return None

    def _prepare(self, runner: Runner, model: nn.Module, call: int, arguments: list[Any]) -> _Prepared:
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if _can_be_stamped(tensor)}
        self._keep(lambda each: own.issuperset(map(id, each.weights.values())) and each.is_current())
        positions = {value: position for position, value in enumerate(runner.program.inputs)}
        fixed = [value for value, position in positions.items() if id(arguments[position]) in own]
        once, rest = split_off_constants(runner.program, fixed, self._make_room(packed_bytes(runner.program), call))
        weights = {positions[value]: arguments[positions[value]] for value in once.inputs}
        stamps = [_Stamp(weight) for weight in weights.values() if weight.numel()]
        constants = runner.for_part(once)(list(weights.values()))
        prepared = _Prepared(weights, stamps, constants, runner.for_part(rest), packed_bytes(once), call)
        self._prepared.setdefault(runner, []).append(prepared)
        return prepared

    def _make_room(self, wanted: int, call: int) -> int:
        """The bytes that are then free. The pieces of one call must not push each other out."""
        held = sorted((each for known in list(self._prepared.values()) for each in known), key=lambda e: e.last_call)
        free = read_settings().packed_bytes - sum(each.packed_bytes for each in held)
        while held and free < wanted and held[0].last_call < call:
            free += held.pop(0).packed_bytes
        self._keep(set(held).__contains__)
        return free

    def _keep(self, test: Callable[[_Prepared], bool]) -> None:
        self._prepared = {runner: list(filter(test, known)) for runner, known in list(self._prepared.items())}


_call: ContextVar[tuple[Freezer, nn.Module, int]] = ContextVar("frozen_call")


def run_frozen(runner: Runner, arguments: list[Any]) -> list[Any]:
    """For use within `Freezer.call`."""
    freezer, model, call = _call.get()
    return freezer.run(runner, model, call, arguments)


def _can_be_stamped(tensor: Tensor) -> bool:
    """One that was made under `inference_mode` has no version."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and not tensor.is_inference() and tensor.data_ptr() != 0


def _place(weight: Tensor) -> tuple[Any, ...]:
    return torch_internals.version_of(weight), weight.data_ptr(), weight.nbytes
