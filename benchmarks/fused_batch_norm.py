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


def repeated(run, times):
    for _ in range(times):
        run()


def compare(shape, layout, device="cpu", dtype=torch.float32):
    x, addend, gradient = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=LAYOUTS[layout]) for _ in range(3)
    )
    tensors = x.requires_grad_(), addend.requires_grad_(), gradient
    fused, plain = FusedBatchNorm3d(shape[1], device=device), torch.nn.BatchNorm3d(shape[1], device=device)

    def eager(x, addend):
        return torch.relu(plain(x) + addend)

    torch.compiler.reset()
    contenders = {
        "fuseline": partial(step, fused, fused, *tensors),
        "eager": partial(step, eager, plain, *tensors),
        "inductor": partial(step, torch.compile(eager, dynamic=False), plain, *tensors),
    }
    # A ReLU that flips on rounding moves a gradient by about the root of the rounding error.
    tolerance, expected = max(1e-2, torch.finfo(dtype).eps ** 0.5), contenders["eager"]()
    for name, run in contenders.items():
        for result, wanted in zip(run(), expected, strict=True):
            assert (result - wanted).float().norm() < tolerance * wanted.float().norm(), f"{name} differs from eager"
    contenders["ten passes"] = partial(copy, gradient, torch.empty_like(gradient))
    # A GPU works through one step while Python queues the next, as it does in a training loop.
    steps = 1 if device == "cpu" else 10
    turns = race({name: partial(repeated, run, steps) for name, run in contenders.items()}, range(ROUNDS))
    seconds = {name: time / steps for name, time in turns.items()}
    times = ", ".join(f"{contender} {time * 1e3:.2f} ms" for contender, time in seconds.items())
    print(
        f"{'×'.join(map(str, shape))}, {layout}, {str(dtype).removeprefix('torch.')}: {times}; "
        f"{min(seconds['eager'], seconds['inductor']) / seconds['fuseline']:.2f}× the faster peer, "
        f"{seconds['ten passes'] / seconds['fuseline']:.0%} of a copy's bandwidth",
        flush=True,
    )


def main():
    favour_peers()
    for shape in SHAPES:
        for layout in LAYOUTS:
            compare(shape, layout)


if __name__ == "__main__":
    main()
