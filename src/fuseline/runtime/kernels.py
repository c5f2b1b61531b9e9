"""Machine code for kernels: from this process's memory, else from the cache on disk, else newly generated."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING

from fuseline import progress
from fuseline.cache import remembered
from fuseline.codegen.cpu.helpers import assemble, map_with_helpers
from fuseline.codegen.cpu.jit import Executable, compile_object, host
from fuseline.ir.kernels import Kernel
from fuseline.perf.machine import Machine, Target
from fuseline.settings import Debug, read_settings

if TYPE_CHECKING:
    from fuseline.codegen.cpu.generate import Source


class CompiledKernel:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        cpu = host()

        def build() -> tuple[bytes, int]:
            source = _generate(kernel, target)
            return assemble(source.text, cpu), source.scratch_floats

        if read_settings().debug >= Debug.CODE:
            print(f"# code of a {type(kernel).__name__}\n{_generate(kernel, target).text}", file=sys.stderr)
        code, self.scratch_floats = remembered((kernel, target, cpu), build)
        self._executable = Executable(code)
        self.address = self._executable.address


def _generate(kernel: Kernel, target: Target) -> "Source":
    # A warm start needs none of the generators.
    from fuseline.codegen.cpu.generate import generate

    return generate(kernel, target, host().architecture)


@lru_cache(maxsize=2048)
def compiled_kernel(kernel: Kernel, target: Target) -> CompiledKernel:
    return CompiledKernel(kernel, target)


def compiled_kernels(kernels: Sequence[Kernel], machine: Machine) -> list[CompiledKernel]:
    distinct = list(dict.fromkeys(kernels))
    done = count(1)

    def counted(kernel: Kernel) -> CompiledKernel:
        result = compiled_kernel(kernel, machine.target)
        wait.what = f"generating kernels, {next(done)} of {len(distinct)}"
        return result

    with progress.waiting("generating kernels") as wait:
        made = map_with_helpers(counted, distinct, machine.threads)
    compiled = dict(zip(distinct, made, strict=True))
    return [compiled[kernel] for kernel in kernels]


def load_dispatcher(name: str) -> Executable:
    def build() -> bytes:
        from fuseline.codegen.cpu import dispatchers

        return compile_object(getattr(dispatchers, name)(), host())

    return Executable(remembered((name, host()), build))
