"""Runs inference with all that follows from the weights alone, above all their packing, done once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fuseline import torch_internals
from fuseline.compiler.plan.constants import split_off_constants
from fuseline.compiler.runner import Runner


@dataclass(frozen=True)
class _Prepared:
    """A program whose constant part has run on these weights."""

    weights: dict[int, Tensor]
    """By their position among the arguments."""
    stamps: list[tuple[int, int]]
    memory: list[torch.UntypedStorage]
    """Held so that no other weight can come to have the same address."""
    constants: list[Any]
    rest: Runner

    def is_for(self, arguments: list[Any]) -> bool:
        return all(arguments[position] is weight for position, weight in self.weights.items())

    def is_current(self) -> bool:
        return self.stamps == _stamps(self.weights)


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
        # A tensor that was made under `inference_mode` has no version, so nothing would tell of a change.
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_inference()}
        self._prepared = {
            other: [each for each in known if own.issuperset(map(id, each.weights.values())) and each.is_current()]
            for other, known in list(self._prepared.items())
        }
        weights = {position: tensor for position, tensor in enumerate(arguments) if id(tensor) in own}
        stamps, memory = _stamps(weights), [weight.untyped_storage() for weight in weights.values()]
        once, rest = split_off_constants(runner.program, (runner.program.inputs[position] for position in weights))
        constants = Runner(once, runner.kernels)(list(weights.values()))
        prepared = _Prepared(weights, stamps, memory, constants, Runner(rest, runner.kernels))
        self._prepared.setdefault(runner, []).append(prepared)
        return prepared


_call: ContextVar[tuple[Freezer, nn.Module]] = ContextVar("frozen_call")


def run_frozen(runner: Runner, arguments: list[Any]) -> list[Any]:
    """For use within `Freezer.calling`."""
    freezer, model = _call.get()
    return freezer.run(runner, model, arguments)


def _stamps(weights: dict[int, Tensor]) -> list[tuple[int, int]]:
    return [(torch_internals.version_of(weight), weight.data_ptr()) for weight in weights.values()]
