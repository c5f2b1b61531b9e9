"""Pooling, resampling, padding and reductions across channels, under any box."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, strategies
from support import (
    Function,
    Ran,
    any_schedule,
    assert_matches_float64,
    channel_counts,
    channels_last,
    on_target,
    targets,
)
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Pool, Remap
from fuseline.perf.remapping import choose_remap_box
from fuseline.plan import instructions
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("guarded_buffers")


def any_box(random):
    def choose(kernel, batch, machine):
        box = tuple(random.randint(1, length) for length in kernel.extent)
        return replace(choose_remap_box(kernel, batch, machine), box=box)

    return mock.patch.object(instructions, "choose_remap_box", choose)


@strategies.composite
def fields(draw):
    extent = draw(strategies.lists(strategies.integers(5, 13), min_size=1, max_size=3))
    torch.manual_seed(draw(strategies.integers(0, 1000)))
    x = torch.randn(draw(strategies.integers(1, 3)), draw(channel_counts | strategies.just(70)), *extent)
    return channels_last(x) if draw(strategies.booleans()) else x


def per_axis(data, x, choices):
    return [data.draw(strategies.sampled_from(choices)) for _ in x.shape[2:]]


def check(function, x, random, target, kind):
    # The arithmetic around it is its prologue and epilogue. For other layouts, traced strides are not always eager's.
    model = Function(lambda _, x: function(x * 2) * 3 + 1)
    with on_target(target), any_schedule(random), any_box(random):
        assert assert_matches_float64(model, x, check_strides=x.is_contiguous() and x.shape[1] > 1).kernels(kind)


@given(strategies.data(), fields(), strategies.booleans(), strategies.randoms(), targets)
def test_max_pooling(data, x, ceil_mode, random, target):
    kernel, stride, dilation = per_axis(data, x, [2, 3, 1]), per_axis(data, x, [2, 1, 3]), per_axis(data, x, [1, 2])
    padding = [data.draw(strategies.integers(0, size // 2)) for size in kernel]
    pool = getattr(functional, f"max_pool{x.dim() - 2}d")
    # Whole numbers make many ties.
    check(lambda x: pool(x, kernel, stride, padding, dilation, ceil_mode), x.round(), random, target, Pool)


@given(strategies.data(), fields(), strategies.booleans(), strategies.booleans(), strategies.randoms(), targets)
def test_average_pooling(data, x, ceil_mode, counts_padding, random, target):
    kernel, stride = per_axis(data, x, [2, 3, 4]), per_axis(data, x, [2, 1, 3])
    padding = [data.draw(strategies.integers(0, size // 2)) for size in kernel]
    pool = getattr(functional, f"avg_pool{x.dim() - 2}d")
    check(lambda x: pool(x, kernel, stride, padding, ceil_mode, counts_padding), x, random, target, Remap)


@given(strategies.data(), fields(), strategies.randoms(), targets)
def test_interpolation(data, x, random, target):
    linear = ["linear", "bilinear", "trilinear"][x.dim() - 3]
    mode = data.draw(strategies.sampled_from([linear, "nearest", "nearest-exact", "area"]))
    options = {"align_corners": data.draw(strategies.booleans())} if mode == linear else {}
    if data.draw(strategies.booleans()):
        options["scale_factor"] = [float(scale) for scale in per_axis(data, x, [2, 0.5, 4])]
    else:
        options["size"] = per_axis(data, x, [16, 4, 2])
    check(partial(functional.interpolate, mode=mode, **options), x, random, target, Remap)


@given(
    strategies.data(),
    fields(),
    strategies.sampled_from(["constant", "replicate", "reflect"]),
    strategies.randoms(),
    targets,
)
def test_padding_and_cropping(data, x, mode, random, target):
    amounts = per_axis(data, x, [1, 3, 0, -1]) + per_axis(data, x, [2, 4])
    value = -2.5 if mode == "constant" else None
    check(lambda x: functional.pad(x, amounts, mode, value)[..., 1::2], x, random, target, Remap)


@given(fields().filter(lambda x: x.shape[1] > 1), strategies.integers(0, 3), strategies.randoms(), targets)
def test_across_channels(x, kind, random, target):
    functions = (
        lambda x: x.softmax(1),
        lambda x: (x + 100).log_softmax(1),
        lambda x: x * x.mean(1, keepdim=True).sigmoid(),
        lambda x: x * x.sum([1, -1], keepdim=True) if x.dim() > 3 else x * x.sum(1, keepdim=True),
    )
    check(functions[kind], x, random, target, Remap)


def run(function, *inputs):
    with recording() as events:
        result = fuseline.compile(Function(lambda _, *inputs: function(*inputs)))(*inputs)
    assert Ran(events).kernels()
    return result


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extent", [(), (5, 7), (3, 4, 5)])
def test_cross_entropy(extent, reduction):
    labels, weight = torch.randint(7, (9, *extent)), torch.rand(7)
    labels[0] = -100
    loss = lambda _, x: functional.cross_entropy(x, labels, weight.to(x.dtype), reduction=reduction)  # noqa: E731
    assert_matches_float64(Function(loss), 5 * torch.randn(9, 7, *extent))


def test_nans_infinities_and_indices_of_max_pooling_are_eagers():
    x = torch.tensor([torch.nan, -torch.inf, -torch.inf, -torch.inf, 1.0, torch.inf])[torch.randint(6, (2, 3, 5, 7, 9))]
    x[0] = -torch.inf
    pool, results = partial(functional.max_pool3d, kernel_size=(1, 2, 3), padding=(0, 1, 1), return_indices=True), []
    for function in (pool, partial(run, pool)):
        leaf = x.clone().requires_grad_()
        largest, indices = function(leaf)
        results.append((largest, indices, *torch.autograd.grad(largest.sum(), leaf)))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_ceil_mode_adds_no_window_outside_the_input():
    x = torch.randn(1, 1, 6, 7)
    assert torch.equal(run(lambda x: functional.max_pool2d(x, 1, 2, ceil_mode=True), x), x[..., ::2, ::2])


def test_nearest_interpolation_by_a_scale_that_keeps_the_size():
    result = run(lambda x: functional.interpolate(x, scale_factor=1.3) * 2, torch.tensor([[[[1.0, 2.0]]]]))
    assert result.flatten().tolist() == [2, 4]


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("axes", [2, 3])
def test_padding_keeps_channels_last_as_in_eager(axes, mode):
    x = channels_last(torch.randn(2, 5, *[4] * axes))
    assert_matches_float64(Function(lambda _, x: functional.pad(x, [1, 2] * axes, mode)), x)


def test_interpolation_keeps_forward_mode_tangents():
    def push(x, tangent):
        return torch.func.jvp(partial(functional.interpolate, scale_factor=2.0, mode="bilinear"), (x,), (tangent,))

    x, tangent = torch.randn(2, 1, 3, 4, 5)
    torch.testing.assert_close(torch.compile(push, backend="fuseline")(x, tangent), push(x, tangent))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_over_two_channels(function):
    model = Function(lambda self, x: function(self.layer(x), 1), layer=torch.nn.Conv3d(3, 2, 1))
    assert_matches_float64(model, 9 * torch.randn(2, 3, 5, 7, 19))
