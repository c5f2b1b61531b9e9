"""Permutations, linear layers and layer norm: operators on tensors whose channels come last."""

import pytest
import torch
from hypothesis import given, settings, strategies
from support import Function, assert_matches_float64, fewer_examples, on_target, randomized, targets
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Remap, Sweep, Tiled

pytestmark = pytest.mark.usefixtures("guarded_buffers")


@fewer_examples
@given(strategies.randoms(use_true_random=False), targets)
def test_linear_layers_and_layer_norm_on_any_leading_axes(random, target):
    leading = random.choice([(3,), (70,), (2, 5), (1, 7), (2, 3, 1, 5), (2, 3, 4, 3)])
    inputs, outputs, has_bias = random.choice([3, 16, 21]), random.choice([3, 7, 40]), random.random() < 0.5
    norm = nn.LayerNorm(outputs, elementwise_affine=random.random() < 0.7, bias=has_bias)
    model = nn.Sequential(nn.Linear(inputs, outputs, has_bias), nn.GELU(), norm, nn.Linear(outputs, 5))
    x = torch.randn(inputs, *leading).movedim(0, -1)
    with on_target(target):
        ran = assert_matches_float64(randomized(model), random.choice([x, x.contiguous()]))
    assert (len(ran.kernels(Tiled)), len(ran.kernels(Remap))) == (6, 4)


def permuted(self, x):
    return x + self.mix(self.first(x).permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3)


def flattened(self, x):
    return x + self.mix(self.first(x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def turned(self, x):
    return x + self.mix(self.first(x).transpose(1, 4)).transpose(1, 4)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("function", [permuted, flattened, turned])
def test_a_block_with_its_channels_last_runs_in_kernels_alone(function, norm):
    mix = nn.Sequential(norm(5, eps=1e-5), nn.Linear(5, 20), nn.GELU(), nn.Linear(20, 5))
    model = Function(function, first=nn.Conv3d(5, 5, 3, padding=1, groups=5), mix=mix)
    assert_matches_float64(randomized(model), torch.randn(2, 5, 5, 5, 5))


def test_permutations_move_no_data():
    model = Function(lambda self, x: self.last(self.first(x).transpose(1, 2).tanh().transpose(2, 1)))
    model.first, model.last = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 1, bias=False)
    ran = assert_matches_float64(model, torch.randn(2, 16, 16, 16).contiguous(memory_format=torch.channels_last))
    assert not ran.kernels(Sweep)


def test_layer_norm_keeps_its_digits_far_from_zero():
    assert_matches_float64(randomized(nn.LayerNorm(33)), 30 + torch.randn(2, 9, 33))


@fewer_examples
@given(strategies.randoms(use_true_random=False))
def test_operands_in_different_arrangements_meet(random):
    """All axes are equally long, so no shape would tell one that was mistaken for another."""
    first, second = (random.sample(range(4), 4) for _ in range(2))
    axis, shape = random.randrange(4), random.choice([(9, 9), (3, 27), (3, 9, 3), (81,), (3, 3, 1, 3, 3)])

    def function(_, x, y):
        left, right = x.tanh().permute(first), y.sigmoid().permute(second)
        mixed = torch.where(left != right, left * y[0], right) + right.mean(axis, keepdim=True)
        return mixed.reshape(shape).exp(), left.sum(axis), mixed.softmax(1)

    assert_matches_float64(Function(function), *torch.randn(2, 3, 3, 3, 3), fallbacks=None)


def test_a_view_as_another_type_is_not_taken_for_new_strides():
    x = torch.randn(2, 3, 4)
    model = Function(lambda _, bits: bits.view(torch.float32).mT * 2)
    assert torch.equal(fuseline.compile(model)(x.view(torch.int32)), x.mT * 2)


def shifted_windows(self, x):
    batch, height, width, channels = (x := self.norm(x)).shape
    x = functional.pad(x, (0, 0, 0, -width % 3, 0, -height % 3)).roll((-1, -2), (1, 2))
    down, across = x.shape[1] // 3, x.shape[2] // 3
    windows = x.view(batch, down, 3, across, 3, channels).transpose(2, 3).reshape(-1, 9, channels)
    windows = self.mix(windows).view(batch, down, across, 3, 3, channels).transpose(2, 3)
    return windows.reshape(x.shape).roll((1, 2), (1, 2))[:, :height, :width].tanh()


def test_padding_rolling_and_cropping_around_windows_take_one_kernel_each_way():
    model = Function(shifted_windows, norm=nn.LayerNorm(5), mix=nn.Linear(5, 5))
    ran = assert_matches_float64(
        randomized(model), torch.randn(2, 7, 5, 5), fallbacks=["aten.clone", "aten._unsafe_view"]
    )
    resamplings = [kernel for kernel in ran.kernels(Remap) if any(kernel.maps)]
    assert [kernel.channels for kernel in resamplings] == [5] * 4


@settings(max_examples=25)
@given(strategies.randoms(use_true_random=False))
def test_selections_in_a_row_keep_their_own_fillers(random):
    def step():
        axis, amounts, fill = random.randrange(4), [random.randint(0, 2) for _ in range(6)], random.choice([0, 0, 1.5])
        start, gap, order = random.randint(0, 1), random.randint(1, 2), random.sample(range(4), 4)
        return random.choice(
            [
                lambda x: functional.pad(x, amounts, value=fill),
                lambda x: functional.pad(x, amounts[:2], value=fill),
                lambda x: x.roll((amounts[0] - 1, 7), (axis, -1)),
                lambda x: x[(slice(None),) * axis + (slice(min(start, x.shape[axis] - 1), None, gap),)],
                lambda x: x.permute(order),
            ]
        )

    steps = [step() for _ in range(4)]

    def function(_, x):
        x = x.tanh()
        for each in steps:
            x = each(x)
        return x.exp()

    assert_matches_float64(Function(function), torch.randn(2, 3, 2, 3), fallbacks=None, check_strides=False)
