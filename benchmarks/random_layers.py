"""Is Fuseline ever slower? Seeded random layers and small blocks, against the faster of eager's two layouts.

It plans without calibration, checks results before it times them, and exits with 1 if a case is under 0.9×.
"""

import argparse
import copy
import itertools
import math
import os
import random
import statistics
import sys
import tempfile
import timeit
from typing import NamedTuple

import torch
from torch import nn

import fuseline
from fuseline.tools.outcomes import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE
from fuseline.tools.timing import favour_peers, race

LEAST_SPEEDUP = 0.9
SHORTEST_SECONDS, LONGEST_SECONDS, RACE_SECONDS = 1e-3, 0.15, 0.15
MOST_FLOPS, MOST_NUMBERS, MOST_WEIGHTS = 3e9, 6e6, 8e6
CHANNELS = 1, 2, 3, 4, 5, 8, 12, 16, 21, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512
LONGEST_SIDE = {1: 16384, 2: 256, 3: 64}
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Case(NamedTuple):
    name: str
    model: nn.Module
    x: torch.Tensor


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def draw(chance):
    """None if it is too large."""
    pick, axes = chance.choice, chance.randint(1, 3)
    inputs, outputs, batch = pick(CHANNELS), pick(CHANNELS), pick([1, 1, 2, 4, 8])
    side = round(math.exp(chance.uniform(math.log(4), math.log(LONGEST_SIDE[axes]))))
    taps, stride, dilation = pick([1, 2, 3, 3, 3, 4, 5, 7]), pick([1, 1, 1, 2, 2, 3, 4]), pick([1, 1, 1, 1, 2, 4, 12])
    grouping, kind = (
        pick(["dense", "dense", "dense", "some", "depthwise"]),
        pick(["layer", "layer", "layer", "transposed", "normed", "residual", "mixer"]),
    )
    if kind in ("residual", "mixer"):
        outputs, taps, stride = inputs, taps | 1, 1
    if grouping == "depthwise":
        outputs = inputs * (pick([1, 1, 1, 2]) if kind not in ("residual", "mixer") else 1)
    common = [count for count in range(1, inputs + 1) if inputs % count == outputs % count == 0]
    groups = {"dense": 1, "some": pick(common), "depthwise": inputs}[grouping]
    dilation = dilation if taps > 1 else 1
    voxels, weights = batch * side**axes, inputs * outputs // groups * taps**axes
    results = voxels * stride**axes if kind == "transposed" else voxels / stride**axes
    flops = 2 * min(voxels, results) * (weights + 8 * inputs**2 * (kind == "mixer"))
    numbers = max(voxels * inputs * (4 if kind == "mixer" else 1), results * outputs)
    if flops > MOST_FLOPS or numbers > MOST_NUMBERS or weights > MOST_WEIGHTS or side <= 2 * stride:
        return None

    def convolution():
        layer = getattr(nn, f"Conv{'Transpose' * (kind == 'transposed')}{axes}d")
        return layer(inputs, outputs, taps, stride, (taps - 1) * dilation // 2, groups=groups, dilation=dilation)

    layers = [convolution()]
    if kind in ("normed", "residual"):
        norm = pick([getattr(nn, f"BatchNorm{axes}d")(outputs), nn.GroupNorm(1, outputs)])
        layers += [norm, pick([nn.ReLU(), nn.GELU(), nn.SiLU()]), *([convolution()] if kind == "residual" else [])]
    if kind == "mixer":
        widen, narrow = nn.Linear(inputs, 4 * inputs), nn.Linear(4 * inputs, inputs)
        layers.append(ChannelsLast(nn.LayerNorm(inputs), widen, nn.GELU(), narrow))
    model = (Residual if kind in ("residual", "mixer") else nn.Sequential)(*layers)
    name = (
        f"{kind} {axes}D, {inputs} to {outputs} in {groups} groups, {taps} taps, stride {stride}, "
        f"dilation {dilation}, {batch} × side {side}"
    )
    return Case(name, model, torch.randn(batch, inputs, *[side] * axes))


def step_of(model, x, gradient):
    """A function that returns the output and, in training, all gradients."""
    x = x.detach().requires_grad_(gradient is not None)

    def step():
        with torch.set_grad_enabled(gradient is not None):
            y = model(x)
            return [y] if gradient is None else [y, *torch.autograd.grad(y, [x, *model.parameters()], gradient)]

    return step


def crashes(layer):
    """In channels-last, PyTorch 2.13 corrupts its heap in such a layer's backward pass, without Fuseline too."""
    is_thin = layer.in_channels // layer.groups < 16
    return type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.stride != (1, 1) and is_thin


def eager_steps(case, training):
    """Each layout gets its input and its gradient as it likes them."""
    steps, model = {}, case.model.train(training)
    with torch.no_grad():
        gradient = torch.randn(copy.deepcopy(model)(case.x).shape) if training else None
    # One channel lies the same in both layouts.
    other = FORMATS.get(case.x.dim()) if case.x.shape[1] > 1 and not (training and crashes(model[0])) else None
    for layout in (torch.contiguous_format, *filter(None, [other])):
        x, incoming = (None if each is None else each.to(memory_format=layout) for each in (case.x, gradient))
        steps[layout] = step_of(copy.deepcopy(model).to(memory_format=layout), x, incoming)
    return steps, gradient


def seconds_of(step):
    """The least of a few, unless it is long anyway."""
    step()
    first = timeit.timeit(step, number=1)
    return first if first > 10 * SHORTEST_SECONDS else min(timeit.repeat(step, number=1, repeat=3))


def speedup(case, training):
    """Over the faster layout and over the one that Fuseline is given, and its own seconds."""
    steps, gradient = eager_steps(case, training)
    ours = step_of(fuseline.compile(copy.deepcopy(case.model), freeze=not training), case.x, gradient)
    results, expected = ours(), steps[torch.contiguous_format]()
    for part, tolerance in (slice(1), OUTPUT_TOLERANCE), (slice(1, None), GRADIENT_TOLERANCE):
        if results[part]:
            found, wanted = (torch.cat([each.flatten() for each in group[part]]) for group in (results, expected))
            if not (found - wanted).norm() <= tolerance * wanted.norm():
                sys.exit(f"{case.name}: the results differ by {(found - wanted).norm() / wanted.norm():.1e}")
    times = {name: seconds_of(step) for name, step in steps.items()}
    steps = {name: step for name, step in steps.items() if times[name] < 3 * min(times.values())}
    rounds = max(3, min(40, int(RACE_SECONDS / min(times.values()) / 2)))
    for length in rounds, 5 * rounds:
        seconds = race(steps | {"ours": ours}, range(length))
        own = seconds.pop("ours")
        # A close call gets a longer race, which then stands.
        if min(seconds.values()) > 1.1 * own:
            break
    return min(seconds.values()) / own, (times | seconds)[torch.contiguous_format] / own, own


def cases(seed):
    """With the number of its draw, which is the same on every machine. Which draws are long enough is not."""
    chance = random.Random(seed)
    for number in itertools.count():
        torch.manual_seed(chance.getrandbits(32))
        if case := draw(chance):
            steps, _ = eager_steps(case, training=False)
            if SHORTEST_SECONDS <= min(map(seconds_of, steps.values())) <= LONGEST_SECONDS:
                yield number, case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--cache", help="a folder in which kernels are kept between runs")
    options = parser.parse_args()
    favour_peers()
    found = {"inference": [], "training": []}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FUSELINE_CACHE"] = options.cache or cache
        for number, case in itertools.islice(cases(options.seed), options.count):
            line = []
            for mode, speedups in found.items():
                *ratios, seconds = speedup(case, mode == "training")
                speedups.append(ratios)
                line.append(f"{mode} {seconds * 1e3:6.1f} ms {ratios[0]:5.2f}× {ratios[1]:5.2f}×")
            print(f"{number:4}  {'  '.join(line)}  {case.name}", flush=True)
            torch.compiler.reset()
    for mode, speedups in found.items():
        for peer, ratios in zip(("the faster layout", "the same layout"), zip(*speedups, strict=True), strict=True):
            mean, slower = statistics.geometric_mean(ratios), sum(ratio < LEAST_SPEEDUP for ratio in ratios)
            print(
                f"{mode}, against {peer}: mean {mean:.2f}×, least {min(ratios):.2f}×, {slower} under {LEAST_SPEEDUP}×"
            )
    sys.exit(any(ratio < LEAST_SPEEDUP for speedups in found.values() for ratio, _ in speedups))


if __name__ == "__main__":
    main()
