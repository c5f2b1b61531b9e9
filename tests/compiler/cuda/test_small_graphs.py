"""What a GPU would finish sooner than we can launch it stays with PyTorch."""

import pytest
import torch
from support import Function, Ran, assert_close
from torch import nn

import fuseline
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.nn import FusedBatchNorm3d
from fuseline.perf.delegation import is_bound_by_launches
from fuseline.perf.gpu import STAND_INS
from fuseline.plan.options import Options
from fuseline.plan.planner import plan_graph
from fuseline.runtime.runner import recording
from fuseline.tools.workloads import WORKLOADS

pytestmark = pytest.mark.without_kernels


def waits_for_launches(model, shape):
    options = Options(STAND_INS["sm_90"], winograd=True, force=False)
    plan = plan_graph(capture_graph(model, shape, options), options)
    return is_bound_by_launches([plan.forward, plan.backward], options.machine)


def test_the_choice_is_the_one_that_was_measured_on_an_h100():
    layer = Function(lambda self, x: torch.relu(self.norm(x * self.scale) + x), norm=nn.BatchNorm3d(32))
    layer.scale = nn.Parameter(torch.ones(()))
    assert waits_for_launches(layer, (4, 32, 32, 32, 32)) and not waits_for_launches(layer, (8, 32, 96, 96, 96))
    for workload in (WORKLOADS["resnet3d"], WORKLOADS["unet3d"]):
        assert waits_for_launches(workload.build(), workload.input_shape)
    assert not waits_for_launches(WORKLOADS["unet3d"].build(), (2, 1, 192, 192, 192))


@pytest.mark.parametrize("forced", [False, True])
def test_small_tensors_get_kernels_only_by_force(triton, forced, monkeypatch):
    monkeypatch.setenv("FUSELINE_FORCE", str(int(forced)))
    x = torch.randn(2, 8, 3, 5, 7)
    expected = nn.BatchNorm3d(8).double()(x.double()).relu()
    for model in (FusedBatchNorm3d(8), fuseline.compile(nn.Sequential(nn.BatchNorm3d(8), nn.ReLU()))):
        with recording() as events:
            assert_close(model(x), expected)
        assert bool(Ran(events).kernels()) == forced
