"""Fits the cost function's unit times to this machine, and prints them as they stand in `perf/cost.py`.

It times convolutions that are in none of the workloads, each under schedules near to and far from the
planner's choice, then solves for the unit times with the least relative error.
"""

import argparse
import pickle
import random
import statistics
import timeit
from functools import partial
from pathlib import Path

import numpy
import torch

from fuseline.compiler.cpu.runner import Runner
from fuseline.compiler.driver import current_options
from fuseline.compiler.plan.planner import make_plan
from fuseline.compiler.plan.schedule import spaces
from fuseline.ir.builder import Builder
from fuseline.ir.graph import Graph, Statistic, Window
from fuseline.ir.layout import channels_last, dense_strides
from fuseline.perf.convolution import correlate_work, gradient_work
from fuseline.perf.cost import UNIT_SECONDS, Work

STIFFNESS = 0.7
# batch, input channels, output channels, extent, taps, stride
LAYERS = [
    (2, 32, 32, (24, 40, 40), (3, 3, 3), 1),
    (1, 16, 16, (40, 56, 56), (3, 3, 3), 1),
    (1, 48, 16, (32, 48, 48), (3, 3, 3), 1),
    (2, 64, 64, (12, 20, 20), (3, 3, 3), 1),
    (1, 128, 64, (12, 20, 20), (3, 3, 3), 1),
    (2, 128, 128, (8, 12, 12), (3, 3, 3), 1),
    (2, 32, 64, (24, 40, 40), (3, 3, 3), 2),
    (2, 64, 128, (12, 20, 20), (3, 3, 3), 2),
    (2, 2, 32, (24, 48, 48), (3, 3, 3), 1),
    (2, 64, 32, (16, 40, 40), (1, 1, 1), 1),
    (4, 64, 64, (1, 64, 64), (1, 3, 3), 1),
    (6, 256, 256, (1, 16, 16), (1, 3, 3), 1),
]


def build(layer, kind):
    batch, inputs, outputs, extent, taps, stride = layer
    window = Window(taps, (stride,) * 3, tuple(size // 2 for size in taps))
    shapes = (batch, inputs, *extent), (batch, outputs, *(size // stride for size in extent))
    builder, weight_shape = Builder(), (outputs, inputs, *taps)
    x, y = (builder.tensor(shape, channels_last(shape)) for shape in shapes)
    weight = builder.tensor(weight_shape, dense_strides(weight_shape))
    if kind == "weight gradient":
        field = builder.weight_gradient(builder.field(x), builder.field(y), window)
        results = (builder.export(field, weight.shape, weight.strides),)
    else:
        source, like = (y, x) if kind == "input gradient" else (x, y)
        field = builder.convolve(builder.field(source), builder.field(weight), window, source is y, like.shape)
        mean, _, _ = builder.reduce(Statistic.MOMENTS, field, over_batch=True)
        results = builder.export(field, like.shape, like.strides), builder.export(mean, like.shape[1:2], (1,))
    return Graph((x, y, weight), tuple(builder.nodes), results)


def measure(graph, machine, candidates, generator):
    """Times several schedules of the graph's convolution, interleaved."""
    problems, runners, options = [], [], []

    def scheduler(convolution, batch, gradient, _):
        if not options:
            options.extend(spaces(convolution, batch, gradient, machine, winograd=True))
            options.sort(key=lambda space: space.seconds(space.start()))
        space = options[int(generator.random() ** 2 * len(options))]
        point = list(space.descend(space.start()))
        for axis in generator.sample(range(len(point)), generator.choice([0, 1, 2, 3])):
            point[axis] = min(max(point[axis] + generator.choice([-2, -1, 1, 2]), 0), len(space.options[axis]) - 1)
        problems.append((gradient, convolution, batch, space.schedule(tuple(point))))
        return problems[-1][-1]

    for _ in range(candidates):
        runners.append(Runner(make_plan(graph, machine, scheduler).forward, machine.target))
    tensors = [torch.empty_strided(value.shape, value.strides).normal_() for value in graph.inputs]
    square = torch.randn(768, 768)
    calls = [lambda: square @ square, *(partial(lambda run: run(list(tensors)), runner) for runner in runners)]
    rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(7)]
    yardstick, *times = map(statistics.median, zip(*rounds, strict=True))
    return yardstick, list(zip(problems, times, strict=True))


def fit(timings, machine):
    # A shared machine changes speed from minute to minute, which the matrix product timed with each group shows.
    quickest = min(yardstick for yardstick, _ in timings)
    groups = [[(problem, time * quickest / yardstick) for problem, time in group] for yardstick, group in timings]
    rows = []
    for (gradient, *problem), seconds in (sample for group in groups for sample in group):
        work, tasks = (gradient_work if gradient else correlate_work)(*problem, machine)
        rows.append(numpy.array(work) / tasks * -(-tasks // machine.threads) / seconds)
    terms, present = numpy.array(rows), numpy.array(UNIT_SECONDS)
    # Terms that rise and fall together cannot be told apart, so each is held lightly to its present value.
    system = numpy.vstack([terms * present, STIFFNESS * numpy.eye(len(present))])
    wanted = numpy.concatenate([numpy.ones(len(terms)), numpy.full(len(present), STIFFNESS)])
    units = present * numpy.linalg.lstsq(system, wanted, rcond=None)[0].clip(0.1)
    ratios = iter(terms @ units)
    errors, regrets = [], []
    for group in groups:
        pairs = [(next(ratios) * seconds, seconds) for _, seconds in group]
        errors += [abs(predicted / seconds - 1) for predicted, seconds in pairs]
        regrets.append(min(pairs)[1] / min(seconds for _, seconds in pairs) - 1)
    print("Work(", *(f"    {name}={unit:.2g}," for name, unit in zip(Work._fields, units, strict=True)), ")", sep="\n")
    print(
        f"On the fitted schedules: median error {statistics.median(errors):.0%}, regret {statistics.mean(regrets):.0%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=20, help="schedules to time for each convolution")
    parser.add_argument("--timings", type=Path, help="a file that keeps the timings, to refit after changing a term")
    options = parser.parse_args()
    machine, generator = current_options().machine, random.Random(0)
    if options.timings and options.timings.exists():
        groups = pickle.loads(options.timings.read_bytes())
    else:
        kinds = {1: ("forward", "weight gradient"), 2: ("forward", "weight gradient", "input gradient")}
        graphs = [build(layer, kind) for layer in LAYERS for kind in kinds[layer[-1]]]
        groups = [measure(graph, machine, options.candidates, generator) for graph in graphs]
        if options.timings:
            options.timings.write_bytes(pickle.dumps(groups))
    fit(groups, machine)


if __name__ == "__main__":
    main()
