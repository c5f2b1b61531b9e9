import pytest
import torch
from hypothesis import given, strategies
from support import (
    Function,
    Ran,
    assert_close,
    assert_matches_float64,
    channel_counts,
    channels_last,
    fewer_examples,
    on_target,
    randomized,
    targets,
)
from torch import nn

import fuseline
from fuseline.ir.kernels import Merge
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("back_end", "guarded_buffers")

BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
INSTANCE_NORMS = {1: nn.InstanceNorm1d, 2: nn.InstanceNorm2d, 3: nn.InstanceNorm3d}


@strategies.composite
def norms(draw):
    rank, channels, affine = draw(strategies.integers(1, 3)), draw(channel_counts), draw(strategies.booleans())
    kind = draw(strategies.sampled_from(["batch", "instance", "group", "evaluation"]))
    if kind == "group":
        groups = draw(strategies.sampled_from([n for n in range(1, channels + 1) if channels % n == 0]))
        layer = nn.GroupNorm(groups, channels, affine=affine)
    elif kind == "instance":
        layer = INSTANCE_NORMS[rank](channels, affine=affine)
    else:
        layer = BATCH_NORMS[rank](channels, affine=affine, track_running_stats=draw(strategies.booleans()))
    extent = [draw(strategies.integers(1, 9)) for _ in range(rank - 1)] + [draw(strategies.integers(17, 40))]
    torch.manual_seed(draw(strategies.integers(0, 1000)))
    x = torch.randn(draw(strategies.integers(1, 4)), channels, *extent) + draw(strategies.sampled_from([0, 100]))
    return randomized(layer).train(kind != "evaluation"), channels_last(x) if draw(strategies.booleans()) else x


@given(norms(), targets)
def test_any_norm(case, target):
    with on_target(target):
        assert_matches_float64(*case)


@fewer_examples
@given(norms(), targets, strategies.sampled_from([torch.relu, nn.LeakyReLU(0.1), nn.LeakyReLU(inplace=True)]))
def test_any_norm_with_an_addend_and_an_activation(case, target, activation):
    layer, x = case
    model = Function(lambda self, x, addend: self.activation(self.norm(x) + addend), norm=layer, activation=activation)
    with on_target(target):
        assert_matches_float64(model, x, torch.randn(x.shape))


def test_batch_norm_over_rows():
    assert_matches_float64(randomized(nn.BatchNorm1d(7)), 100 + torch.randn(3001, 7))


def test_instance_norm_with_running_statistics_in_evaluation():
    layer = randomized(nn.InstanceNorm3d(7, affine=True, track_running_stats=True)).eval()
    assert_matches_float64(layer, torch.randn(2, 7, 3, 4, 5))


@pytest.mark.parametrize("axes", [[0, 2, 3], [2, 3]])
def test_moments_on_their_own(axes):
    def forward(_, x):
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        return variance, torch.empty_like(mean).copy_(mean)

    assert_matches_float64(Function(forward), 3 + torch.randn(3, 7, 5, 19), fallbacks=[])


def _normalize(x):
    layer = nn.BatchNorm3d(x.shape[1], momentum=1.0)
    with recording() as events, torch.no_grad():
        result = fuseline.compile(layer)(x)
    assert Ran(events).kernels(Merge)
    return result, layer.running_var


def test_a_large_mean_does_not_cancel_a_small_variance():
    x = 1000 + 0.01 * torch.randn(2, 1, 4, 4, 4)
    assert_close(_normalize(x)[1], x.double().var().view(1))


def test_a_constant_channel_becomes_zeros():
    assert not _normalize(torch.full((2, 1, 3, 3, 3), 1e7))[0].any()


def test_the_variance_of_a_large_volume_whose_first_voxel_is_an_outlier():
    x = 100 + torch.randn(1, 1, 128, 128, 128)
    x[0, 0, 0, 0, 0] = -3000
    assert_close(_normalize(x)[1], x.double().var().view(1))
