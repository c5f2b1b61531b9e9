"""Races FusedBatchNorm3d with an addend, forward and backward, against eager PyTorch and Inductor."""

from functools import partial

import torch

from fuseline.nn import FusedBatchNorm3d
from fuseline.tools.timing import favour_peers, race

SHAPES = [(4, 32, 32, 32, 32), (2, 32, 64, 64, 64)]
LAYOUTS = {"channels-last": torch.channels_last_3d, "contiguous": torch.contiguous_format}
ROUNDS = 31


def step(function, layer, x, addend, gradient):
    result = function(x, addend)
    return result, *torch.autograd.grad(result, [x, addend, layer.weight, layer.bias], gradient)


def copy(source, destination):
    """Ten passes over a tensor, which is the least that the layer must make."""
    for _ in range(5):
        destination.copy_(source)


def compare(shape, layout):
    x, addend, gradient = (torch.randn(shape).contiguous(memory_format=layout) for _ in range(3))
    tensors = x.requires_grad_(), addend.requires_grad_(), gradient
    fused, plain = FusedBatchNorm3d(shape[1]), torch.nn.BatchNorm3d(shape[1])

    def eager(x, addend):
        return torch.relu(plain(x) + addend)

    contenders = {
        "fuseline": partial(step, fused, fused, *tensors),
        "eager": partial(step, eager, plain, *tensors),
        "inductor": partial(step, torch.compile(eager, dynamic=False), plain, *tensors),
    }
    expected = contenders["eager"]()
    for name, run in contenders.items():
        for result, wanted in zip(run(), expected, strict=True):
            assert (result - wanted).norm() < 1e-2 * wanted.norm(), f"{name} differs from eager"
    return race(contenders | {"ten passes": partial(copy, gradient, torch.empty_like(gradient))}, range(ROUNDS))


def main():
    favour_peers()
    for shape in SHAPES:
        for name, layout in LAYOUTS.items():
            seconds = compare(shape, layout)
            speedup = min(seconds["eager"], seconds["inductor"]) / seconds["fuseline"]
            times = ", ".join(f"{contender} {time * 1e3:.1f} ms" for contender, time in seconds.items())
            print(f"{'×'.join(map(str, shape))}, {name}: {times}; {speedup:.2f}× the faster peer")


if __name__ == "__main__":
    main()
