"""Runs generated kernels on PyTorch's own threads."""

import ctypes
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from fuseline.cache import remembered
from fuseline.codegen.cpu.generate import generate
from fuseline.codegen.cpu.helpers import assemble, map_with_helpers
from fuseline.codegen.cpu.jit import Executable, compile_object, host, start
from fuseline.codegen.cpu.task import Context, dispatcher_module
from fuseline.ir.graph import Value
from fuseline.ir.kernels import Kernel
from fuseline.ir.program import Launch, Run
from fuseline.perf.machine import Machine, Target
from fuseline.runtime.pool import pool
from fuseline.runtime.slots import assign_slots
from fuseline.settings import Debug, read_settings

LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}


def start_back_end() -> None:
    """Raises whatever keeps kernels from running in this process."""
    start()
    _dispatcher()


class CpuKernels:
    joins_launches = True

    def __init__(self, launches: Sequence[Launch], machine: Machine) -> None:
        self.device = machine.device
        distinct = list(dict.fromkeys(launch.kernel for launch in launches))
        made = map_with_helpers(lambda kernel: compiled_kernel(kernel, machine.target), distinct, machine.threads)
        compiled = dict(zip(distinct, made, strict=True))
        self._kernels = {launch: compiled[launch.kernel] for launch in launches}

    def launcher(self, run: Run) -> "_Launcher":
        return _Launcher(run, [self._kernels[launch] for launch in run.launches])

    def wait(self) -> None:
        """A launch has already finished when it returns."""


class _Launcher:
    """A run as a table of `Context` entries. All but their addresses are filled in once."""

    def __init__(self, run: Run, kernels: list["CompiledKernel"]) -> None:
        # The table has only the kernels' addresses, so this is what keeps their code loaded.
        self._kernels, self._inputs, self._outputs = kernels, run.inputs, run.outputs
        self._slots = assign_slots(run)
        self._scratch_floats = max(kernel.scratch_floats for kernel in kernels)
        owners = [*([value] for value in (*self._inputs, *self._outputs)), *self._slots]
        numbers = {value: number for number, values in enumerate(owners) for value in values}
        words, sources = list[int](), dict[int, int]()
        self._entries = []
        for launch, kernel in zip(run.launches, kernels, strict=True):
            entry = [0] * (Context.ARGUMENTS + len(launch.arguments))
            entry[Context.WORDS], entry[Context.WORKER] = len(entry), kernel.address
            entry[Context.TASKS], entry[Context.BATCH] = launch.tasks, launch.batch
            entry[Context.SCRATCH_FLOATS] = self._scratch_floats
            sources[len(words) + Context.SCRATCH] = len(owners)
            sources |= enumerate((numbers[value] for value in launch.arguments), len(words) + Context.ARGUMENTS)
            self._entries.append(len(words))
            words += entry
        self._table = numpy.array(words, numpy.int64)
        self._places, self._sources = numpy.array(list(sources)), numpy.array(list(sources.values()))

    def launch(self, tensors: dict[Value, Any]) -> None:
        table, threads, _memory = self._fill(tensors)
        _dispatcher()(table.ctypes.data, len(self._entries), threads)

    def step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        table, threads, memory = self._fill(tensors)
        visible, first = ChainMap(tensors, _Views(self._slots, memory)), table.ctypes.data
        yield visible
        for entry in self._entries:
            _dispatcher()(first + entry * table.itemsize, 1, threads)
            yield visible

    def _fill(self, tensors: dict[Value, Any]) -> tuple[NDArray[numpy.int64], int, list[torch.Tensor]]:
        """This call's table, the number of threads that it has scratch for, and the memory that it points into."""
        threads = torch.get_num_threads()
        for value in self._outputs:
            tensors[value] = _empty(value)
        memory = [_empty(largest) for largest, *_ in self._slots]
        memory.append(pool.empty((threads * self._scratch_floats,), (1,), torch.float32))
        addresses = [tensors[value].data_ptr() for value in (*self._inputs, *self._outputs)]
        table = self._table.copy()
        table[self._places] = numpy.array(addresses + [each.data_ptr() for each in memory], numpy.int64)[self._sources]
        return table, threads, memory


class _Views(dict[Value, torch.Tensor]):
    """The values in a run's slots, made into tensors only if an observer asks."""

    def __init__(self, slots: list[list[Value]], memory: list[torch.Tensor]) -> None:
        self._slots, self._memory = slots, memory

    def __missing__(self, value: Value) -> torch.Tensor:
        for values, tensor in zip(self._slots, self._memory, strict=False):
            if value in values:
                view = tensor.new_empty(0, dtype=value.dtype)
                return view.set_(tensor.untyped_storage(), 0, value.shape, value.strides or ())
        raise KeyError(value)


def _empty(value: Value) -> torch.Tensor:
    return pool.empty(value.shape, value.strides or (), value.dtype)


class CompiledKernel:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        cpu = host()

        def build() -> tuple[bytes, int]:
            source = generate(kernel, target, cpu.architecture)
            return assemble(source.text, cpu), source.scratch_floats

        if read_settings().debug >= Debug.CODE:
            text = generate(kernel, target, cpu.architecture).text
            print(f"# code of a {type(kernel).__name__}\n{text}", file=sys.stderr)
        code, self.scratch_floats = remembered((kernel, target, cpu), build)
        self._executable = Executable(code)
        self.address = self._executable.address


@lru_cache(maxsize=2048)
def compiled_kernel(kernel: Kernel, target: Target) -> CompiledKernel:
    return CompiledKernel(kernel, target)


class _Dispatcher:
    """`torch_parallel_for` is in PyTorch's stable C interface, and uses whichever OpenMP it was built with."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(find_library(Path(torch.__file__).parent, Path(sys.prefix), sys.platform)))
        self._parallel_for = self._library.torch_parallel_for
        self._executable = Executable(compile_object(dispatcher_module(), host()))
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
        self._function = signature(self._executable.address)

    def __call__(self, first_entry: int, entries: int, threads: int) -> None:
        if self._function(first_entry, entries, threads, self._parallel_for):
            raise RuntimeError("PyTorch's thread pool failed to run a Fuseline kernel")


_dispatcher = cache(_Dispatcher)


def find_library(package: Path, prefix: Path, system: str) -> Path:
    """Wheels keep PyTorch's CPU library inside the package, and conda's builds in the environment's own folders."""
    name = LIBRARY_NAMES.get(system, "libtorch_cpu.so")
    folders = (package / "lib", prefix / "Library" / "bin" if system == "win32" else prefix / "lib")
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"PyTorch's {name} is neither in {folders[0]} nor in {folders[1]}")
