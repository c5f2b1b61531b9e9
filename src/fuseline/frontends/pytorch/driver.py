"""Plans a graph for a machine, and has that machine's back end generate its kernels."""

import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from fuseline.ir.graph import Graph
from fuseline.ir.printer import format_graph, format_program
from fuseline.ir.program import Plan, Program
from fuseline.perf.gpu import STAND_INS, gpu_machine
from fuseline.perf.machine import CPU, Machine, current_machine
from fuseline.perf.profile import with_free_packing
from fuseline.perf.schedule import choose_schedule
from fuseline.plan.planner import make_plan
from fuseline.runtime.launch import CpuKernels, start_back_end
from fuseline.runtime.runner import Runner
from fuseline.settings import Debug, read_settings

# Taken once and never released, so that of several threads that find the same fault only one warns.
_llvm_warning = threading.Lock()


class NoKernelsError(Exception):
    """The compiler behind a back end failed, and the user has been warned. PyTorch can still do the work."""


@dataclass(frozen=True)
class CompiledGraph:
    plan: Plan
    forward: Runner
    backward: Runner
    device: torch.device


@dataclass(frozen=True)
class Options:
    """All that shapes a plan, beside its graph."""

    machine: Machine
    winograd: bool
    force: bool


def current_options(threads: int | None = None, device: torch.device = CPU, frozen: bool = False) -> Options:
    """The device must be one that `why_no_kernels` has nothing against."""
    settings = read_settings()
    if device.type == "cuda":
        machine = gpu_machine(device)
    else:
        machine = STAND_INS.get(settings.target or "") or current_machine(threads)
    if frozen:
        machine = replace(machine, profile=with_free_packing(machine.profile))
    return Options(machine, winograd=not settings.direct, force=settings.force)


def first_accelerator(values: Iterable[object]) -> torch.device:
    """Of the tensors among these; the CPU if there is none. A graph gets the kernels of that one device."""
    return next((value.device for value in values if isinstance(value, torch.Tensor) and not value.is_cpu), CPU)


def why_no_kernels(device: torch.device) -> str | None:
    if read_settings().off:
        return "FUSELINE_OFF is 1"
    if device.type == "cpu":
        return _why_no_llvm()
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels run on CPUs and NVIDIA GPUs, and a tensor is on {device}"
    return _why_no_triton(device) if read_settings().cuda else "FUSELINE_CUDA is 0"


def has_no_kernels_at_all() -> bool:
    """If so, tracing a model would only cost time."""
    settings = read_settings()
    return settings.off or (not (settings.cuda and torch.cuda.is_initialized()) and _why_no_llvm() is not None)


@cache
def _why_no_llvm() -> str | None:
    try:
        start_back_end()
    except Exception as error:
        reason = f"its code generator cannot start: {error}"
        if _llvm_warning.acquire(blocking=False):
            warnings.warn(
                f"Fuseline leaves CPU tensors to PyTorch, because {reason}. FUSELINE_OFF=1 silences this.", stacklevel=2
            )
        return reason
    return None


@cache
def _why_no_triton(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"the kernels need compute capability 8.0, which the {torch.cuda.get_device_name(device)} lacks"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it comes with Fuseline's extra `cuda`"
    try:
        from fuseline.frontends.pytorch.gpu_launch import start_triton

        start_triton()
    except Exception as error:
        reason = f"Triton cannot start: {error}"
        warnings.warn(f"Fuseline leaves CUDA tensors to PyTorch, because {reason}", stacklevel=2)
        return reason
    return None


def plan_graph(graph: Graph, options: Options) -> Plan:
    return make_plan(graph, options.machine, partial(choose_schedule, winograd=options.winograd))


def compile_graph(graph: Graph, options: Options) -> CompiledGraph:
    debug = read_settings().debug
    # Printed first, in case it is the planner that fails.
    if debug >= Debug.GRAPHS:
        print(f"# graph\n{format_graph(graph)}", file=sys.stderr)
    plan = plan_graph(graph, options)
    if debug >= Debug.PLANS:
        print(
            f"# forward\n{format_program(plan.forward)}\n# backward\n{format_program(plan.backward)}", file=sys.stderr
        )
    machine = options.machine
    return CompiledGraph(plan, runner_for(plan.forward, machine), runner_for(plan.backward, machine), machine.device)


def runner_for(program: Program, machine: Machine) -> Runner:
    if not machine.target.is_gpu:
        if reason := _why_no_llvm():
            raise NoKernelsError(reason)
        return Runner(program, CpuKernels(program.launches, machine))
    # Triton is optional.
    from fuseline.frontends.pytorch.gpu_launch import COMPILER_ERRORS, TritonKernels

    try:
        return Runner(program, TritonKernels(program.launches, machine))
    except COMPILER_ERRORS as error:
        reason = f"Triton failed to compile a kernel: {error}"
        warnings.warn(f"Fuseline leaves a part of this model to PyTorch, because {reason}", stacklevel=2)
        raise NoKernelsError(reason) from error
