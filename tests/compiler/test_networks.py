"""The 3D workloads, whole, on small inputs."""

import copy

import pytest
import torch
from support import TOLERANCE, Ran, assert_close, assert_matches_float64, randomized, relative_error
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import CorrelateGradient
from fuseline.runtime.runner import recording
from fuseline.tools.workloads import UNet3d, resnet3d

NETWORKS = {
    "resnet3d": (resnet3d, (3, 1, 13, 16, 18)),
    "unet3d": (lambda: UNet3d((16, 32, 64)), (2, 1, 16, 20, 24)),
}


@pytest.mark.parametrize("training", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_gradients_and_buffers_match_float64(name, training):
    build, shape = NETWORKS[name]
    assert_matches_float64(randomized(build()).train(training), torch.randn(shape))


@pytest.mark.parametrize("name", NETWORKS)
def test_inference_matches_float64(name):
    build, shape = NETWORKS[name]
    model, x = randomized(build()).eval(), torch.randn(shape)
    with torch.no_grad(), recording() as events:
        assert_close(fuseline.compile(copy.deepcopy(model))(x), model.double()(x.double()))
    assert Ran(events).kernels() and not Ran(events).fallbacks


def train(model, batches, dtype=torch.float32):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True), []
    for x, target in batches:
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(model(x.to(dtype)), target))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_thirty_steps_follow_eagers_loss_curve_and_running_statistics(name):
    build, shape = NETWORKS[name]
    eager = build()
    ours, exact = fuseline.compile(copy.deepcopy(eager)), copy.deepcopy(eager).double()
    inputs = torch.randn(5, *shape)
    batches = [(x, (x[:, 0] > 0).long() if name == "unet3d" else torch.arange(len(x))) for x in inputs] * 6
    with recording() as events:
        curve = train(ours, batches)
    expected, true_curve = train(eager, batches), train(exact, batches, torch.float64)
    assert Ran(events).kernels(CorrelateGradient)
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(curve, expected, rtol=2e-3, atol=0)

    # Any two runs drift apart as ReLUs flip on rounding, so the yardstick is how far eager drifts from float64.
    def drift(model):
        pairs = zip(model.buffers(), exact.buffers(), strict=True)
        return max((relative_error(buffer, wanted.double()) for buffer, wanted in pairs), default=0)

    assert drift(ours) <= 3 * drift(eager)
    assert relative_error(curve, true_curve) <= max(TOLERANCE, 5 * relative_error(expected, true_curve))
