"""Runs generated kernels on the CPU."""

from array import array
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Protocol

from fuseline.codegen.cpu.context import Context
from fuseline.ir.dtypes import FLOAT32
from fuseline.ir.program import Launch, Run
from fuseline.ir.terms import Value
from fuseline.perf.machine import Machine
from fuseline.runtime.awaited import awaited_launches
from fuseline.runtime.kernels import CompiledKernel, compiled_kernels
from fuseline.runtime.slots import assign_slots
from fuseline.runtime.threads import Dispatch


class Resources(Protocol):
    """The memory and the threads that a frontend gives to kernels."""

    def empty(self, value: Value) -> Any: ...

    def address(self, buffer: Any) -> int: ...

    def view(self, buffer: Any, value: Value) -> Any:
        """The memory of one that `empty` has made, as another value."""

    def threads(self) -> tuple[int, Dispatch]: ...


class CpuKernels:
    joins_launches = True

    def __init__(self, launches: Sequence[Launch], machine: Machine, resources: Resources) -> None:
        self._resources, self._threads = resources, machine.threads
        self._kernels = dict(zip(launches, compiled_kernels([each.kernel for each in launches], machine), strict=True))

    def launcher(self, run: Run) -> "_Launcher":
        kernels = [self._kernels[launch] for launch in run.launches]
        return _Launcher(run, kernels, self._resources, assign_slots(run, overwrites=True, threads=self._threads))

    def wait(self) -> None:
        """A launch has already finished when it returns."""


class _Launcher:
    """A run as a table of `Context` entries. All but their addresses are filled in once."""

    def __init__(self, run: Run, kernels: list[CompiledKernel], resources: Resources, slots: list[list[Value]]) -> None:
        # The table has only the kernels' addresses, so this is what keeps their code loaded.
        self._kernels, self._inputs, self._outputs = kernels, run.inputs, run.outputs
        self._run, self._slots, self._resources = run, slots, resources
        self._scratch_floats = max(kernel.scratch_floats for kernel in kernels)
        self._most_tasks = max(launch.tasks for launch in run.launches)
        owners = [*([value] for value in (*self._inputs, *self._outputs)), *self._slots]
        numbers = {value: number for number, values in enumerate(owners) for value in values}
        words, sources = list[int](), dict[int, int]()
        self._entries = list[int]()
        for launch, kernel, awaited in zip(run.launches, kernels, awaited_launches(run, self._slots), strict=True):
            entry = [0] * (Context.ARGUMENTS + len(launch.arguments))
            entry += (self._entries[index] - len(words) for index in awaited)
            entry[Context.WORDS], entry[Context.AWAITED] = len(entry), len(awaited)
            entry[Context.WORKER] = kernel.address
            entry[Context.TASKS], entry[Context.BATCH] = launch.tasks, launch.batch
            entry[Context.SCRATCH_FLOATS] = self._scratch_floats
            sources[len(words) + Context.SCRATCH] = len(owners)
            sources |= enumerate((numbers[value] for value in launch.arguments), len(words) + Context.ARGUMENTS)
            self._entries.append(len(words))
            words += entry
        self._words = list(dict.fromkeys(words))
        positions = {word: position for position, word in enumerate(self._words)}
        picks = (len(positions) + sources[at] if at in sources else positions[word] for at, word in enumerate(words))
        self._pick = itemgetter(*picks)
        """The table, from its fixed words followed by the buffers' addresses."""
        self._given, self._own = (*self._inputs, *self._outputs), [largest for largest, *_ in self._slots]

    def launch(self, tensors: dict[Value, Any]) -> None:
        threads, dispatch = self._resources.threads()
        first, held = self._fill(tensors, threads := min(threads, self._most_tasks))
        dispatch(first, len(self._entries), threads, held)
        _let_go(held)

    def step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        return self._observable._step(tensors)

    @cached_property
    def _observable(self) -> "_Launcher":
        """An observer looks at a launch's operands afterwards, and sees no two launches side by side."""
        return _Launcher(
            self._run, self._kernels, self._resources, assign_slots(self._run, overwrites=False, threads=1)
        )

    def _step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        threads, dispatch = self._resources.threads()
        first, held = self._fill(tensors, threads)
        visible = ChainMap(tensors, _Views(self._slots, held[-1], self._resources))
        yield visible
        for entry in self._entries:
            dispatch(first + entry * held[0].itemsize, 1, threads, held)
            yield visible
        _let_go(held)

    def _fill(self, tensors: dict[Value, Any], threads: int) -> tuple[int, list[Any]]:
        """The address of this call's table, and all that it needs: itself, the code, the tensors and the slots."""
        empty = self._resources.empty
        for value in self._outputs:
            tensors[value] = empty(value)
        given = list(map(tensors.__getitem__, self._given))
        own = [*map(empty, self._own), empty(_scratch(threads * self._scratch_floats))]
        table = array("q", self._pick([*self._words, *map(self._resources.address, given + own)]))
        return table.buffer_info()[0], [table, self._kernels, given, own]


@lru_cache(maxsize=1024)
def _scratch(floats: int) -> Value:
    return Value(-1, (floats,), FLOAT32, (1,))


def _let_go(held: list[Any]) -> None:
    """A thread that joins a finished run still reads the table and enters the code, but touches no buffer."""
    del held[2:]


class _Views(dict[Value, Any]):
    """The values in a run's slots, made into tensors only if an observer asks."""

    def __init__(self, slots: list[list[Value]], buffers: list[Any], resources: Resources) -> None:
        self._slots, self._buffers, self._resources = slots, buffers, resources

    def __missing__(self, value: Value) -> Any:
        for values, buffer in zip(self._slots, self._buffers, strict=False):
            if value in values:
                return self._resources.view(buffer, value)
        raise KeyError(value)
