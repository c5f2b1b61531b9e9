"""Single operations, ready to be timed, each with what the performance model says that it asks for."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from fuseline.frontends.pytorch.driver import runner_for
from fuseline.ir import normalization
from fuseline.ir.builder import Builder
from fuseline.ir.layout import channels_last, dense_strides
from fuseline.ir.terms import Shape, Value, Window
from fuseline.ir.tiling import Convolution, Schedule, describe_convolution
from fuseline.perf.built_in import Ceilings
from fuseline.perf.demands import demand, library_demand
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import Scheduler, choose_schedule, filling_vectors
from fuseline.perf.work import FLOAT_BYTES, Demand
from fuseline.plan.planner import make_plan

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input gradient", "weight gradient"


@dataclass(frozen=True)
class Probe:
    run: Callable[[], object]
    demands: tuple[Demand, ...]


@dataclass(frozen=True)
class Layer:
    """A convolution that keeps its input's size, but for its stride."""

    batch: int
    inputs: int
    outputs: int
    extent: Shape
    taps: Shape = (3, 3, 3)
    stride: Shape = (1, 1, 1)
    dilation: int = 1
    groups: int = 1

    @property
    def window(self) -> Window:
        gaps = tuple(self.dilation if size > 1 else 1 for size in self.taps)
        padding = tuple(size // 2 * self.dilation for size in self.taps)
        return Window(self.taps, self.stride, padding, gaps, self.groups)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the input, the output and the weight."""
        result = (self.batch, self.outputs, *self.window.outputs(self.extent))
        return (self.batch, self.inputs, *self.extent), result, (self.outputs, self.inputs // self.groups, *self.taps)

    def convolution(self, kind: str, machine: Machine) -> Convolution:
        x, y, _ = self.shapes
        backward = kind == INPUT_GRADIENT
        described, _ = describe_convolution(*((y, x) if backward else (x, y)), self.window, transposed=backward)
        return filling_vectors(described, self.batch, kind == WEIGHT_GRADIENT, machine)


class Prober:
    """Probes share their operands, so that hundreds of them fit in memory."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        generator = torch.Generator().manual_seed(0)
        self._numbers = cache(lambda size, _: torch.rand(size, generator=generator))

    def tensor(self, shape: Shape, strides: Shape | None = None, copy: int = 0) -> Tensor:
        return self._numbers(1 << prod(shape).bit_length(), copy).as_strided(shape, strides or dense_strides(shape))

    def convolution(self, layer: Layer, kind: str, schedule: Schedule) -> Probe:
        builder = Builder()
        builder.typical_batch = layer.batch
        strides = dense_strides if layer.convolution(kind, self.machine).planar else channels_last
        x, y = (builder.input(shape, strides(shape)) for shape in layer.shapes[:2])
        weight = builder.input(layer.shapes[2], dense_strides(layer.shapes[2]))
        if kind == WEIGHT_GRADIENT:
            field, like = builder.weight_gradient(builder.field(x), builder.field(y), layer.window), weight
        else:
            source, like = (y, x) if kind == INPUT_GRADIENT else (x, y)
            field = builder.convolve(
                builder.field(source), builder.field(weight), layer.window, source is y, like.shape
            )
        return self._probe(builder, field, like, scheduler=lambda *_: schedule)

    def library_convolution(self, layer: Layer, kind: str) -> Probe:
        """PyTorch's own kernel, on contiguous tensors."""
        x, y, weight = (self.tensor(shape, copy=copy) for copy, shape in enumerate(layer.shapes))
        geometry: list[Any] = [
            layer.stride,
            layer.window.padding,
            layer.window.dilation,
            False,
            (0, 0, 0),
            layer.groups,
        ]
        if kind == FORWARD:
            run, result = partial(torch.convolution, x, weight, None, *geometry), y
        else:
            wanted = [kind == INPUT_GRADIENT, kind == WEIGHT_GRADIENT, False]
            run = partial(torch.ops.aten.convolution_backward, y, x, weight, None, *geometry, wanted)
            result = x if kind == INPUT_GRADIENT else weight
        flops, total = 2 * y.numel() * weight[0].numel(), x.nbytes + y.nbytes + weight.nbytes
        return Probe(run, (library_demand(flops, total - result.nbytes, result.nbytes, is_convolution=True),))

    def matrix_product(self, rows: int, inner: int, columns: int) -> Probe:
        left, right = self.tensor((rows, inner)), self.tensor((inner, columns), copy=1)
        sizes = left.nbytes + right.nbytes, FLOAT_BYTES * rows * columns
        return Probe(lambda: left @ right, (library_demand(2 * rows * inner * columns, *sizes, is_convolution=False),))

    def norm(self, shape: Shape) -> Probe:
        builder = Builder()
        x = builder.input(shape, channels_last(shape))
        moments = normalization.measure(builder, builder.field(x), normalization.BATCH_SCOPE, 1e-5)
        return self._probe(builder, normalization.normalize(builder, builder.field(x), moments, None, None), x)

    def pointwise(self, shape: Shape) -> Probe:
        builder = Builder()
        left, right = (builder.input(shape, channels_last(shape)) for _ in range(2))
        return self._probe(builder, builder.add(builder.field(left), builder.field(right)), left)

    def conversion(self, shape: Shape, to_channels_last: bool) -> Probe:
        builder = Builder()
        before, after = (dense_strides, channels_last) if to_channels_last else (channels_last, dense_strides)
        source, like = builder.input(shape, before(shape)), builder.tensor(shape, after(shape))
        return self._probe(builder, builder.field(source), like)

    def _probe(self, builder: Builder, field: Value, like: Value, scheduler: Scheduler = choose_schedule) -> Probe:
        result = builder.export(field, like.shape, like.strides or ())
        program = make_plan(builder.graph([result]), self.machine, scheduler).forward
        runner = runner_for(program, self.machine)
        tensors = [self.tensor(value.shape, value.strides, copy) for copy, value in enumerate(builder.inputs)]
        demands = (demand(instruction, self.machine) for instruction in program.instructions)
        return Probe(lambda: runner(list(tensors)), tuple(filter(None, demands)))


def time_probes(probes: Sequence[Probe], rounds: Iterable[object]) -> list[float]:
    """Each round times them all, so a slow spell of the machine hits them alike. Returns the medians."""
    times: list[list[float]] = [[] for _ in probes]
    for _ in rounds:
        for probe, samples in zip(probes, times, strict=True):
            start = time.perf_counter()
            probe.run()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def measure_ceilings(machine: Machine) -> Ceilings:
    """The best of a few runs of a large matrix product, and of our own streaming over more than the caches hold."""
    prober = Prober(machine)
    samples = max(2, min(machine.level3_bytes, 128 << 20) >> 22)
    product, stream = prober.matrix_product(1536, 1024, 1536), prober.pointwise((samples, 32, 32, 32, 32))
    best = [min(time_probes([probe], range(1))[0] for _ in range(7)) * machine.threads for probe in (product, stream)]
    return Ceilings(product.demands[0].flops / best[0], stream.demands[0].moved_bytes / best[1])
