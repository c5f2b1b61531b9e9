"""Finds the machine behind a device, and has its back end generate a plan's kernels."""

import importlib.util
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fuseline.frontends.pytorch.fallbacks import PyTorchFrontend
from fuseline.frontends.pytorch.tensors import CPU, TensorResources
from fuseline.ir.bounds import verify_program
from fuseline.ir.program import Plan, Program
from fuseline.perf.gpu import H100, STAND_INS, Card, describe_card
from fuseline.perf.machine import Machine, current_machine
from fuseline.plan.options import Options, options_for
from fuseline.runtime import threads as thread_pools
from fuseline.runtime.kernels import require_llvm
from fuseline.runtime.launch import CpuKernels
from fuseline.runtime.runner import Runner
from fuseline.settings import is_off, read_settings
from fuseline.warning import warn

# Taken once and never released, so that of several threads that find the same fault only one warns.
_llvm_warning = threading.Lock()


class NoKernelsError(Exception):
    """The compiler behind a back end failed, and the user has been warned. PyTorch can still do the work."""


@dataclass(frozen=True)
class CompiledGraph:
    plan: Plan
    forward: Runner
    backward: Runner


def current_options(threads: int | None = None, device: torch.device = CPU, frozen: bool = False) -> Options:
    """The device must be one that `why_no_kernels` has nothing against."""
    if device.type == "cuda":
        return options_for(_gpu_machine(device), frozen)
    options = options_for(STAND_INS.get(read_settings().target or "") or current_machine(threads), frozen)
    return options._replace(has_onednn=torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled))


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
    return is_off() or (not (torch.cuda.is_initialized() and read_settings().cuda) and _why_no_llvm() is not None)


@cache
def _why_no_llvm() -> str | None:
    try:
        require_llvm()
        thread_pools.pytorch_threads()
    except Exception as error:
        reason = f"its code generator cannot start: {error}"
        if _llvm_warning.acquire(blocking=False):
            warn(f"Fuseline leaves CPU tensors to PyTorch, because {reason}. FUSELINE_OFF=1 silences this.")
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
        warn(f"Fuseline leaves CUDA tensors to PyTorch, because {reason}")
        return reason
    return None


@cache
def _gpu_machine(device: torch.device) -> Machine:
    found = torch.cuda.get_device_properties(device)
    # Clock rates come in kilohertz, and memory moves data on both edges. Some drivers report none.
    bus = 2 * found.memory_clock_rate * 1e3 * found.memory_bus_width / 8 or H100.bus_bytes_per_second
    capability = 10 * found.major + found.minor
    card = Card(capability, found.multi_processor_count, found.L2_cache_size, found.clock_rate * 1e3 or H100.hertz, bus)
    return describe_card(card, str(device))


def start_plan(plan: Plan, machine: Machine, objects: Mapping[str, Any] = {}) -> CompiledGraph:
    """`objects` are those that its fallbacks name."""
    forward, backward = (runner_for(program, machine, objects) for program in (plan.forward, plan.backward))
    return CompiledGraph(plan, forward, backward)


def runner_for(program: Program, machine: Machine, objects: Mapping[str, Any] = {}) -> Runner:
    verify_program(program, machine.target.lanes, machine.target.dtypes)
    frontend = PyTorchFrontend(torch.device(machine.device), objects)
    if not machine.target.is_gpu:
        if reason := _why_no_llvm():
            raise NoKernelsError(reason)
        return Runner(program, CpuKernels(program.launches, machine, TensorResources()), frontend)
    # Triton is optional.
    from fuseline.frontends.pytorch.gpu_launch import COMPILER_ERRORS, TritonKernels

    try:
        return Runner(program, TritonKernels(program.launches, machine), frontend)
    except COMPILER_ERRORS as error:
        reason = f"Triton failed to compile a kernel: {error}"
        warn(f"Fuseline leaves a part of this model to PyTorch, because {reason}")
        raise NoKernelsError(reason) from error
