"""Other people's networks, as their libraries build them: their accuracy, what falls back, and their speed.

It needs `monai` and `transformers`, and downloads the weights of microsoft/resnet-50.
"""

import argparse
import statistics

import torch
from monai.networks import nets

import fuseline
from fuseline.tools.bench import Heat, bench
from fuseline.tools.names import OURS, PEERS
from fuseline.tools.subjects import Subject

ROUNDS = 5
MODES = {"training": True, "inference": False}


def unet():
    return nets.UNet(3, 1, 4, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def basic_unet():
    return nets.BasicUNet(3, 1, 4)


def dynunet():
    strides = [1, 2, 2, 2, 2]
    return nets.DynUNet(3, 1, 4, kernel_size=[3] * 5, strides=strides, upsample_kernel_size=strides[1:])


def segresnet():
    return nets.SegResNet(3, in_channels=1, out_channels=4)


def vnet():
    return nets.VNet(3, 1, 4)


def densenet121():
    return nets.DenseNet121(3, 1, 4)


def resnet18():
    return nets.resnet18(spatial_dims=3, n_input_channels=1, num_classes=4)


def resnet50():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


# The input for timing, and a smaller one where float64 has to follow.
INPUTS = {
    unet: ((2, 1, 96, 96, 96), (1, 1, 48, 48, 48)),
    basic_unet: ((1, 1, 64, 64, 64), (1, 1, 33, 34, 35)),
    dynunet: ((1, 1, 64, 64, 64), (1, 1, 32, 32, 32)),
    segresnet: ((1, 1, 96, 96, 96), (1, 1, 32, 32, 32)),
    vnet: ((1, 1, 48, 48, 48), (2, 1, 16, 32, 32)),
    densenet121: ((2, 1, 64, 64, 64), (2, 1, 64, 64, 64)),
    resnet18: ((2, 1, 48, 48, 48), (2, 1, 24, 32, 32)),
    resnet50: ((8, 3, 224, 224), (2, 3, 224, 224)),
}


def accuracy(networks, modes):
    for build in networks:
        for mode in modes:
            torch.manual_seed(0)
            result = fuseline.verify(build().train(MODES[mode]), torch.randn(INPUTS[build][1]))
            worst = max(result.comparisons, key=lambda c: c.error / max(1e-4, 10 * c.eager_error))
            print(
                f"{build.__name__}, {mode}: {'passed' if result else 'FAILED'}; nearest to its limit is {worst.name}, "
                f"at {worst.error:.1e} beside eager's {worst.eager_error:.1e}",
                flush=True,
            )


def speed(networks, modes, peers):
    for mode in modes:
        speedups = {}
        for build in networks:
            subject = Subject(f"{__file__}:{build.__name__}", INPUTS[build][0])
            outcome = bench(Heat(subject, MODES[mode], torch.get_num_threads()), peers, ROUNDS, footprints=False)
            if OURS in outcome.absent:
                raise SystemExit(f"{build.__name__}, {mode}: Fuseline is not timed, because {outcome.absent[OURS]}")
            speedups[build] = outcome.speedup
            times = ", ".join(f"{name} {seconds * 1e3:.0f} ms" for name, seconds in outcome.seconds.items())
            print(
                f"{build.__name__}, {mode}: {times}; {outcome.speedup:.2f}×, {outcome.share_outside:.1%} outside the "
                f"kernels; not timed: {outcome.absent or 'none'}",
                flush=True,
            )
        if volumetric := [speedup for build, speedup in speedups.items() if len(INPUTS[build][0]) == 5]:
            print(f"{mode}, geometric mean of the 3D networks: {statistics.geometric_mean(volumetric):.2f}×")


def main():
    named = {build.__name__: build for build in INPUTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("accuracy", "speed"))
    parser.add_argument("--networks", nargs="+", choices=named, default=list(named))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    networks = [named[name] for name in options.networks]
    if options.part == "speed":
        speed(networks, options.modes, options.peers)
    else:
        accuracy(networks, options.modes)


if __name__ == "__main__":
    main()
