"""Faults that have been reported against other compilers and frameworks, each reduced to a small case."""

import copy
import mmap
import sys

import pytest
import torch
from support import Function, Ran, assert_close, channels_last, randomized
from torch import nn
from torch.utils.checkpoint import checkpoint

import fuseline
from fuseline.ir.kernels import Correlate, CorrelateGradient
from fuseline.nn import FusedBatchNorm1d
from fuseline.runtime import threads as pools
from fuseline.runtime.runner import recording


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.without_compile
def test_the_output_uses_the_biased_variance_and_the_running_one_the_unbiased(fused):
    layer = FusedBatchNorm1d(1) if fused else fuseline.compile(nn.BatchNorm1d(1))
    with recording() as events:
        result = layer(torch.tensor([[0.0], [2.0]]))
    assert Ran(events).kernels()
    assert result.flatten().tolist() == pytest.approx([0 if fused else -1, 1], abs=1e-5)
    assert layer.running_var.item() == pytest.approx(1.1)


@pytest.mark.parametrize("whole_graph", [pytest.param(False, marks=pytest.mark.without_kernels), True])
def test_momentum_none_keeps_a_cumulative_average_when_compiled(whole_graph):
    # PyTorch's own layer breaks the graph, so only ours can be asked for a whole one.
    layer = (FusedBatchNorm1d if whole_graph else nn.BatchNorm1d)(1, momentum=None)
    compiled = torch.compile(layer, backend="fuseline", fullgraph=True) if whole_graph else fuseline.compile(layer)
    for batch in ([[0.0], [2.0]], [[2.0], [4.0]], [[4.0], [10.0]]):
        compiled(torch.tensor(batch))
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((11 / 3, 22 / 3))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_what_backward_recomputes_updates_no_statistics(checkpointed):
    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False) if checkpointed else self.layers(x)

    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3))
    reference, x = copy.deepcopy(layers).double(), torch.randn(2, 3, 8, 8) + 1
    reference(x.double())
    with recording() as events:
        fuseline.compile(Function(forward, layers=layers))(x).square().sum().backward()
    assert Ran(events).kernels(CorrelateGradient)
    assert layers[1].num_batches_tracked == 1
    assert_close(layers[1].running_mean, reference[1].running_mean)
    assert_close(layers[1].running_var, reference[1].running_var)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a mapping whose untouched pages cost nothing")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "channels", "depth"])
def test_offsets_beyond_32_bits(axis):
    dense = torch.randn(3, 3, 3, 6, 16)
    strides = list(dense.stride())
    # The stride fits 32 bits without a sign. Its double does not, and wraps to memory that holds zeros.
    strides[axis] = (1 << 31) + 4096
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        memory = mmap.mmap(-1, 4 * (2 * strides[axis] + dense.numel()), flags=mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("this system does not lend 16 GB of addresses")
    x = torch.frombuffer(memory, dtype=torch.float32).as_strided(dense.shape, strides).copy_(dense)
    model = Function(lambda self, x: (self.layer(x), x * 2), layer=nn.Conv3d(3, 8, 3, padding=1))
    reference = copy.deepcopy(model).double()
    # `fuseline.compile` would copy the input into a usual layout.
    with recording() as events:
        results, expected = torch.compile(model, backend="fuseline")(x), reference(dense.double())
        results[0].square().sum().backward()
    expected[0].square().sum().backward()
    launches = [event.instruction for event in events if hasattr(event.instruction, "kernel")]
    assert any(strides[axis] in (value.strides or ()) for launch in launches for value in launch.inputs)
    assert not Ran(events).fallbacks
    for result, wanted in zip(
        (*results, model.layer.weight.grad), (*expected, reference.layer.weight.grad), strict=True
    ):
        assert_close(result, wanted)


def test_changes_that_no_version_counter_sees_reach_the_next_call():
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8))).eval()
    x, optimizer = torch.randn(2, 3, 8, 8), torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    changes = (
        optimizer.step,
        lambda: model[0].weight.data.neg_(),
        lambda: setattr(model[0].weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: nn.functional.batch_norm(model[0](x), model[1].running_mean, model[1].running_var, training=True),
    )
    with torch.no_grad():
        last = fuseline.compile(model)(x)
        for change in changes:
            change()
            with recording() as events:
                result = model(x)
            assert Ran(events).kernels(Correlate) and not torch.allclose(result, last)
            assert_close(last := result, fuseline.uncompile(copy.deepcopy(model)).double()(x.double()))


def test_every_task_runs_when_fewer_threads_are_granted_than_asked_for(guarded_buffers, monkeypatch):
    model = fuseline.compile(nn.Sequential(nn.Conv3d(4, 16, 3), nn.BatchNorm3d(16), nn.Conv3d(16, 4, 1)))
    x, parallel_for, asked = torch.randn(2, 4, 20, 20, 20), pools.pytorch_threads()._parallel_for, set()

    def step():
        result = model(x)
        return result, *torch.autograd.grad(result.square().sum(), model.parameters())

    def on_one_thread(begin, end, *rest):
        asked.add(end)
        torch.set_num_threads(1)
        status = parallel_for(begin, end, *rest)
        torch.set_num_threads(4)
        return status

    torch.set_num_threads(4)
    expected = step()
    monkeypatch.setattr(pools.pytorch_threads(), "_parallel_for", on_one_thread)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    assert 4 in asked


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_fused_adam_updates_the_elements_that_the_gradient_means(layout, memory_format):
    model = nn.Conv3d(4, 8, 3).to(memory_format=memory_format)
    reference, x = copy.deepcopy(model).double(), layout(torch.randn(2, 4, 6, 6, 6))
    gradient = torch.randn(2, 8, 4, 4, 4)
    fuseline.compile(model)(x).backward(gradient)
    reference(x.double()).backward(gradient.double())
    assert model.weight.grad.stride() == model.weight.stride()
    torch.optim.Adam([model.weight], lr=1, fused=True).step()
    torch.optim.Adam([reference.weight], lr=1).step()
    assert_close(model.weight, reference.weight)
