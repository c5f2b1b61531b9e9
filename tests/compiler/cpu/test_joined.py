"""Two convolutions in one kernel: both gradients of a layer, and a depthwise layer with the one that widens for it."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies
from support import Function, Ran, any_schedule, assert_close, assert_matches_float64, on_target, randomized, targets
from torch import nn

import fuseline
from fuseline.ir.kernels import Correlate
from fuseline.plan import joining
from fuseline.runtime.runner import recording
from fuseline.tools.workloads import InvertedResidual

LAYERS = {
    "dense": lambda: nn.Conv3d(18, 24, 3, padding=1),
    "strided": lambda: nn.Conv3d(7, 34, (3, 4, 1), (2, 3, 2), (1, 2, 0)),
    "transposed": lambda: nn.ConvTranspose3d(20, 6, (2, 3, 4), 2, (0, 1, 1)),
    "groups": lambda: nn.Conv3d(12, 18, 3, padding=2, dilation=(1, 2, 2), groups=3),
    "depthwise": lambda: nn.Conv3d(21, 21, (5, 3, 3), (1, 2, 2), 1, groups=21),
}


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=max(1, settings().max_examples // 4))
@given(random=strategies.randoms(), target=targets)
def test_both_gradients_in_one_kernel(layer, random, target):
    middle = LAYERS[layer]()
    model = randomized(nn.Sequential(nn.BatchNorm3d(middle.in_channels), nn.Tanh(), middle, nn.Tanh()))
    with on_target(target), any_schedule(random), mock.patch.object(joining, "sharing_pays", lambda *_: True):
        ran = assert_matches_float64(model, torch.randn(3, middle.in_channels, 7, 9, 11))
    assert [bool(kernel.weight_gradient) for kernel in ran.kernels(Correlate)] == [False, True]


@pytest.mark.parametrize(
    ("layer", "unread"),
    [
        (lambda: nn.Conv1d(16, 16, 3, 2), 63),
        (lambda: nn.Conv1d(16, 16, 5, 3, groups=16), 62),
        (lambda: nn.Conv1d(16, 16, 4, 7, groups=16), 63),
        (lambda: nn.Conv1d(16, 16, 2, 3), 32),
    ],
    ids=["tail", "depthwise", "depthwise with gaps", "between windows"],
)
def test_a_nan_that_the_layer_never_reads_stays_out_of_its_weight_gradient(layer, unread, monkeypatch):
    monkeypatch.setattr(joining, "sharing_pays", lambda *_: True)
    monkeypatch.setenv("FUSELINE_DIRECT", "1")
    model, x = layer(), torch.randn(2, 16, 64)
    (reference := copy.deepcopy(model).double())(x.double()).square().sum().backward()
    x[0, 0, unread] = torch.nan
    fuseline.compile(model)(x.requires_grad_()).square().sum().backward()
    assert_close(model.weight.grad, reference.weight.grad)


def test_a_constant_gradient_still_reaches_the_weights(guarded_buffers, monkeypatch):
    monkeypatch.setattr(joining, "sharing_pays", lambda *_: True)
    layer, x = nn.Conv3d(16, 16, 3, bias=False), torch.randn(1, 16, 34, 34, 34, requires_grad=True)
    reference, exact = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    with recording() as events:
        fuseline.compile(layer)(x).backward(torch.ones(1, 16, 32, 32, 32))
    reference(exact).sum().backward()
    assert any(kernel.weight_gradient and max(kernel.schedule.tile) > 1 for kernel in Ran(events).kernels(Correlate))
    assert_close(layer.weight.grad, reference.weight.grad)
    assert_close(x.grad, exact.grad)


@torch.no_grad()
def expansions_in(model, x):
    expected = copy.deepcopy(randomized(model.eval())).double()(x.double())
    with recording() as events:
        assert_close(fuseline.compile(model)(x), expected)
    return sum(bool(kernel.expansion) for kernel in Ran(events).kernels(Correlate))


@given(
    strategies.sampled_from([1, 7, 16, 24]),
    strategies.sampled_from([17, 48, 70]),
    strategies.sampled_from([(3, 1, 1), (3, 2, 1), (5, 1, 2), (2, 1, 0), (4, 3, 3)]),
    strategies.randoms(),
    targets,
)
def test_the_wide_tensor_is_worked_out_for_each_box(narrow, wide, window, random, target):
    widening = nn.Conv3d(narrow, wide, 1), nn.BatchNorm3d(wide), nn.SiLU()
    model = nn.Sequential(nn.Tanh(), *widening, nn.Conv3d(wide, wide, *window, groups=wide), nn.ReLU6())
    with on_target(target), any_schedule(random):
        assert expansions_in(model, torch.randn(2, narrow, 5, 9, 13)) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda self, wide: self.depthwise(wide) + wide,
        lambda self, wide: torch.cat([self.depthwise(wide), wide.sum(1, keepdim=True)], 1),
        lambda self, wide: self.depthwise(wide - wide.mean((2, 3), keepdim=True)),
        lambda self, wide: self.depthwise(torch.cat([wide[:, 16:], wide[:, :16]], 1)),
    ],
    ids=["its epilogue", "a later kernel", "a statistic", "other channels"],
)
def test_a_wide_tensor_that_is_read_elsewhere_is_stored(use, monkeypatch):
    monkeypatch.setattr(joining, "expanding_pays", lambda *_: True)
    layers = {"widen": nn.Conv2d(8, 48, 1), "depthwise": nn.Conv2d(48, 48, 3, padding=1, groups=48)}
    model = Function(lambda self, x: use(self, self.widen(x).relu()), **layers)
    assert expansions_in(model, torch.randn(2, 8, 9, 13)) == 0


def test_an_inverted_residual_expands_in_place_and_is_counted_and_verified_whole(guarded_buffers):
    block, x = InvertedResidual(16, 24, 2, 6), torch.randn(2, 16, 57, 61)
    assert expansions_in(block, x) == 1
    verification = fuseline.verify(block, x)
    assert verification and verification.convolutions == verification.convolutions_in_kernels == 3
