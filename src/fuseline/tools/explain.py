"""Runs a model and says where its time goes."""

import re
import statistics
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import numpy

from fuseline.frontends.loaded import LoadedModel
from fuseline.ir.kernels import CorrelateGradient, Pack, Tiled, Unpack
from fuseline.ir.memory import peak_bytes
from fuseline.ir.printer import algorithm_name
from fuseline.ir.program import Fallback, Instruction, Launch, kind_of
from fuseline.perf.built_in import BUILT_IN, Ceilings
from fuseline.perf.convolution import convolution_work
from fuseline.perf.cost import bound, seconds
from fuseline.perf.demands import demand_in_run
from fuseline.perf.fitting import utilization
from fuseline.perf.machine import Machine, default_threads
from fuseline.perf.schedule import rank_schedules
from fuseline.plan.options import Options
from fuseline.runtime.arrays import Array
from fuseline.runtime.runner import Event, recording
from fuseline.tools.coverage import convolutions_in
from fuseline.tools.loaded import as_loaded, inputs_for
from fuseline.tools.report import FallbackReport, KernelReport, Report
from fuseline.tools.timing import clock, race

STEPS = 5


class Observed(NamedTuple):
    model: str
    training: bool
    fallbacks_run_in: str
    steps: list[tuple[float, list[Event]]]
    """The seconds and the instructions of each."""
    convolutions: tuple[int, int]
    """All, and ours."""


def explain(model: Any, /, *inputs: Any, **keywords: Any) -> Report:
    """Times each kernel of the compiled model on these inputs, beside its prediction.

    It takes a module, a loaded model or a model's file. For a module in training mode that is a forward and a backward
    pass, and otherwise inference. It runs a copy, so the weights, buffers, gradients and random state stay as they are,
    and the module need not be compiled. For a global module all ranks call it, and each gets the memory and the traffic
    of all.
    """
    if loaded := as_loaded(model, "explain"):
        arrays = inputs_for(loaded, inputs, keywords)
        _, *steps = (timed_call(loaded, arrays) for _ in range(1 + STEPS))
        observed = Observed(loaded.name, False, loaded.fallbacks_run_in, steps, convolutions_in(steps[-1][1]))
        return report_of(observed, loaded.options(), _numpy_ceilings)
    from fuseline.tools.stepping import explain_module

    return explain_module(model, inputs, keywords)


def timed_call(model: LoadedModel, arrays: list[Array]) -> tuple[float, list[Event]]:
    with recording() as events:
        start = clock()
        model.compute(arrays)
        return clock() - start, events


def _numpy_ceilings(_: Machine) -> Ceilings:
    """NumPy multiplies matrices on all cores, and adds on one."""
    matrix, stream = numpy.ones((1280, 1280), numpy.float32), numpy.ones((2, 1 << 24), numpy.float32)
    times = race(
        {"product": lambda: matrix @ matrix, "sum": lambda: numpy.add(stream[0], stream[1], out=stream[0])}, range(5)
    )
    return Ceilings(2 * len(matrix) ** 3 / times["product"] / default_threads(), 3 * stream[0].nbytes / times["sum"])


def report_of(observed: Observed, options: Options, measure_ceilings: Callable[[Machine], Ceilings]) -> Report:
    machine, steps = options.machine, observed.steps
    # A model may take another path on each call; those that took the last one's are comparable.
    instructions = [event.instruction for event in steps[-1][1]]
    steps = [(total, events) for total, events in steps if [event.instruction for event in events] == instructions]
    times = [statistics.median(events[index].seconds for _, events in steps) for index in range(len(instructions))]
    built_in = machine.profile.ceilings is BUILT_IN.ceilings
    ceilings = measure_ceilings(machine) if built_in else machine.profile.ceilings
    kernels, fallbacks = [], []
    for instruction, measured in _with_weights_packed(instructions, times):
        if isinstance(instruction, Launch):
            kernels.append(_kernel_report(instruction, measured, options, ceilings))
        else:
            operation = instruction.operation
            fallbacks.append(FallbackReport(operation.name, operation.reason, measured, _layers(instruction)))
    return Report(
        model=observed.model,
        training=observed.training,
        target=machine.target.name,
        threads=machine.threads,
        calibrated=not built_in and not machine.target.is_gpu,
        peak_flops_per_second=ceilings.flops_per_second * machine.threads,
        peak_bytes_per_second=ceilings.bytes_per_second * machine.threads,
        kernels=kernels,
        fallbacks=fallbacks,
        uncaptured_seconds=statistics.median(total - sum(e.seconds for e in events) for total, events in steps),
        peak_bytes=peak_bytes(instructions),
        convolutions=observed.convolutions[0],
        convolutions_in_kernels=observed.convolutions[1],
        fallbacks_run_in=observed.fallbacks_run_in,
    )


def _with_weights_packed(instructions: list[Instruction], times: list[float]) -> Iterator[tuple[Instruction, float]]:
    """Packing comes just before its convolution, unless weights are frozen, and unpacking just after."""
    kinds = [type(i.kernel) if isinstance(i, Launch) else Fallback for i in instructions]
    for index, (instruction, kind) in enumerate(zip(instructions, kinds, strict=True)):
        if kind not in (Pack, Unpack):
            packs = len(list(takewhile(lambda earlier: earlier is Pack, reversed(kinds[:index][-2:]))))
            unpacks = kinds[index + 1 : index + 2] == [Unpack]
            yield instruction, sum(times[index - packs : index + 1 + unpacks])


def _kernel_report(launch: Launch, measured: float, options: Options, ceilings: Ceilings) -> KernelReport:
    kernel, machine, asked = launch.kernel, options.machine, demand_in_run(launch, options.machine)
    assert asked is not None
    predicted, runner_up, runner_up_seconds = seconds(asked.work, machine), None, None
    kind = algorithm = kind_of(launch)
    if isinstance(kernel, Tiled):
        gradient = isinstance(kernel, CorrelateGradient)
        convolution, tile = kernel.convolution, kernel.schedule.tile
        algorithm = algorithm_name(tile, convolution.channelwise)
        ranking = rank_schedules(convolution, launch.batch, gradient, machine, options.winograd)
        if other := next((ranked for ranked in ranking if ranked.schedule.tile != tile), None):
            # What is fused in costs about the same under either.
            bare = seconds(convolution_work(convolution, launch.batch, gradient, kernel.schedule, machine), machine)
            runner_up = algorithm_name(other.schedule.tile, convolution.channelwise)
            runner_up_seconds = predicted + other.seconds - bare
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
