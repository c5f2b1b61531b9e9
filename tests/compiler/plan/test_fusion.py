"""What the plan fuses, stores and saves, seen from the kernels that run."""

import pytest
import torch
from support import Function, Ran, assert_matches_float64, channels_last, randomized
from torch import nn

import fuseline
from fuseline.compiler.runner import recording
from fuseline.ir.graph import Statistic
from fuseline.ir.kernels import Correlate, Sweep
from fuseline.ir.program import Launch
from fuseline.tools.workloads import ResidualBlock, UNet3d


def field_sweeps(ran):
    return [kernel for kernel in ran.kernels(Sweep) if max(kernel.extent) > 1]


def statistics(kernel):
    return [accumulation.statistic for accumulation in kernel.epilogue[0].accumulations]


def run(model, x):
    with recording() as events, torch.set_grad_enabled(model.training):
        fuseline.compile(model)(x)
    return Ran(events)


@pytest.mark.parametrize("norm", [nn.BatchNorm3d(16), nn.InstanceNorm3d(16, affine=True), nn.GroupNorm(4, 16)])
def test_a_norm_between_convolutions_takes_its_statistics_in_their_epilogues(norm):
    model = randomized(
        nn.Sequential(nn.Conv3d(16, 16, 3, bias=False), norm, nn.LeakyReLU(), nn.Conv3d(16, 16, 3, bias=False))
    )
    ran = assert_matches_float64(model, channels_last(torch.randn(2, 16, 20, 20, 20)))
    forward_one, forward_two, backward_two, backward_one = ran.kernels(Correlate)
    assert statistics(forward_one) == [Statistic.MOMENTS]
    assert statistics(backward_two) == [Statistic.TOTAL, Statistic.TOTAL]
    assert not statistics(forward_two) and not statistics(backward_one)
    assert not any(segment.accumulations for sweep in field_sweeps(ran) for segment in sweep.body)


def test_backward_keeps_only_raw_convolution_outputs_and_recomputes_the_rest():
    layers = nn.Conv3d(16, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1)
    x, saved = torch.randn(2, 16, 32, 32, 32).to(memory_format=torch.channels_last_3d), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ran = run(nn.Sequential(*layers), x)
    assert sum(tensor.numel() == x.numel() for tensor in saved) == 2  # The input, and the first layer's output.
    assert not field_sweeps(ran)


def test_an_evaluated_residual_network_is_nothing_but_convolutions():
    blocks = ResidualBlock(3, 16, 16), ResidualBlock(3, 16, 32, 2)
    ran = run(nn.Sequential(*blocks, nn.AdaptiveAvgPool3d(1)).eval(), channels_last(torch.randn(2, 16, 16, 16, 16)))
    assert len(ran.kernels(Correlate)) == 5
    assert statistics(ran.kernels(Correlate)[-1]) == [Statistic.TOTAL]
    assert not field_sweeps(ran) and not ran.fallbacks


def test_a_concatenation_is_read_in_place_and_layout_changes_only_at_the_edges():
    ran = run(UNet3d((16, 32)).eval(), torch.randn(1, 1, 16, 16, 16))
    assert sorted(len(kernel.prologue) for kernel in ran.kernels(Correlate))[-2:] == [1, 2]
    launches = [event.instruction for event in ran.events if isinstance(event.instruction, Launch)]
    fields = [value for launch in launches for value in launch.outputs if len(value.shape) == 5 and value.shape[2] > 1]
    assert [value.strides[1] == 1 for value in fields] == [True] * (len(fields) - 1) + [False]


def test_equal_layers_share_their_kernels():
    ran = run(
        nn.Sequential(*(nn.Conv3d(8, 8, 3, padding=1) for _ in range(5))), channels_last(torch.randn(1, 8, 6, 6, 6))
    )
    assert len(ran.kernels(Correlate)) == 5
    assert len(set(ran.kernels(Correlate)[1:-1])) == 1


def test_a_chain_longer_than_pythons_stack():
    def forward(_, x):
        for _ in range(600):
            x = x * 1.0 + 0.0
        return x

    x = torch.randn(2, 3, 5)
    assert torch.equal(fuseline.compile(Function(forward))(x), x)
