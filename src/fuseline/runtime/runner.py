"""Runs a program: allocates, launches, calls PyTorch for the rest, and lets go of each tensor after its last use."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.profiler import record_function

from fuseline.frontends.pytorch import torch_internals
from fuseline.ir.graph import Value
from fuseline.ir.layout import significant
from fuseline.ir.printer import kind_of
from fuseline.ir.program import Fallback, Instruction, Program, Run
from fuseline.plan.runs import split_into_runs


class Launcher(Protocol):
    """A run, ready to start. Both methods add its outputs to the tensors, and fill them."""

    def launch(self, tensors: dict[Value, Any]) -> None: ...

    def step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        """Pauses before the first launch and after each. It yields the tensors, the run's own among them."""


class Kernels(Protocol):
    """What a back end makes of a program's launches."""

    device: torch.device
    joins_launches: bool

    def launcher(self, run: Run) -> Launcher: ...

    def wait(self) -> None:
        """Returns when the device has done all that it was given."""


@dataclass(frozen=True)
class Event:
    instruction: Instruction
    seconds: float


Observer = Callable[[Event, Mapping[Value, Any]], None]
"""Is also shown the tensors that are alive, the instruction's own among them."""

_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Calls the observer after every instruction that runs meanwhile, on any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def recording() -> Iterator[list[Event]]:
    events: list[Event] = []
    with observing(lambda event, _: events.append(event)):
        yield events


def record(instruction: Instruction, seconds: float, tensors: Mapping[Value, Any]) -> None:
    for observer in tuple(_observers):
        observer(Event(instruction, seconds), tensors)


class Runner:
    """Holds no state between calls, so several threads may call it at once."""

    def __init__(self, program: Program, kernels: Kernels) -> None:
        self.program, self.kernels = program, kernels
        self._read_by_kernels = {value for launch in program.launches for value in launch.inputs}
        steps = split_into_runs(program, kernels.joins_launches)
        self._launchers = {step: kernels.launcher(step) for step in steps if isinstance(step, Run)}
        last_use = {value: step for step in steps for value in (*step.inputs, *step.outputs)}
        self._released: dict[Run | Fallback, list[Value]] = {step: [] for step in steps}
        results = set(program.outputs)
        for value, step in last_use.items():
            if value not in results:
                self._released[step].append(value)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Empties `arguments`, so that backward can free what was saved as it goes."""
        tensors = {value: self._conform(value, a) for value, a in zip(self.program.inputs, arguments, strict=True)}
        arguments.clear()
        observed = bool(_observers) or torch_internals.is_profiling()
        for step, released in self._released.items():
            if observed:
                self._observe(step, tensors)
            elif isinstance(step, Run):
                self._launchers[step].launch(tensors)
            else:
                self._fall_back(step, tensors)
            for value in released:
                del tensors[value]
        return [None if value is None else tensors[value] for value in self.program.outputs]

    def _observe(self, step: Run | Fallback, tensors: dict[Value, Any]) -> None:
        # The profiler times a GPU in its own way.
        wait = self.kernels.wait if _observers else lambda: None
        named = record_function if torch_internals.is_profiling() else nullcontext

        def timed(action: Callable[..., object], *arguments: object) -> float:
            wait()
            start = time.perf_counter()
            action(*arguments)
            wait()
            return time.perf_counter() - start

        if isinstance(step, Fallback):
            record(step, timed(self._fall_back, step, tensors), tensors)
            return
        stepper = self._launchers[step].step(tensors)
        visible = next(stepper)
        for launch in step.launches:
            with named(f"fuseline::{kind_of(launch)}"):
                seconds = timed(next, stepper)
            record(launch, seconds, visible)

    def _fall_back(self, instruction: Fallback, tensors: dict[Value, Any]) -> None:
        results = instruction.operation.call(*[tensors[value] for value in instruction.inputs])
        for value, result in zip(instruction.outputs, results, strict=True):
            tensors[value] = self._conform(value, result)

    def _conform(self, value: Value, tensor: Any) -> Any:
        """Kernels have their strides built in, and PyTorch does not always deliver the ones that it traced."""
        if value not in self._read_by_kernels:
            return tensor
        device = self.kernels.device
        if tensor.shape != value.shape or tensor.dtype != value.dtype or tensor.device != device:
            raise RuntimeError(
                f"a kernel planned for {value.dtype} {value.shape} on {device} got {tensor.dtype} "
                f"{tuple(tensor.shape)} on {tensor.device}; run this model without Fuseline"
            )
        strides, actual = value.strides or (), tensor.stride()
        same_layout = actual == strides or significant(value.shape, actual) == significant(value.shape, strides)
        # Lazily negated tensors and lazy zeros do not hold their numbers in memory.
        if same_layout and not tensor.is_neg() and tensor.data_ptr():
            return tensor
        copy = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=device)
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        copy[once] = tensor[once]
        return copy
