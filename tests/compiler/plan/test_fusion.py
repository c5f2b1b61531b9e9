"""What the plan fuses, stores and saves, seen from the kernels that run."""

import pytest
import torch
from support import Function, Ran, assert_close, assert_matches_float64, channels_last, randomized
from torch import nn

import fuseline
from fuseline.ir.kernels import Correlate, Sweep
from fuseline.ir.program import Fallback, Launch
from fuseline.ir.terms import Statistic
from fuseline.runtime.runner import recording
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
    # The input, and the first layer's output.
    assert len({tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()}) == 2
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


def inverted_residual():
    def forward(self, x):
        wide = self.expand(x)
        return x + self.project(wide * self.gate(wide.mean([2, 3], keepdim=True)))

    pointwise, depthwise = nn.Conv2d(16, 48, 1, bias=False), nn.Conv2d(48, 48, 3, padding=1, groups=48, bias=False)
    return Function(
        forward,
        expand=nn.Sequential(pointwise, nn.BatchNorm2d(48), nn.ReLU6(), depthwise, nn.BatchNorm2d(48), nn.Hardswish()),
        gate=nn.Sequential(nn.Conv2d(48, 8, 1), nn.SiLU(), nn.Conv2d(8, 48, 1), nn.Sigmoid()),
        project=nn.Sequential(nn.Conv2d(48, 16, 1, bias=False), nn.BatchNorm2d(16)),
    )


def dense_layer():
    branch = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(), nn.Conv2d(16, 16, 3, padding=1))
    after = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 16, 1))
    return Function(lambda self, x: self.after(torch.cat([x, self.branch(x)], 1)), branch=branch, after=after)


@pytest.mark.parametrize("build", [inverted_residual, dense_layer])
def test_in_evaluation_batch_norm_costs_no_pass_before_or_after_an_anchor(build):
    model, x = randomized(build()), channels_last(torch.randn(2, 16, 40, 40))
    assert fuseline.verify(model, x) and fuseline.verify(model.eval(), x)
    ran = run(model, x)
    assert not field_sweeps(ran) and not ran.fallbacks


def test_a_convolution_that_is_used_with_and_without_its_norm():
    def forward(self, x, y):
        shared = self.layer(x)
        return self.norm(shared), shared * 2, self.layer(y)

    model = randomized(Function(forward, layer=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8))).eval()
    assert_matches_float64(model, *torch.randn(2, 2, 3, 7, 9))


def test_channel_dropout_draws_eagers_channels_and_joins_the_convolution():
    model, x = nn.Sequential(nn.Conv3d(16, 16, 3), nn.Dropout3d()), channels_last(torch.randn(4, 16, 9, 9, 9))
    results = []
    for prepare in (fuseline.uncompile, fuseline.compile):
        torch.manual_seed(1)
        with recording() as events:
            results.append(prepare(model)(x))
    assert_close(results[1], results[0].double())
    assert all(
        value.elements <= 4 * 16
        for e in events
        if isinstance(e.instruction, Fallback)
        for value in e.instruction.outputs
    )


@pytest.mark.parametrize("build", [inverted_residual, dense_layer, lambda: ResidualBlock(2, 16, 32, 2)])
def test_a_new_batch_size_needs_no_new_kernel(build):
    model, kernels = fuseline.compile(build()), []
    for batch in (8, 3, 21):
        with recording() as events:
            output = model(torch.randn(batch, 16, 24, 24))
            output.backward(torch.randn_like(output))
        kernels.append(set(Ran(events).kernels()))
    assert kernels[0] and kernels[0] == kernels[1] == kernels[2]
