"""Runs a program: allocates, launches, calls PyTorch for the rest, and lets go of each tensor after its last use."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.compiler.cpu.launch import compiled_kernel
from fuseline.compiler.cpu.pool import pool
from fuseline.ir.graph import Value
from fuseline.ir.layout import significant
from fuseline.ir.program import Instruction, Launch, Program
from fuseline.perf.machine import Target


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

    def __init__(self, program: Program, target: Target) -> None:
        self.program = program
        launches = [instruction for instruction in program.instructions if isinstance(instruction, Launch)]
        self._kernels = {launch: compiled_kernel(launch.kernel, target) for launch in launches}
        self._scratch_floats = max((kernel.scratch_floats for kernel in self._kernels.values()), default=0)
        self._read_by_kernels = {value for launch in launches for value in launch.inputs}
        last_use = {value: i for i in program.instructions for value in (*i.inputs, *i.outputs)}
        self._released: dict[Instruction, list[Value]] = {instruction: [] for instruction in program.instructions}
        results = set(program.outputs)
        for value, instruction in last_use.items():
            if value not in results:
                self._released[instruction].append(value)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Empties `arguments`, so that backward can free what was saved as it goes."""
        tensors = {value: self._conform(value, a) for value, a in zip(self.program.inputs, arguments, strict=True)}
        arguments.clear()
        threads = torch.get_num_threads()
        scratch = pool.empty((threads * self._scratch_floats,), (1,), torch.float32)
        for instruction, released in self._released.items():
            start = time.perf_counter()
            self._run(instruction, tensors, threads, scratch.data_ptr())
            if _observers:
                record(instruction, time.perf_counter() - start, tensors)
            for value in released:
                del tensors[value]
        return [None if value is None else tensors[value] for value in self.program.outputs]

    def _run(self, instruction: Instruction, tensors: dict[Value, Any], threads: int, scratch: int) -> None:
        if isinstance(instruction, Launch):
            for value in instruction.outputs:
                tensors[value] = pool.empty(value.shape, value.strides or (), value.dtype)
            pointers = [tensors[value].data_ptr() for value in instruction.arguments]
            self._kernels[instruction](pointers, instruction.batch, instruction.tasks, threads, scratch)
        else:
            results = instruction.operation.call(*[tensors[value] for value in instruction.inputs])
            for value, result in zip(instruction.outputs, results, strict=True):
                tensors[value] = self._conform(value, result)

    def _conform(self, value: Value, tensor: Any) -> Any:
        """Kernels have their strides built in, and PyTorch does not always deliver the ones that it traced."""
        if value not in self._read_by_kernels:
            return tensor
        if tensor.shape != value.shape or tensor.dtype != value.dtype or not tensor.is_cpu:
            raise RuntimeError(
                f"a kernel planned for {value.dtype} {value.shape} on the CPU got {tensor.dtype} "
                f"{tuple(tensor.shape)} on {tensor.device}; run this model without Fuseline"
            )
        strides, actual = value.strides or (), tensor.stride()
        same_layout = actual == strides or significant(value.shape, actual) == significant(value.shape, strides)
        # Lazily negated tensors and lazy zeros do not hold their numbers in memory.
        if same_layout and not tensor.is_neg() and _address(tensor):
            return tensor
        copy = torch.empty_strided(value.shape, strides, dtype=value.dtype, device="cpu")
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        copy[once] = tensor[once]
        return copy


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError as error:
        raise RuntimeError(
            "Fuseline's kernels got a tensor with no memory of its own, as is_grads_batched=True and vectorize=True "
            "make; take such gradients one at a time"
        ) from error
