import copy
from dataclasses import dataclass, replace

import pytest
import torch
from support import Function, randomized
from torch import nn

import fuseline
from fuseline.codegen.cpu import convolution
from fuseline.frontends.pytorch.driver import current_options
from fuseline.ir.program import Launch
from fuseline.nn import FusedBatchNorm3d
from fuseline.runtime.kernels import compiled_kernel
from fuseline.runtime.runner import observing
from fuseline.tools.replay import Replay
from fuseline.tools.verify import relative_error
from fuseline.tools.workloads import UNet3d, resnet3d


def network():
    layers = nn.Conv3d(2, 16, 3, bias=False), FusedBatchNorm3d(16), nn.Conv3d(16, 24, 3), nn.ReLU(inplace=True)
    return randomized(nn.Sequential(*layers, nn.MaxPool3d(2), nn.Dropout3d(), nn.Conv3d(24, 3, 1)))


def test_a_sound_model_passes_at_kernel_accuracy_and_is_left_alone():
    # Large enough that some ReLUs flip, which would show as errors near 1e-3.
    model, x = fuseline.compile(network()), torch.randn(4, 2, 36, 36, 36, requires_grad=True)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = fuseline.verify(model, x)
    assert result and result.first_difference is None and "Passed." in str(result)
    errors = {comparison.name: comparison.error for comparison in result.comparisons}
    assert {"output 0", "gradient of 0.weight", "gradient of input 0", "buffer 1.running_var"} <= set(errors)
    assert 0 < max(errors.values()) < 2e-5
    assert max(comparison.eager_error for comparison in result.comparisons) < 1e-4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and x.grad is None


def test_evaluation_compares_no_gradients():
    result = fuseline.verify(network().eval(), torch.randn(1, 2, 8, 8, 8))
    assert result.passed and not any("gradient" in comparison.name for comparison in result.comparisons)


@pytest.fixture
def broken_weight_gradient(monkeypatch, tmp_path):
    """The weight gradient of layers with 24 outputs leaves out one plane of each box."""
    sum_cells = convolution._sum_cells

    def faulty(kernel, *others):
        # Beside an input gradient, the two sides are swapped.
        layer, (*sides, box) = kernel.convolution, others
        if (layer.input_channels if layer.with_gradient else layer.output_channels) == 24:
            samples, planes, *rest = box.place.cells
            box = box._replace(place=replace(box.place, cells=[samples, planes - 1, *rest]))
        sum_cells(kernel, *sides, box)

    compiled_kernel.cache_clear()
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(convolution, "_sum_cells", faulty)
    yield
    compiled_kernel.cache_clear()


def test_a_faulty_kernel_is_named(broken_weight_gradient):
    result = fuseline.verify(network(), torch.randn(2, 2, 12, 12, 12))
    assert not result
    assert [comparison.name for comparison in result.comparisons if not comparison.passed] == ["gradient of 2.weight"]
    assert "weight gradient, of layers [2" in result.first_difference


def test_a_difference_outside_the_kernels_is_not_blamed_on_one():
    model = Function(lambda self, x: self.layer(x) + torch.compiler.is_compiling(), layer=nn.Conv1d(2, 2, 1)).eval()
    result = fuseline.verify(model, torch.randn(1, 2, 9))
    assert not result and result.first_difference is None and "each kernel agrees" in str(result)


def other_anchors():
    convolutions = nn.Conv3d(1, 6, 2), nn.Conv3d(6, 9, 2, dilation=2, groups=3), nn.Conv3d(9, 9, 3, 2, 1, groups=9)
    windows = nn.Upsample(scale_factor=2, mode="trilinear"), nn.ConstantPad3d(1, 0.5), nn.MaxPool3d(3, 2, 1)
    return nn.Sequential(*convolutions, nn.GroupNorm(3, 9), nn.GELU(), *windows, nn.LogSoftmax(1))


@pytest.mark.parametrize("build", [resnet3d, lambda: UNet3d((8, 20)), other_anchors])
def test_the_replay_agrees_with_every_sound_kernel(build):
    replay, errors = Replay(current_options().machine.target.lanes), []

    def check(event, tensors):
        if isinstance(event.instruction, Launch):
            errors.extend(relative_error(*pair) for pair in replay.pairs(event.instruction, tensors))

    with observing(check):
        output = fuseline.compile(randomized(build()))(torch.randn(2, 1, 8, 10, 12))
        output.backward(torch.randn_like(output))
    assert len(errors) > 10 and max(errors) < 2e-5


@dataclass
class Result:
    value: torch.Tensor


@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (lambda self, x: self.layer(x) + torch.randn_like(x), torch.ones(2, 4, 8, 8)),
        (lambda self, x: Result(self.layer(x.float() / 255)), torch.arange(64, dtype=torch.uint8).view(1, 4, 4, 4)),
        (lambda self, x: self.layer(x.relu_()), torch.ones(2, 4, 8, 8, requires_grad=True) * 2),
        (
            lambda self, x: self.layer(x) * self.layer.bias.view(4, 1, 1).expand(2, 4, 8, 8).abs(),
            torch.ones(2, 4, 8, 8),
        ),
        (lambda self, x: self.norm(torch.max_pool2d(self.layer(x.cumsum(-1).sin()), 2)), torch.ones(2, 4, 8, 8)),
    ],
)
def test_awkward_but_sound_models_pass_with_small_errors(forward, x):
    result = fuseline.verify(Function(forward, layer=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4)), x)
    assert "gradient of layer.bias" in [comparison.name for comparison in result.comparisons]
    assert max(max(comparison.error, comparison.eager_error) for comparison in result.comparisons) < 1e-4


def test_what_cannot_be_judged_is_refused():
    closed = nn.Sequential(nn.BatchNorm1d(3))
    closed.call = lambda x: closed[0](x)
    for model, message in (
        (Function(lambda _, x: x.argmax(1)), "no floating-point tensor"),
        (Function(lambda _, x: x + torch.empty_like(x).normal_(0, 50)), "nothing to judge by"),
        (nn.LazyLinear(3), "lazy layers"),
        (closed, "closes over a part of the model"),
    ):
        with pytest.raises(ValueError, match=message):
            fuseline.verify(model, torch.randn(64, 3))
