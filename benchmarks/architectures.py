"""Networks beyond dense 3×3×3 convolution, against the peers. It needs `monai` and `einops`.

Results are checked against eager's before they are timed.
"""

import argparse
import tempfile
import warnings

import torch
from monai.networks import blocks, nets
from torch import nn

from fuseline.tools.bench import Heat, bench
from fuseline.tools.bench_files import FileHeat, bench_file
from fuseline.tools.names import EAGER, OURS, PEERS
from fuseline.tools.subjects import Subject

MODES = "training", "inference", "onnx"
LAYOUTS = EAGER, "channels-last"


def _meshnet(width):
    network = nn.Sequential()
    for index, power in enumerate([*range(4), *range(4, -1, -1)]):
        dilated = nn.Conv3d(width if index else 1, width, 3, padding=2**power, dilation=2**power)
        network.extend([dilated, nn.BatchNorm3d(width), nn.ReLU()])
    return network.append(nn.Conv3d(width, 3, 1))


def meshnet21():
    return _meshnet(21)


def meshnet5():
    return _meshnet(5)


def aspp():
    return blocks.SimpleASPP(3, 128, 64, dilations=(1, 6, 12, 18))


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def uxnet(width=48):
    def block():
        widen, narrow = nn.Conv3d(width, 4 * width, 1, groups=width), nn.Conv3d(4 * width, width, 1, groups=width)
        depthwise = nn.Conv3d(width, width, 7, padding=3, groups=width)
        return Residual(depthwise, ChannelsLast(nn.LayerNorm(width)), widen, nn.GELU(), narrow)

    return nn.Sequential(block(), block())


def convnext(width=48):
    def block():
        layers = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        return Residual(nn.Conv3d(width, width, 7, padding=3, groups=width), ChannelsLast(*layers))

    return nn.Sequential(block(), block())


def mednext():
    depths = {"blocks_down": (1, 1), "blocks_bottleneck": 1, "blocks_up": (1, 1)}
    return nets.MedNeXt(3, 32, 1, 3, kernel_size=5, use_residual_connection=True, **depths)


def swin_unetr():
    return nets.SwinUNETR(1, 3, feature_size=24)


class Diffusion(nets.DiffusionModelUNet):
    def forward(self, x):
        return super().forward(x, torch.full(x.shape[:1], 10))


def diffusion():
    network = Diffusion(3, 3, 3, 1, (32, 64, 128), (False, True, True), num_head_channels=(0, 32, 32))
    # Some layers start as zeros, behind which any result would pass.
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d) and not layer.weight.any():
            layer.reset_parameters()
    return network


def vit():
    return nets.ViT(1, 48, 8, 384, 1536, 4, 6)


INPUTS = {
    aspp: (2, 128, 16, 16, 16),
    meshnet21: (1, 1, 48, 48, 48),
    meshnet5: (1, 1, 64, 64, 64),
    uxnet: (2, 48, 24, 24, 24),
    convnext: (2, 48, 24, 24, 24),
    mednext: (1, 1, 32, 32, 32),
    swin_unetr: (1, 1, 64, 64, 64),
    diffusion: (1, 3, 24, 24, 24),
    vit: (2, 1, 48, 48, 48),
}


def as_file(build, rounds):
    """Exported, and run by `fuseline.load` beside the other runtimes."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = f"{folder}/model.onnx"
        torch.onnx.export(build().eval(), (torch.randn(INPUTS[build]),), path, dynamo=False)
        return bench_file(FileHeat(path, [INPUTS[build]], None), PEERS, rounds, footprints=False)


def main():
    named = {build.__name__: build for build in INPUTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=named, default=list(named))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="beside eager's two layouts")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name in options.networks:
        for mode in options.modes:
            if mode == "onnx":
                outcome = as_file(named[name], options.rounds)
            else:
                subject = Subject(f"{__file__}:{name}", INPUTS[named[name]])
                heat = Heat(subject, mode == "training", torch.get_num_threads())
                outcome = bench(heat, [*LAYOUTS, *options.peers], options.rounds, footprints=False)
            seconds = outcome.seconds
            line = ", ".join(f"{peer} {each * 1e3:.1f} ms" for peer, each in seconds.items())
            if OURS in seconds:
                if eager := [seconds[layout] for layout in LAYOUTS if layout in seconds]:
                    line += f"; {min(eager) / seconds[OURS]:.2f}× eager"
                line += f"; {outcome.speedup:.2f}× the fastest peer"
            print(f"{name}, {mode}: {line}; not timed: {outcome.absent or 'none'}", flush=True)


if __name__ == "__main__":
    main()
