"""Runs a program: allocates, launches, has the frontend do the rest, and lets go of each tensor after its last use."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

from fuseline.ir.program import Fallback, Instruction, Program, Run, kind_of
from fuseline.ir.terms import Value
from fuseline.plan.runs import split_into_runs


class Launcher(Protocol):
    """A run, ready to start. Both methods add its outputs to the tensors, and fill them."""

    def launch(self, tensors: dict[Value, Any]) -> None: ...

    def step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        """Pauses before the first launch and after each. It yields the tensors, the run's own among them."""


class Kernels(Protocol):
    """What a back end makes of a program's launches."""

    joins_launches: bool

    def launcher(self, run: Run) -> Launcher: ...

    def wait(self) -> None:
        """Returns when the device has done all that it was given."""


class Frontend(Protocol):
    """The framework whose tensors a program takes, and which runs its fallbacks."""

    def function(self, fallback: Fallback) -> Callable[..., Sequence[Any]]:
        """From the fallback's inputs to its outputs."""

    def conform(self, value: Value, tensor: Any, /) -> Any:
        """The tensor, or a copy, with the value's strides. It raises if shape or dtype differ."""

    def profiler(self) -> Callable[[str], AbstractContextManager[Any]] | None:
        """While one is listening, a function that opens a named range."""


class Event(NamedTuple):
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


def is_observed() -> bool:
    return bool(_observers)


def record(instruction: Instruction, seconds: float, tensors: Mapping[Value, Any]) -> None:
    for observer in tuple(_observers):
        observer(Event(instruction, seconds), tensors)


class Runner:
    """Holds no state between calls, so several threads may call it at once."""

    def __init__(self, program: Program, kernels: Kernels, frontend: Frontend) -> None:
        self.program, self._kernels, self._frontend = program, kernels, frontend
        self._functions = {i: frontend.function(i) for i in program.instructions if isinstance(i, Fallback)}
        self._read_by_kernels = {value for launch in program.launches for value in launch.inputs}
        self._inputs_of_kernels = [value for value in program.inputs if value in self._read_by_kernels]
        steps = split_into_runs(program, kernels.joins_launches)
        self._launchers = {step: kernels.launcher(step) for step in steps if isinstance(step, Run)}
        last_use = {value: step for step in steps for value in (*step.inputs, *step.outputs)}
        self._released: dict[Run | Fallback, list[Value]] = {step: [] for step in steps}
        results = set(program.outputs)
        for value, step in last_use.items():
            if value not in results:
                self._released[step].append(value)

    def for_part(self, program: Program) -> "Runner":
        """For a program whose launches are among this one's."""
        return Runner(program, self._kernels, self._frontend)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Empties `arguments`, so that backward can free what was saved as it goes."""
        tensors, conform = dict(zip(self.program.inputs, arguments, strict=True)), self._frontend.conform
        arguments.clear()
        for value in self._inputs_of_kernels:
            tensors[value] = conform(value, tensors[value])
        observed = bool(_observers) or self._frontend.profiler() is not None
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
        wait = self._kernels.wait if _observers else lambda: None
        named = self._frontend.profiler() or nullcontext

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
        results = self._functions[instruction](*[tensors[value] for value in instruction.inputs])
        for value, result in zip(instruction.outputs, results, strict=True):
            tensors[value] = self._frontend.conform(value, result) if value in self._read_by_kernels else result
