"""Runs generated kernels on PyTorch's own threads."""

import ctypes
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path

import torch

from fuseline.compiler.cpu.cache import cached
from fuseline.compiler.cpu.generate import generate
from fuseline.compiler.cpu.jit import Executable, compile_object, host, start
from fuseline.compiler.cpu.pool import pool
from fuseline.compiler.cpu.task import Context
from fuseline.ir.graph import Value
from fuseline.ir.kernels import Kernel
from fuseline.ir.program import Launch
from fuseline.perf.machine import Machine, Target
from fuseline.settings import Debug, read_settings
from fuseline.version import VERSION

# Draws from the task counter for each thread: enough to even out a slow core, few enough that
# neighbouring boxes, which share their halos, mostly stay on one core.
DRAWS_PER_THREAD = 16
_COUNTER_LINE = (0,) * Context.TASKS
LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}


def start_back_end() -> None:
    """Raises whatever keeps kernels from running in this process."""
    start()
    _parallel_for()


class CpuKernels:
    def __init__(self, launches: Sequence[Launch], machine: Machine) -> None:
        self.device = machine.device
        self._kernels = {launch: compiled_kernel(launch.kernel, machine.target) for launch in launches}
        self._scratch_floats = max((kernel.scratch_floats for kernel in self._kernels.values()), default=0)

    @contextmanager
    def launcher(self) -> Iterator[Callable[[Launch, dict[Value, torch.Tensor]], None]]:
        threads = torch.get_num_threads()
        scratch = pool.empty((threads * self._scratch_floats,), (1,), torch.float32)

        def run(launch: Launch, tensors: dict[Value, torch.Tensor]) -> None:
            for value in launch.outputs:
                tensors[value] = pool.empty(value.shape, value.strides or (), value.dtype)
            pointers = [tensors[value].data_ptr() for value in launch.arguments]
            self._kernels[launch](pointers, launch.batch, launch.tasks, threads, scratch.data_ptr())

        yield run

    def wait(self) -> None:
        """A launch has already finished when it returns."""


class CompiledKernel:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        cpu = host()
        source = generate(kernel, target, cpu.architecture)
        settings = read_settings()
        if settings.debug >= Debug.CODE:
            print(f"# code of a {type(kernel).__name__}\n{source.text}", file=sys.stderr)
        directory = settings.cache_directory / "kernels"
        code = cached(directory, f"{VERSION}\n{cpu}\n{source.text}", lambda: compile_object(source.text, cpu))
        self._executable = Executable(code)
        self.scratch_floats = source.scratch_floats

    def __call__(self, pointers: list[int], batch: int, tasks: int, threads: int, scratch: int) -> None:
        """`scratch` is the address of `threads * scratch_floats` floats."""
        workers = min(threads, tasks)
        draw = max(1, tasks // (workers * DRAWS_PER_THREAD))
        context = array("q", (*_COUNTER_LINE, tasks, draw, batch, scratch, self.scratch_floats, *pointers))
        if _parallel_for()(0, workers, 1, self._executable.address, context.buffer_info()[0]):
            raise RuntimeError("PyTorch's thread pool failed to run a Fuseline kernel")


@lru_cache(maxsize=2048)
def compiled_kernel(kernel: Kernel, target: Target) -> CompiledKernel:
    return CompiledKernel(kernel, target)


@cache
def _parallel_for() -> Callable[..., int]:
    """`torch_parallel_for` is in PyTorch's stable C interface, and uses whichever OpenMP it was built with."""
    library = find_library(Path(torch.__file__).parent, Path(sys.prefix), sys.platform)
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    function.restype = ctypes.c_int32
    return function


def find_library(package: Path, prefix: Path, system: str) -> Path:
    """Wheels keep PyTorch's CPU library inside the package, and conda's builds in the environment's own folders."""
    name = LIBRARY_NAMES.get(system, "libtorch_cpu.so")
    folders = (package / "lib", prefix / "Library" / "bin" if system == "win32" else prefix / "lib")
    for folder in folders:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"PyTorch's {name} is neither in {folders[0]} nor in {folders[1]}")
