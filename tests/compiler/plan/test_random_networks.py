"""Networks wired at random, which bring the planner to fusions that nobody thought of."""

import pytest
import torch
from hypothesis import given, strategies
from support import Function, assert_matches_float64, channels_last, on_target, randomized, targets
from torch import nn

pytestmark = pytest.mark.usefixtures("guarded_buffers")


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class RandomNetwork(nn.Module):
    """Each step reads one or two earlier fields, all of the same extent."""

    def __init__(self, random, inputs):
        super().__init__()
        self.layers, self.steps, widths = nn.ModuleList(), [], [inputs]
        for _ in range(random.randint(3, 10)):
            first = max(random.randrange(len(widths)), random.randrange(len(widths)))
            width, new = widths[first], random.choice([1, 3, 7, 16, 17, 32])
            kind = random.choice(["layer", "layer", "layer", "add", "multiply", "cat", "gate"])
            second = random.choice([index for index, other in enumerate(widths) if other == width or kind == "cat"])
            layer, result = random.choice(
                [
                    (nn.Conv2d(width, new, 3, padding=1), new),
                    (nn.Conv2d(width, new, 1, bias=False), new),
                    (nn.Sequential(nn.Conv2d(width, 8, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, new, 2, 2)), new),
                    (nn.Sequential(nn.Conv2d(width, new, 3, padding=1), nn.BatchNorm2d(new), nn.ReLU()), new),
                    (nn.Sequential(nn.InstanceNorm2d(width, affine=True), nn.LeakyReLU(inplace=True)), width),
                    (nn.BatchNorm2d(width).eval(), width),
                    (nn.LeakyReLU(0.3), width),
                    (nn.Sequential(nn.Conv2d(width, new, 3, padding=5, dilation=5), nn.BatchNorm2d(new)), new),
                    (nn.Sequential(nn.Conv2d(width, 2 * width, 1, groups=width), nn.Conv2d(2 * width, new, 1)), new),
                    (ChannelsLast(nn.Linear(width, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, new)), new),
                    (nn.Sequential(nn.Conv2d(width, width, 5, 1, 4, 2, groups=width), nn.SiLU()), width),
                    (ChannelsLast(nn.RMSNorm(width, 1e-2), Function(lambda _, x: x.roll((2, -1), (1, 2)))), width),
                    (nn.Sequential(nn.AvgPool2d(2), nn.GELU(), nn.Upsample(scale_factor=2, mode="bilinear")), width),
                    (nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(width, new, 3), nn.Tanh()), new),
                    (nn.Sequential(nn.Conv2d(width, 7, 1), nn.Softmax(1), nn.Conv2d(7, new, 1), nn.ELU()), new),
                ]
            )
            self.layers.append(layer if kind == "layer" else nn.Identity())
            self.steps.append((kind, first, second))
            widths.append({"layer": result, "cat": width + widths[second]}.get(kind, width))
        self.widths = widths
        self.outputs = sorted({len(self.steps), random.randint(1, len(self.steps))})

    def forward(self, x):
        fields = [x]
        for layer, (kind, first, second) in zip(self.layers, self.steps, strict=True):
            a, b = fields[first], fields[second]
            if kind == "layer":
                fields.append(layer(a))
            elif kind == "cat":
                fields.append(torch.cat([a, b], 1))
            elif kind == "gate":
                fields.append(a * (1 + b.mean([2, 3], keepdim=True)))
            else:
                fields.append(a + b if kind == "add" else a * b)
        return [fields[index] for index in self.outputs]


@given(strategies.randoms(use_true_random=True), targets)
def test_random_networks_match_float64(random, target):
    torch.manual_seed(random.randrange(1000))
    channels = random.choice([3, 16, 17])
    # Fusions are decided by their cost, so small and large fields take different ways.
    x = torch.randn(random.randint(1, 3), channels, *random.choice([(6, 10), (36, 44)]))
    model = randomized(RandomNetwork(random, channels))
    # One channel is both contiguous and channels-last, and PyTorch's tracer and kernels break the tie differently.
    with on_target(target):
        assert_matches_float64(model, random.choice([x, channels_last(x)]), check_strides=1 not in model.widths)
