"""What only the Triton kernels do. The tests that they share with the CPU's use the `back_end` fixture."""

import mmap

import pytest
import torch
from support import Function, Ran, assert_close, assert_matches_float64, channels_last, randomized
from torch import nn

import fuseline
from fuseline.ir.kernels import Sweep
from fuseline.nn import FusedBatchNorm3d
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

LAYOUTS = [torch.Tensor.contiguous, channels_last]
NORMS = {
    "batch": lambda: nn.BatchNorm3d(24),
    "evaluation": lambda: nn.BatchNorm3d(24).eval(),
    "instance": lambda: nn.InstanceNorm3d(24, affine=True),
    "group": lambda: nn.GroupNorm(4, 24),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", NORMS)
def test_narrow_dtypes(norm, dtype, layout, guarded_buffers):
    model = Function(lambda self, x, addend: torch.relu(self.norm(x) + addend), norm=randomized(NORMS[norm]()))
    x, addend = (layout(torch.randn(2, 24, 3, 7, 11)).to(dtype) for _ in range(2))
    assert_matches_float64(model.to(dtype), x + 20, addend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.without_compile
def test_statistics_of_narrow_tensors_are_float32(dtype):
    layer, x = FusedBatchNorm3d(8, momentum=1.0), (3000 + 1000 * torch.randn(2, 8, 9, 10, 11)).to(dtype)
    with recording() as events:
        assert layer(x).dtype == dtype
    assert Ran(events).kernels(Sweep)
    assert_close(layer.running_mean, x.double().mean([0, 2, 3, 4]))
    assert_close(layer.running_var, x.double().var([0, 2, 3, 4]))


def test_a_conversion_inside_a_kernel_still_rounds():
    model = fuseline.compile(Function(lambda _, x: (x * 2).half().float() - 1))
    x = torch.tensor([[1 + 2**-12, 1e5, 1e-9]])
    with recording() as events:
        assert model(x).tolist() == [[1, torch.inf, -1]]
    assert len(Ran(events).kernels()) == 1 and not Ran(events).fallbacks


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.without_compile
def test_reductions_fill_the_chip_and_repeat_their_bits(layout):
    layer, x = FusedBatchNorm3d(16), layout(torch.randn(1, 16, 24, 28, 32)).requires_grad_()
    gradient, runs = torch.randn_like(x), []
    with recording() as events:
        for _ in range(20 if x.is_cuda else 1):
            result = layer(x)
            runs.append([result, *torch.autograd.grad(result, [x, *layer.parameters()], gradient)])
    sweeps = [e.instruction for e in events if isinstance(e.instruction.kernel, Sweep)]
    tasks = [launch.tasks for launch in sweeps if launch.kernel.body[0].accumulations]
    assert tasks and min(tasks) >= 132
    torch.testing.assert_close(runs, [runs[0]] * len(runs), rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.without_compile
def test_offsets_beyond_32_bits(axis):
    strides, elements = [256, 64, 1], (1 << 32) + 1024
    strides[axis] = 1 << 31
    if torch.cuda.is_available():
        memory = torch.empty(elements, dtype=torch.float16)
    else:
        # Only the pages that are touched take memory.
        memory = torch.frombuffer(mmap.mmap(-1, 2 * elements), dtype=torch.float16)
    x = memory.as_strided((3, 3, 3), strides).normal_()
    with recording() as events, torch.no_grad():
        result = fuseline.nn.FusedBatchNorm1d(3)(x)
    assert Ran(events).kernels(Sweep)
    assert_close(result, torch.relu(nn.BatchNorm1d(3).double()(x.double())), tolerance=1e-3)


@needs_gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.without_compile
def test_a_field_of_more_than_two_billion_numbers(layout):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("it needs 30 GB of GPU memory")
    sample, layer = torch.randn(1, 16, 128, 128, 128, dtype=torch.float16), FusedBatchNorm3d(16)
    x = sample.expand(65, -1, -1, -1, -1).contiguous(memory_format=layout).requires_grad_()
    result = layer(x)
    (gradient,) = torch.autograd.grad(result, x, torch.ones_like(result))
    exact = sample.double().requires_grad_()
    expected = nn.BatchNorm3d(16).double()(exact) * (result[-1:] > 0)
    assert_close(result[-1:], expected, tolerance=1e-3)
    assert_close(gradient[-1:], torch.autograd.grad(expected.sum(), exact)[0], tolerance=1e-3)


def _network():
    return randomized(nn.Sequential(nn.Conv3d(3, 8, 3, bias=False), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 2, 1)))


def test_convolutions_stay_with_cudnn():
    convolutions = ["aten.convolution", "aten.convolution_backward"]
    ran = assert_matches_float64(_network(), torch.randn(2, 3, 7, 8, 9), fallbacks=convolutions)
    assert all("cuDNN" in reason for reason in ran.fallbacks.values())


def test_explain_and_verify():
    model, x = nn.Sequential(_network(), nn.Dropout()), torch.randn(2, 3, 7, 8, 9)
    torch.manual_seed(1)
    report, verification = fuseline.explain(model, x), fuseline.verify(model[0], x)
    after = torch.rand(3)
    torch.manual_seed(1)
    assert torch.equal(after, torch.rand(3))
    assert report.target.startswith("sm_") and report.peak_bytes_per_second > 1e11
    assert report.kernels and all(k.predicted_seconds > 0 and k.measured_seconds > 0 for k in report.kernels)
    assert report.target in repr(report) and verification.passed


@needs_gpu
@pytest.mark.parametrize("norm", NORMS)
def test_autocast_gives_eagers_dtypes_and_numbers(norm):
    model, x = nn.Sequential(nn.Conv3d(3, 24, 3, bias=False), NORMS[norm](), nn.Identity()), torch.randn(2, 3, 7, 8, 9)
    gradient, results = torch.randn(2, 24, 5, 6, 7), []
    for prepare in (fuseline.uncompile, fuseline.compile):
        with torch.autocast("cuda"), recording() as events:
            output = prepare(model)(x)
        results.append([output, *torch.autograd.grad(output, model.parameters(), gradient.to(output))])
    assert Ran(events).kernels(Sweep)
    for expected, result in zip(*results, strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected.double(), tolerance=2e-3)


@needs_gpu
@pytest.mark.without_compile
def test_the_fused_layer_runs_on_the_current_stream_and_in_a_cuda_graph():
    layer, x = FusedBatchNorm3d(8), torch.randn(2, 8, 5, 6, 7)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(result, layer(x))


@needs_gpu
@pytest.mark.without_kernels
def test_the_switch_leaves_cuda_tensors_to_pytorch(monkeypatch):
    monkeypatch.setenv("FUSELINE_CUDA", "0")
    x = torch.randn(2, 3, 7, 8, 9)
    with recording() as events:
        FusedBatchNorm3d(3)(x)
        fuseline.compile(_network())(x).sum().backward()
    assert not Ran(events).kernels() and "FUSELINE_CUDA" in Ran(events).fallbacks["graph"]


@pytest.mark.without_kernels
def test_pytorch_takes_over_with_a_warning_where_triton_fails(monkeypatch):
    def fail(*_):
        raise RuntimeError("a pass failed")

    monkeypatch.setattr("fuseline.frontends.pytorch.gpu_launch._prepare", fail)
    x, plain = torch.randn(2, 5, 3, 2, 9), nn.Sequential(nn.BatchNorm3d(5), nn.ReLU())
    expected = plain(x)
    for model in (FusedBatchNorm3d(5), fuseline.compile(plain)):
        with pytest.warns(UserWarning, match="Triton failed to compile a kernel: a pass failed"):
            torch.testing.assert_close(model(x), expected)
