"""Runs a model and says where its time goes."""

import re
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fuseline.frontends.pytorch.in_place import compile, is_frozen
from fuseline.ir.kernels import CorrelateGradient, Pack, Tiled, Unpack
from fuseline.ir.printer import algorithm_name, kind_of
from fuseline.ir.program import Fallback, Instruction, Launch
from fuseline.perf.convolution import convolution_work
from fuseline.perf.cost import bound, seconds
from fuseline.perf.demands import demand_in_run, peak_bytes
from fuseline.perf.fitting import utilization
from fuseline.perf.profile import BUILT_IN, Ceilings
from fuseline.perf.schedule import rank_schedules
from fuseline.plan.planner import Options
from fuseline.runtime.runner import Event, recording
from fuseline.tools.coverage import count_convolutions
from fuseline.tools.probes import measure_ceilings
from fuseline.tools.report import FallbackReport, KernelReport, Report
from fuseline.tools.running import device_of, fresh, keeping_random_state, options_on, plain_copy, results_of
from fuseline.tools.timing import clock

STEPS = 5


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """Times each kernel of the compiled model on these inputs, beside its prediction.

    In training mode that is a forward and a backward pass, and otherwise inference. It runs a copy, so the weights,
    buffers, gradients and random state stay as they are, and the model need not be compiled.
    """
    twin = compile(plain_copy(model, "explain"), freeze=is_frozen(model))
    options = options_on(device := device_of(model, (inputs, keywords)), is_frozen(model))
    machine = options.machine
    with keeping_random_state(device), torch.set_grad_enabled(model.training):
        _, *steps = (timed_step(twin, *fresh((inputs, keywords))) for _ in range(1 + STEPS))
        convolutions, ours = count_convolutions(twin, inputs, keywords)
    # A model may take another path on each call; those that took the last one's are comparable.
    instructions = [event.instruction for event in steps[-1][1]]
    steps = [(total, events) for total, events in steps if [event.instruction for event in events] == instructions]
    times = [statistics.median(events[index].seconds for _, events in steps) for index in range(len(instructions))]
    built_in = options_on(device).machine.profile is BUILT_IN
    ceilings = measure_ceilings(machine) if built_in else machine.profile.ceilings
    kernels, fallbacks = [], []
    for instruction, measured in _with_weights_packed(instructions, times):
        if isinstance(instruction, Launch):
            kernels.append(_kernel_report(instruction, measured, options, ceilings))
        else:
            operation = instruction.operation
            fallbacks.append(FallbackReport(operation.name, operation.reason, measured, _layers(instruction)))
    return Report(
        model=type(model).__name__,
        training=model.training,
        target=machine.target.name,
        threads=machine.threads,
        calibrated=not built_in and not machine.target.is_gpu,
        peak_flops_per_second=ceilings.flops_per_second * machine.threads,
        peak_bytes_per_second=ceilings.bytes_per_second * machine.threads,
        kernels=kernels,
        fallbacks=fallbacks,
        uncaptured_seconds=statistics.median(total - sum(e.seconds for e in events) for total, events in steps),
        peak_bytes=peak_bytes(instructions),
        convolutions=convolutions,
        convolutions_in_kernels=ours,
    )


def timed_step(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[float, list[Event]]:
    """Forward, and backward from random gradients if any result needs one."""
    model.zero_grad()
    with recording() as events:
        start = clock()
        output = model(*inputs, **keywords)
        total = clock() - start
        if results := [result for result in results_of(output) if result.requires_grad]:
            gradients = [torch.randn_like(result) for result in results]
            start = clock()
            torch.autograd.backward(results, gradients)
            total += clock() - start
    return total, events


def _with_weights_packed(instructions: list[Instruction], times: list[float]) -> Iterator[tuple[Instruction, float]]:
    """Packing comes just before its convolution, unless weights are frozen, and unpacking just after."""
    kinds = [type(i.kernel) if isinstance(i, Launch) else Fallback for i in instructions]
    for index, (instruction, kind) in enumerate(zip(instructions, kinds, strict=True)):
        if kind not in (Pack, Unpack):
            packs = index > 0 and kinds[index - 1] is Pack
            yield instruction, sum(times[index - packs : index + 1 + (kind is CorrelateGradient)])


def _kernel_report(launch: Launch, measured: float, options: Options, ceilings: Ceilings) -> KernelReport:
    kernel, machine, asked = launch.kernel, options.machine, demand_in_run(launch, options.machine)
    assert asked is not None
    predicted, runner_up, runner_up_seconds = seconds(asked.work, machine), None, None
    kind = algorithm = kind_of(launch)
    if isinstance(kernel, Tiled):
        gradient = isinstance(kernel, CorrelateGradient)
        convolution, tile = kernel.convolution, kernel.schedule.tile
        algorithm = "depthwise" if convolution.channelwise else algorithm_name(tile)
        ranking = rank_schedules(convolution, launch.batch, gradient, machine, options.winograd)
        if other := next((ranked for ranked in ranking if ranked.schedule.tile != tile), None):
            # What is fused in costs about the same under either.
            bare = seconds(convolution_work(convolution, launch.batch, gradient, kernel.schedule, machine), machine)
            runner_up, runner_up_seconds = algorithm_name(other.schedule.tile), predicted + other.seconds - bare
    layers = _layers(launch)
    bandwidth, compute = utilization([asked], measured, ceilings, machine.threads)
    return KernelReport(
        name=f"{layers[0]} {kind}" if layers else kind,
        backward=launch.backward,
        layers=layers,
        fused=list(dict.fromkeys(_plain_name(origin.operator) for origin in launch.origins)),
        algorithm=algorithm,
        runner_up=runner_up,
        runner_up_seconds=runner_up_seconds,
        predicted_seconds=predicted,
        measured_seconds=measured,
        bandwidth_utilization=bandwidth,
        compute_utilization=compute,
        bound=bound(asked.work, machine),
        flops=asked.flops,
        moved_bytes=asked.moved_bytes,
    )


def _layers(instruction: Instruction) -> list[str]:
    return list(dict.fromkeys(origin.layer for origin in instruction.origins if origin.layer))


def _plain_name(operator: str) -> str:
    """aten._native_batch_norm_legit_functional -> batch_norm"""
    return re.sub(r"^aten\._?(native_)?|_legit.*", "", operator).replace("threshold", "relu")
