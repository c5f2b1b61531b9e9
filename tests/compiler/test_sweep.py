"""Pointwise kernels: broadcasting, any strides, channel pieces and reductions."""

import math

import pytest
import torch
from hypothesis import given, strategies
from support import Function, assert_matches_float64, channel_counts, channels_last, fewer_examples, on_target, targets
from torch import nn

import fuseline
from fuseline.ir.kernels import GPU_TILE, Sweep
from fuseline.perf import machine
from fuseline.plan import sweeps

pytestmark = pytest.mark.usefixtures("back_end", "guarded_buffers")

LAYOUTS = [
    torch.Tensor.contiguous,
    channels_last,
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
]
layouts = strategies.sampled_from(LAYOUTS)
extents = strategies.lists(strategies.integers(2, 19), min_size=1, max_size=3).filter(lambda e: math.prod(e) < 400)


@given(channel_counts, extents, layouts, layouts, strategies.lists(strategies.booleans(), min_size=5), targets)
def test_arithmetic_on_any_strides_with_broadcasting(channels, extent, first, second, keep, target):
    shape = (2, channels, *extent)
    x, y = torch.randn(shape), 2 + torch.rand([size if kept else 1 for size, kept in zip(shape, keep, strict=False)])
    model = Function(lambda _, x, y: torch.relu(torch.add(x * y.detach(), x / y.detach(), alpha=0.5) - 1) * -x)
    with on_target(target):
        assert_matches_float64(model, first(x), second(y))


@fewer_examples
@given(strategies.lists(channel_counts, min_size=2, max_size=3), extents, layouts, strategies.integers(0, 2), targets)
def test_concatenated_pieces_through_a_norm(pieces, extent, layout, mean_axes, target):
    def forward(self, *xs):
        joined = torch.relu(self.norm(torch.cat([xs[0] * 2, *xs[1:]], 1)))
        axes = list(range(2, joined.dim()))
        return [joined, joined.mean(axes), joined.sum([0, *axes], keepdim=True)][mean_axes]

    model = Function(forward, norm=nn.GroupNorm(1, sum(pieces)))
    with on_target(target):
        assert_matches_float64(model, *(layout(torch.randn(2, channels, *extent)) for channels in pieces))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(2, 32, 4, 16, 48), (2, 17, 5, 13, 47)])
def test_fields_that_are_planned_as_large_ones(shape, layout, back_end, monkeypatch):
    """The CPU's stores then bypass the cache, and a GPU's tasks take many rounds."""
    level1, level2, _ = machine.cache_bytes()
    monkeypatch.setattr(machine, "cache_bytes", lambda: (level1, level2, 1))
    monkeypatch.setattr(sweeps, "GPU_TASKS", 0)
    model = Function(lambda self, x: torch.relu(self.norm(x)), norm=nn.BatchNorm3d(shape[1]))
    kernels = assert_matches_float64(model, layout(torch.randn(shape))).kernels(Sweep)
    if back_end == "cpu":
        assert any(store.access.streamed for sweep in kernels for store in sweep.body[0].stores)
    else:
        assert any(math.prod(sweep.box) * sweep.channel_block > 2 * GPU_TILE for sweep in kernels)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.2)])
def test_nans_infinities_and_ties_behave_as_in_eager(activation):
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0])
    x, gradient = (grid.contiguous() for grid in torch.meshgrid(special, special, indexing="ij"))
    results = []
    for model in (activation, fuseline.compile(nn.Sequential(activation))):
        leaf = x.clone().requires_grad_()
        output = model(leaf)
        results.append((output, *torch.autograd.grad(output, leaf, gradient)))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_a_view_that_starts_anywhere_stays_a_view():
    def forward(_, x):
        whole = x * 2
        part = whole[1:]
        return whole, part, part + 1

    x = torch.randn(3, 5, 7)
    whole, part, total = fuseline.compile(Function(forward))(x)
    part.zero_()
    assert not whole[1:].any() and torch.equal(total, x[1:] * 2 + 1)
