"""Machine code for kernels: from this process's memory, else from the cache on disk, else newly generated.

A warm start imports neither the generators nor, on x86 Linux, LLVM. They would double its time and its memory.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

from fuseline import progress
from fuseline.cache import recalled, remembered
from fuseline.codegen.cpu.linker import Image, link
from fuseline.ir.kernels import Kernel
from fuseline.perf.machine import Machine, Target
from fuseline.perf.processor import fingerprint
from fuseline.settings import Debug, read_settings

if TYPE_CHECKING:
    from fuseline.codegen.cpu.generate import Source

Code = Image | bytes
"""Linked, or else an object file."""


class Loaded:
    """Code in executable memory, which is released with this object."""

    def __init__(self, code: Code) -> None:
        self._memory: object
        if isinstance(code, bytes):
            from fuseline.codegen.cpu.jit import Executable

            self._memory = executable = Executable(code)
            self.address = executable.address
            return
        self._memory = memory = mmap.mmap(-1, len(code.code), access=mmap.ACCESS_COPY)
        memory.write(code.code)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if _protect()(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this system forbids executable memory, which Fuseline's kernels need")
        self.address = start + code.entry


@cache
def _protect() -> Callable[..., int]:
    return ctypes.CDLL(None, use_errno=True).mprotect


class CompiledKernel:
    """Its address is zero until it has been found in the cache, or generated."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target, self.address, self.scratch_floats = kernel, target, 0, 0
        if read_settings().debug >= Debug.CODE:
            print(f"# code of a {type(kernel).__name__}\n{self._source().text}", file=sys.stderr)
        if found := recalled((kernel, target, host())):
            self._load(*found)

    def generate(self) -> None:
        def build() -> tuple[Code, int]:
            source = self._source()
            return _machine_code(source.text), source.scratch_floats

        self._load(*remembered((self._kernel, self._target, host()), build))

    def _source(self) -> "Source":
        from fuseline.codegen.cpu.generate import generate
        from fuseline.codegen.cpu.jit import Host

        return generate(self._kernel, self._target, Host(*host()).architecture)

    def _load(self, code: Code, scratch_floats: int) -> None:
        # If two threads both generate it, the first one's code may already be in use.
        loaded = vars(self).setdefault("_loaded", Loaded(code))
        self.scratch_floats, self.address = scratch_floats, loaded.address


@lru_cache(maxsize=2048)
def compiled_kernel(kernel: Kernel, target: Target) -> CompiledKernel:
    return CompiledKernel(kernel, target)


def compiled_kernels(kernels: Sequence[Kernel], machine: Machine) -> list[CompiledKernel]:
    with progress.waiting("loading kernels") as wait:
        found = [compiled_kernel(kernel, machine.target) for kernel in kernels]
        if missing := [each for each in dict.fromkeys(found) if not each.address]:
            from fuseline.codegen.cpu.helpers import map_with_helpers

            done = count(1)

            def generate(job: Callable[[], object]) -> None:
                job()
                wait.what = f"generating kernels, {next(done)} of {len(jobs)}"

            # With the dispatcher among them, this process need never run LLVM's passes, whose code is 30 MB.
            jobs: list[Callable[[], object]] = [_dispatcher_code, *(kernel.generate for kernel in missing)]
            map_with_helpers(generate, jobs, machine.threads)
    return found


def require_llvm() -> None:
    """Raises whatever keeps this process from generating kernels, before any is needed."""
    from fuseline.codegen.cpu import jit

    jit.start()
    remembered(("trial", host()), lambda: jit.try_passes(jit.Host(*host())))


def load_dispatcher() -> Loaded:
    return Loaded(_dispatcher_code())


@cache
def _dispatcher_code() -> Code:
    def build() -> Code:
        from fuseline.codegen.cpu.dispatcher import dispatcher

        return _machine_code(dispatcher())

    return remembered(("dispatcher", host()), build)


@cache
def host() -> tuple[Any, ...]:
    """The fields of LLVM's `Host`."""

    def ask() -> tuple[Any, ...]:
        from fuseline.codegen.cpu import jit

        jit.start()
        return tuple(jit.host())

    import llvmlite

    return remembered((processor, llvmlite.__version__), ask) if (processor := fingerprint()) else ask()


def _machine_code(text: str) -> Code:
    from fuseline.codegen.cpu import helpers, jit

    code = helpers.assemble(text, jit.Host(*host()))
    return (sys.platform == "linux" and link(code, jit.ENTRY)) or code
