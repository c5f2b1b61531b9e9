"""Compiles generated kernels with Triton, which also caches them on disk, and launches them on the current stream."""

import hashlib
import linecache
import subprocess
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy
import torch
import triton
import triton.language
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fuseline.codegen.cuda.code import ENTRY
from fuseline.codegen.cuda.generate import WARP_THREADS, Source, generate
from fuseline.frontends.pytorch import tensors as buffers
from fuseline.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, DType
from fuseline.ir.kernels import Kernel
from fuseline.ir.program import Launch, Run
from fuseline.ir.terms import Value
from fuseline.perf.machine import Machine

ALIGNMENT = 16
COMPILER_ERRORS = (triton.TritonError, RuntimeError, OSError, subprocess.SubprocessError)
_POINTERS = {
    FLOAT32: "*fp32",
    FLOAT16: "*fp16",
    BFLOAT16: "*bf16",
    FLOAT64: "*fp64",
    UINT8: "*u8",
}


def start_triton() -> None:
    """Raises if it cannot. It builds its link to the driver with a C compiler."""
    triton.runtime.driver.active.get_current_target()


class TritonKernels:
    joins_launches = False

    def __init__(self, launches: Sequence[Launch], machine: Machine) -> None:
        self.device = torch.device(machine.device)
        if self.device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError(
                f"FUSELINE_TARGET is {machine.target.name!r}, which runs CPU tensors in Triton's interpreter; "
                "unset it, or start Python with TRITON_INTERPRET=1"
            )
        with _selecting(self.device):
            self._kernels = {launch: _prepare(launch, machine) for launch in launches}

    def launcher(self, run: Run) -> "_Launcher":
        (launch,) = run.launches
        return _Launcher(run, self._kernels[launch], self.device)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


@dataclass(frozen=True)
class _Launcher:
    run: Run
    kernel: Callable[..., None]
    device: torch.device

    def launch(self, tensors: dict[Value, Any]) -> None:
        for _ in self.step(tensors):
            pass

    def step(self, tensors: dict[Value, Any]) -> Iterator[Mapping[Value, Any]]:
        (launch,) = self.run.launches
        made = {value: buffers.empty(value, self.device) for value in launch.outputs}
        tensors.update((value, made[value]) for value in self.run.kept)
        visible = ChainMap(made, tensors)
        yield visible
        with _selecting(self.device):
            self.kernel(*[made[value] if value in made else tensors[value] for value in launch.arguments])
        yield visible


def _selecting(device: torch.device) -> torch.cuda.device:
    # A negative index leaves the current device alone.
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def _prepare(launch: Launch, machine: Machine) -> Callable[..., None]:
    dtypes, grid = tuple(value.dtype for value in launch.arguments), (launch.tasks, 1, 1)
    if triton.knobs.runtime.interpret:
        # Elements outside a tile's mask may hold anything.
        interpreted = numpy.errstate(all="ignore")(_function(generate(launch.kernel, len(dtypes)))[grid])
        return lambda *tensors: interpreted(*tensors, launch.batch)

    @cache
    def variant(aligned: tuple[bool, ...]) -> Any:
        return _compiled_for(machine.device, launch.kernel, dtypes, aligned, machine.target.name)[grid]

    def run(*tensors: torch.Tensor) -> None:
        # A view may start anywhere. It then gets a kernel with narrower loads.
        pointers = [tensor.data_ptr() for tensor in tensors]
        variant(tuple([pointer % ALIGNMENT == 0 for pointer in pointers]))(*pointers, launch.batch)

    variant((True,) * len(dtypes))
    return run


@lru_cache(maxsize=2048)
def _compiled_for(
    device: str, kernel: Kernel, dtypes: tuple[DType, ...], aligned: tuple[bool, ...], target: str
) -> Any:
    """A compiled kernel is loaded onto the first device that launches it, so each needs its own."""
    return compile_source(generate(kernel, len(dtypes)), dtypes, aligned, target)


def compile_source(source: Source, dtypes: Sequence[DType], aligned: Sequence[bool], target: str) -> Any:
    """Needs no GPU."""
    function = _function(source)
    signature = dict(zip(function.arg_names, [*map(_POINTERS.__getitem__, dtypes), "i64"], strict=True))
    hints = {(position,): [["tt.divisibility", ALIGNMENT]] for position in range(len(dtypes)) if aligned[position]}
    return triton.compile(
        ASTSource(function, signature, attrs=hints),
        GPUTarget("cuda", int(target.removeprefix("sm_")), WARP_THREADS),
        # With no fusing of its own, a value that two kernels compute has the same bits in both.
        {"num_warps": source.warps, "enable_fp_fusion": False},
    )


def _function(source: Source) -> Any:
    # Triton reads a function's source, which `inspect` finds in the line cache when there is no file.
    name = f"<fuseline kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    namespace = {"tl": triton.language, "__name__": "fuseline_kernel"}
    exec(compile(source.text, name, "exec"), namespace)
    return triton.jit(namespace[ENTRY])
