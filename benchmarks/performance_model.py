"""How well the performance model predicts and chooses, on layers that calibration never saw.

Run `fuseline calibrate` first. For each kernel it times the best schedule of every algorithm and PyTorch's own
kernel, then times the winner again beside the planner's two choices, so that luck does not count as regret.
"""

import argparse
import statistics
from dataclasses import replace

import fuseline
from fuseline.perf.built_in import BUILT_IN
from fuseline.perf.cost import seconds
from fuseline.perf.delegation import Layer as Pass
from fuseline.perf.delegation import delegation_saves
from fuseline.perf.machine import current_machine
from fuseline.perf.schedule import choose_schedule, spaces
from fuseline.tools.probes import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, Probe, Prober, time_probes
from fuseline.tools.subjects import Subject
from fuseline.tools.workloads import WORKLOADS

POINT, FLAT, HALVED, FLAT_HALVED = (1, 1, 1), (1, 3, 3), (2, 2, 2), (1, 2, 2)
LAYERS = {
    "nnU-Net": [
        Layer(1, 1, 32, (20, 64, 56), FLAT),
        Layer(1, 64, 32, (10, 40, 32)),
        Layer(1, 32, 64, (20, 48, 40), stride=FLAT_HALVED),
        Layer(2, 128, 256, (10, 12, 10), stride=HALVED),
        Layer(2, 320, 320, (5, 4, 4)),
    ],
    "SegResNet": [
        Layer(1, 8, 8, (48, 48, 40)),
        Layer(1, 8, 16, (48, 48, 48), stride=HALVED),
        Layer(1, 32, 16, (24, 24, 24), POINT),
    ],
    "V-Net": [Layer(1, 16, 16, (16, 24, 24), (5, 5, 5)), Layer(1, 64, 64, (6, 8, 8), (5, 5, 5))],
    "DenseNet 3D": [Layer(2, 224, 128, (12, 12, 12), POINT), Layer(2, 128, 32, (12, 12, 12))],
    "C3D": [Layer(1, 64, 128, (8, 14, 14))],
    "R(2+1)D": [Layer(1, 64, 144, (8, 28, 28), FLAT), Layer(1, 144, 64, (8, 28, 28), (3, 1, 1))],
    "ResNet-50": [
        Layer(4, 256, 64, (1, 56, 56), POINT),
        Layer(4, 128, 512, (1, 28, 28), POINT),
        Layer(4, 2048, 512, (1, 7, 7), POINT),
        Layer(4, 256, 256, (1, 28, 28), FLAT, FLAT_HALVED),
        Layer(2, 512, 1024, (1, 28, 28), POINT, FLAT_HALVED),
    ],
    "VGG": [Layer(1, 64, 128, (1, 112, 112), FLAT), Layer(1, 512, 512, (1, 14, 14), FLAT)],
    "2D U-Net": [Layer(1, 32, 32, (1, 200, 200), FLAT), Layer(2, 96, 48, (1, 60, 60), FLAT)],
    "Inception": [Layer(4, 48, 64, (1, 35, 35), (1, 5, 5)), Layer(4, 160, 192, (1, 17, 17), (1, 1, 7))],
    "wav2vec": [Layer(1, 512, 512, (1, 1, 1600), (1, 1, 3), (1, 1, 2))],
}
BEYOND_DENSE = {
    "MeshNet": [
        Layer(1, 21, 21, (40, 40, 40), dilation=2),
        Layer(1, 21, 21, (40, 40, 40), dilation=8),
        Layer(1, 5, 5, (56, 56, 56)),
        Layer(1, 5, 5, (56, 56, 56), dilation=4),
    ],
    "DeepLab": [Layer(2, 96, 64, (14, 14, 14), dilation=6), Layer(1, 256, 256, (1, 33, 33), FLAT, dilation=12)],
    "HighRes3DNet": [Layer(1, 32, 32, (28, 28, 28), dilation=2)],
    "UX-Net": [Layer(1, 96, 96, (20, 20, 20), (7, 7, 7), groups=96), Layer(2, 48, 192, (20, 20, 20), POINT, groups=48)],
    "MedNeXt": [
        Layer(1, 64, 64, (24, 24, 24), (5, 5, 5), groups=64),
        Layer(1, 32, 32, (40, 40, 40), (5, 5, 5), HALVED, groups=32),
    ],
    "ConvNeXt": [Layer(4, 96, 96, (1, 56, 56), (1, 7, 7), groups=96), Layer(4, 192, 768, (1, 28, 28), POINT)],
    "ResNeXt": [Layer(4, 128, 128, (1, 56, 56), FLAT, groups=32), Layer(4, 512, 512, (1, 14, 14), FLAT, groups=32)],
}
PYTORCH = "PyTorch"


def sides(layer, kind):
    return layer.shapes[1::-1] if kind == INPUT_GRADIENT else layer.shapes[:2]


def choice(layer, kind, machine):
    gradient = kind == WEIGHT_GRADIENT
    if (
        delegation_saves(Pass(*sides(layer, kind), layer.window, kind == INPUT_GRADIENT, gradient), machine, True, True)
        > 0
    ):
        return PYTORCH
    return choose_schedule(layer.convolution(kind, machine), layer.batch, gradient, machine)


def make_probe(prober, layer, kind, candidate):
    if candidate != PYTORCH:
        return prober.convolution(layer, kind, candidate)
    # Between our kernels, PyTorch's needs both of its fields converted.
    source, result = sides(layer, kind)
    parts = (
        prober.conversion(source, False),
        prober.library_convolution(layer, kind),
        prober.conversion(result, kind != WEIGHT_GRADIENT),
    )
    return Probe(lambda: [part.run() for part in parts], tuple(demand for part in parts for demand in part.demands))


def examine(prober, layer, kind):
    """The chosen plan's probe, and its regret with calibration and without."""
    machine = prober.machine
    chosen = [choice(layer, kind, machine), choice(layer, kind, replace(machine, profile=BUILT_IN))]
    algorithms = spaces(layer.convolution(kind, machine), layer.batch, kind == WEIGHT_GRADIENT, machine, winograd=True)
    candidates = [*chosen, PYTORCH, *(space.schedule(space.descend(space.start())) for space in algorithms)]
    probes = {candidate: make_probe(prober, layer, kind, candidate) for candidate in dict.fromkeys(candidates)}
    winner, _ = min(zip(probes, time_probes(list(probes.values()), range(5)), strict=True), key=lambda pair: pair[1])
    finalists = list(dict.fromkeys([*chosen, winner]))
    times = dict(zip(finalists, time_probes([probes[finalist] for finalist in finalists], range(15)), strict=True))
    regrets = [max(0, times[candidate] / times[winner] - 1) for candidate in chosen]
    print(f"{layer}, {kind}: regret {regrets[0]:.0%}, uncalibrated {regrets[1]:.0%}", flush=True)
    if regrets[0] > 0.1:
        print(f"    chose {chosen[0]}\n    best  {winner}")
    return probes[chosen[0]], *regrets


def summarize(name, predictions, times):
    errors = [abs(predicted / time - 1) for predicted, time in zip(predictions, times, strict=True)]
    deciles = statistics.quantiles(errors, n=10)
    print(f"{name}: median error {deciles[4]:.1%}, 90th percentile {deciles[8]:.1%}")


def predicted_seconds(probes, machine):
    return [sum(seconds(demand.work, machine) for demand in probe.demands) for probe in probes]


def whole_networks(probes, machine):
    """The machine's speed may have changed since calibration. The probes, timed just after a network, say how much."""
    for name in WORKLOADS:
        instance, ratios, corrected = Subject(name).build(), [], []
        for _ in range(3):
            kernels = fuseline.explain(instance.model.train(), instance.x).kernels
            drift = sum(time_probes(probes, range(3))) / sum(predicted_seconds(probes, machine))
            ratios.append(sum(k.predicted_seconds for k in kernels) / sum(k.measured_seconds for k in kernels))
            corrected.append(ratios[-1] * drift)
        errors = statistics.median(ratios) - 1, statistics.median(corrected) - 1
        print(f"{name}: summed prediction {errors[0]:+.0%}, and {errors[1]:+.0%} at the machine's present speed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beyond-dense", action="store_true", help="dilated, depthwise, grouped and thin layers")
    options, machine = parser.parse_args(), current_machine()
    if machine.profile is BUILT_IN:
        raise SystemExit("Run `fuseline calibrate` first.")
    prober = Prober(machine)
    kernels = [
        (layer, kind)
        for layers in (BEYOND_DENSE if options.beyond_dense else LAYERS).values()
        for layer in layers
        for kind in (FORWARD, WEIGHT_GRADIENT, INPUT_GRADIENT)[: 2 + (max(layer.stride) > 1)]
    ]
    probes, calibrated, uncalibrated = zip(*(examine(prober, *kernel) for kernel in kernels), strict=True)
    means = statistics.mean(calibrated), statistics.mean(uncalibrated)
    print(f"{len(probes)} kernels. Mean regret {means[0]:.1%}, uncalibrated {means[1]:.1%}")

    times = time_probes(probes, range(15))
    flops, bandwidth = (ceiling * machine.threads for ceiling in machine.profile.ceilings)
    predictions = predicted_seconds(probes, machine)
    for (layer, kind), predicted, time in zip(kernels, predictions, times, strict=True):
        print(f"{layer}, {kind}: predicted {predicted * 1e3:.2f} ms, measured {time * 1e3:.2f} ms")
    summarize("Our model", predictions, times)
    summarize(
        "Plain roofline",
        [sum(max(d.flops / flops, d.moved_bytes / bandwidth) for d in p.demands) for p in probes],
        times,
    )
    if not options.beyond_dense:
        whole_networks(probes, machine)


if __name__ == "__main__":
    main()
