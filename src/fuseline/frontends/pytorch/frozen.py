"""Runs inference with all that follows from the weights alone, above all their packing, done once."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.layout import ceil_divide, reach
from fuseline.plan.constants import split_off_constants
from fuseline.runtime.runner import Runner

# Writes that leave no trace in a version mostly change a whole weight, so a sample gives them away.
SAMPLES = 32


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
        self._positions = numpy.arange(0, len(flat), step) + firsts
        memory = (ctypes.c_char * flat.nbytes).from_address(weight.data_ptr())
        self._numbers = numpy.frombuffer(memoryview(memory), dtype=f"V{weight.itemsize}")
        self._sample = self._numbers.take(self._positions).tobytes()

    def is_current(self) -> bool:
        is_in_place = _can_be_stamped(self._weight) and _place(self._weight) == self._place
        return is_in_place and self._numbers.take(self._positions).tobytes() == self._sample


@dataclass(frozen=True)
class _Prepared:
    """A program whose constant part has run on these weights."""

    weights: dict[int, Tensor]
    """By their position among the arguments."""
    stamps: list[_Stamp]
    constants: list[Any]
    rest: Runner

    def is_for(self, arguments: list[Any]) -> bool:
        return all(arguments[position] is weight for position, weight in self.weights.items())

    def is_current(self) -> bool:
        return all(stamp.is_current() for stamp in self.stamps)


class Freezer:
    """Holds what was worked out from one model's weights. Models may share a runner, but never this."""

    def __init__(self) -> None:
        self._prepared: dict[Runner, list[_Prepared]] = {}

    def clear(self) -> None:
        self._prepared = {}

    @contextmanager
    def calling(self, model: nn.Module) -> Iterator[None]:
        token = _call.set((self, model))
        try:
            yield
        finally:
            _call.reset(token)

    def run(self, runner: Runner, model: nn.Module, arguments: list[Any]) -> list[Any]:
        # After a graph break, one runner may serve several layers of the model.
        prepared = next((each for each in self._prepared.get(runner, ()) if each.is_for(arguments)), None)
        if prepared is None or not prepared.is_current():
            prepared = self._prepare(runner, model, arguments)
        arguments += prepared.constants
        return prepared.rest(arguments)

    def _prepare(self, runner: Runner, model: nn.Module, arguments: list[Any]) -> _Prepared:
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if _can_be_stamped(tensor)}
        self._prepared = {
            other: [each for each in known if own.issuperset(map(id, each.weights.values())) and each.is_current()]
            for other, known in list(self._prepared.items())
        }
        positions = {value: position for position, value in enumerate(runner.program.inputs)}
        once, rest = split_off_constants(runner.program, (v for v, at in positions.items() if id(arguments[at]) in own))
        weights = {positions[value]: arguments[positions[value]] for value in once.inputs}
        stamps = [_Stamp(weight) for weight in weights.values() if weight.numel()]
        constants = runner.for_part(once)(list(weights.values()))
        prepared = _Prepared(weights, stamps, constants, runner.for_part(rest))
        self._prepared.setdefault(runner, []).append(prepared)
        return prepared


_call: ContextVar[tuple[Freezer, nn.Module]] = ContextVar("frozen_call")


def run_frozen(runner: Runner, arguments: list[Any]) -> list[Any]:
    """For use within `Freezer.calling`."""
    freezer, model = _call.get()
    return freezer.run(runner, model, arguments)


def _can_be_stamped(tensor: Tensor) -> bool:
    """One that was made under `inference_mode` has no version."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and not tensor.is_inference() and tensor.data_ptr() != 0


def _place(weight: Tensor) -> tuple[Any, ...]:
    return torch_internals.version_of(weight), weight.data_ptr(), weight.nbytes
