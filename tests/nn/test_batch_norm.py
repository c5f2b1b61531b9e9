import copy
import pickle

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
    same_layout,
    targets,
)
from torch import nn

from fuseline.ir.kernels import Correlate, Sweep
from fuseline.ir.program import Launch
from fuseline.ir.terms import Statistic
from fuseline.nn import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from fuseline.runtime.runner import recording

FUSED = {2: FusedBatchNorm1d, 3: FusedBatchNorm1d, 4: FusedBatchNorm2d, 5: FusedBatchNorm3d}
PLAIN = {FusedBatchNorm1d: nn.BatchNorm1d, FusedBatchNorm2d: nn.BatchNorm2d, FusedBatchNorm3d: nn.BatchNorm3d}
SHAPE = (2, 7, 3, 5, 6)


def plain_twin(layer):
    twin = PLAIN[type(layer)](
        layer.num_features, layer.eps, layer.momentum, layer.affine, layer.running_mean is not None
    )
    twin.load_state_dict(layer.state_dict())
    twin.track_running_stats = layer.track_running_stats
    return twin.double().train(layer.training)


def check(layer, x, addend=None):
    """Compares one eager call of the layer with float64 BatchNorm, add and ReLU."""
    twin = plain_twin(layer)
    ours = [tensor.detach().requires_grad_() for tensor in (x, addend) if tensor is not None]
    exact = [tensor.detach().double().contiguous().requires_grad_() for tensor in ours]
    gradient = torch.randn(x.shape)
    with recording() as events:
        result = layer(*ours)
        gradients = torch.autograd.grad(result, [*ours, *layer.parameters()], gradient)
    before = twin(exact[0]) + sum(exact[1:])
    assert (before[(result > 0) != (before > 0)].abs() < 1e-4).all()
    expected = before * (result > 0)
    wanted = torch.autograd.grad(expected, [*exact, *twin.parameters()], gradient.double())
    assert Ran(events).kernels(Sweep) and not Ran(events).fallbacks
    for index, pair in enumerate(
        zip([result, *gradients, *layer.buffers()], [expected, *wanted, *twin.buffers()], strict=True)
    ):
        assert_close(pair[0], pair[1].double(), f"tensor {index}")
    return result, events


@fewer_examples
@given(
    channel_counts,
    strategies.lists(strategies.integers(1, 19), max_size=3),
    strategies.fixed_dictionaries(
        {
            "affine": strategies.booleans(),
            "track_running_stats": strategies.booleans(),
            "momentum": strategies.sampled_from([0.1, 0.7, None]),
        }
    ),
    strategies.lists(strategies.booleans(), min_size=5, max_size=5),
    targets,
)
def test_any_layer_matches_float64(back_end, guarded_buffers, channels, extent, options, flags, target):
    evaluates, adds, shifted, x_last, addend_last = flags
    torch.manual_seed(channels)
    shape = (3 if sum(extent) > 16 else 33, channels, *extent)
    layer = randomized(FUSED[len(shape)](channels, **options)).train(not evaluates)
    x, addend = torch.randn(shape) + 100 * shifted, torch.randn(shape)
    x, addend = channels_last(x) if x_last else x, channels_last(addend) if addend_last else addend
    with on_target(target):
        result, _ = check(layer, x, addend if adds else None)
    # On a GPU, PyTorch's layout depends on whether cuDNN takes the layer. Ours is the CPU's everywhere.
    assert same_layout(result, plain_twin(layer).cpu()(x.double().cpu()))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_it_makes_four_passes_forward_and_six_backward(back_end, layout):
    x, addend = (layout(torch.randn(2, 32, 16, 16, 16)) for _ in range(2))
    _, events = check(FusedBatchNorm3d(32), x, addend)
    launches = [event.instruction for event in events if isinstance(event.instruction, Launch)]
    passes = [sum(value.elements == x.numel() for value in launch.arguments) for launch in launches]
    assert [count for count in passes if count] == [1, 3, 3, 3]


def test_inputs_with_gaps_or_repeats(back_end):
    check(FusedBatchNorm3d(7), torch.randn(2, 9, 3, 5, 12)[:, 1:8, ..., ::2], torch.randn(7, 1, 1, 1).expand(SHAPE))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_it_fuses_with_its_neighbours_in_a_compiled_model(momentum):
    def forward(self, x):
        return self.last(self.norm(self.first(x), x))

    layers = {"first": nn.Conv3d(7, 7, 3, padding=1), "last": nn.Conv3d(7, 2, 1)}
    model = randomized(Function(forward, norm=FusedBatchNorm3d(7, momentum=momentum), **layers))
    ran = assert_matches_float64(model, torch.randn(SHAPE))
    assert [a.statistic for a in ran.kernels(Correlate)[0].epilogue[0].accumulations] == [Statistic.MOMENTS]


@pytest.mark.usefixtures("back_end")
class TestOneFlowsDefects:
    def test_momentum_none_keeps_a_cumulative_average(self):
        layer = FusedBatchNorm1d(1, momentum=None)
        for batch in ([[0.0], [2.0]], [[2.0], [4.0]], [[4.0], [10.0]]):
            layer(torch.tensor(batch))
        assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx((11 / 3, 22 / 3))
        assert layer.num_batches_tracked == 3

    def test_it_runs_without_affine_parameters(self):
        check(FusedBatchNorm3d(7, affine=False), torch.randn(SHAPE), torch.randn(SHAPE))

    def test_evaluation_gives_the_input_a_gradient(self):
        layer, x = randomized(FusedBatchNorm3d(7)).eval(), torch.randn(SHAPE, requires_grad=True)
        result = layer(x)
        result.sum().backward()
        scale = layer.weight.double() / (layer.running_var.double() + layer.eps).sqrt()
        assert_close(x.grad, (result > 0) * scale.view(7, 1, 1, 1))

    def test_evaluation_has_kernels_too(self):
        check(randomized(FusedBatchNorm3d(7)).eval(), torch.randn(SHAPE), torch.randn(SHAPE))

    def test_channels_last_training_writes_its_output(self, guarded_buffers):
        result, _ = check(FusedBatchNorm3d(7), channels_last(torch.randn(SHAPE)), channels_last(torch.randn(SHAPE)))
        assert result.is_contiguous(memory_format=torch.channels_last_3d)

    @pytest.mark.parametrize("mean", [100, 1000])
    def test_a_large_mean_does_not_ruin_the_variance(self, mean):
        layer, x = FusedBatchNorm1d(1, momentum=1.0), mean + torch.randn(1, 1, 2**20)
        layer(x)
        assert_close(layer.running_var, x.double().var().view(1))

    def test_nans_pass_forward_and_nothing_leaks_through_closed_positions(self):
        addend = torch.tensor([[torch.nan], [-9.0], [-9.0], [9.0]], requires_grad=True)
        result = FusedBatchNorm1d(1).eval()(torch.zeros(4, 1), addend)
        result.backward(torch.tensor([[1.0], [torch.nan], [torch.inf], [2.0]]))
        assert result[0].isnan()
        assert addend.grad.flatten().tolist() == [1, 0, 0, 2]

    @pytest.mark.parametrize(("cast", "tolerance"), [("half", 2e-3), ("bfloat16", 2e-2), ("double", 1e-12)])
    def test_a_cast_layer_runs(self, cast, tolerance):
        layer = getattr(randomized(FusedBatchNorm3d(7)), cast)()
        x, addend = (getattr(torch.randn(SHAPE), cast)().requires_grad_() for _ in range(2))
        twin = nn.BatchNorm3d(7).double()
        twin.load_state_dict(layer.state_dict())
        result = layer(x, addend)
        result.square().sum().backward()
        assert result.dtype == x.grad.dtype == layer.weight.grad.dtype == x.dtype
        assert_close(result, torch.relu(twin(x.double()) + addend.double()), tolerance=tolerance)
        assert_close(layer.running_var, twin.running_var, tolerance=tolerance)


class TestAsAModule:
    @pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
    def test_state_dicts_cross_to_and_from_batch_norm(self, options):
        plain, layer = randomized(nn.BatchNorm3d(7, **options)), FusedBatchNorm3d(7, **options)
        plain(torch.randn(SHAPE))
        layer.load_state_dict(plain.state_dict())
        torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert list(layer.state_dict()) == list(plain.state_dict())

    def test_a_state_dict_without_a_batch_count_loads(self):
        state = randomized(nn.Sequential(nn.BatchNorm3d(7))).state_dict()
        del state["0.num_batches_tracked"]
        model = nn.Sequential(FusedBatchNorm3d(7))
        model.load_state_dict(state)
        assert torch.equal(model[0].running_var, state["0.running_var"])
        assert "0.num_batches_tracked" not in state

    def test_resets(self):
        layer = randomized(FusedBatchNorm3d(7))
        layer(torch.randn(SHAPE))
        layer.reset_running_stats()
        torch.testing.assert_close(list(layer.buffers()), list(nn.BatchNorm3d(7).buffers()))
        assert (layer.weight != 1).all()
        layer.reset_parameters()
        torch.testing.assert_close(layer.state_dict(), nn.BatchNorm3d(7).state_dict())

    def test_repr(self):
        expected = "FusedBatchNorm2d(3, eps=0.001, momentum=None, affine=True, bias=True, track_running_stats=False)"
        assert repr(FusedBatchNorm2d(3, 1e-3, None, True, False)) == expected

    def test_copies_hooks_and_moves(self):
        layer, x, seen = randomized(FusedBatchNorm3d(7)), torch.randn(SHAPE, requires_grad=True), []
        expected = layer(x)
        for twin in (
            copy.deepcopy(layer),
            pickle.loads(pickle.dumps(layer)),
            layer.to(torch.float64).to(torch.float32),
        ):
            assert torch.equal(twin(x), expected)
        layer.register_forward_hook(lambda *_: seen.append("forward"))
        layer.register_full_backward_hook(lambda *_: seen.append("backward"))
        layer(x).sum().backward()
        assert seen == ["forward", "backward"]
        assert FusedBatchNorm3d(7, device="meta")(x.to("meta")).shape == SHAPE

    def test_clearing_track_running_stats_freezes_them(self):
        layer = randomized(FusedBatchNorm3d(7))
        layer.track_running_stats = False
        check(layer, torch.randn(SHAPE))
        check(layer.eval(), torch.randn(SHAPE))
        assert layer.num_batches_tracked == 0

    def test_sync_conversion_keeps_the_relu(self):
        assert type(nn.SyncBatchNorm.convert_sync_batchnorm(FusedBatchNorm3d(7))) is FusedBatchNorm3d

    @pytest.mark.parametrize("training", [True, False])
    def test_the_addend_and_the_result_may_be_changed_before_backward(self, back_end, training):
        layer, x = FusedBatchNorm3d(7).train(training), torch.randn(SHAPE, requires_grad=True)
        expected = torch.autograd.grad((layer(x, torch.ones(SHAPE)) * 2).sum(), x)
        result = layer(x, addend := torch.ones(SHAPE))
        addend.zero_()
        torch.testing.assert_close(torch.autograd.grad(result.mul_(2).sum(), x), expected)

    def test_empty_batches_transforms_and_autocast(self):
        layer, x = FusedBatchNorm3d(7), torch.randn(SHAPE)
        assert layer(x[:0]).shape == (0, *SHAPE[1:])
        assert not layer.running_mean.any()
        torch.testing.assert_close(torch.vmap(layer.eval())(x[None])[0], layer(x))
        with torch.autocast("cpu"):
            torch.testing.assert_close(layer(x.bfloat16(), x), layer(x, x), rtol=0.02, atol=0.02)

    @pytest.mark.parametrize(
        ("x", "addend", "message"),
        [
            (torch.zeros(2, 7, 3, 3), None, r"expected 5D input \(got 4D input\)"),
            (torch.zeros(2, 6, 3, 3, 3), None, r"expected 7 channels on axis 1, got shape \(2, 6, 3, 3, 3\)"),
            (torch.zeros(SHAPE), torch.zeros(7, 1, 1, 1), r"addend is torch.float32 \(7, 1, 1, 1\)"),
            (torch.zeros(SHAPE), torch.zeros(SHAPE).double(), "addend is torch.float64"),
            (torch.zeros(1, 7, 1, 1, 1), None, "more than 1 value per channel"),
        ],
    )
    def test_bad_input_is_named_and_changes_nothing(self, x, addend, message):
        layer = FusedBatchNorm3d(7)
        with pytest.raises(ValueError, match=message):
            layer(x, addend)
        torch.testing.assert_close(layer.state_dict(), FusedBatchNorm3d(7).state_dict())

    def test_double_backward_fails_clearly(self):
        x = torch.randn(SHAPE, requires_grad=True)
        with pytest.raises(RuntimeError, match="no double backward"):
            torch.autograd.grad(FusedBatchNorm3d(7)(x).sum(), x, create_graph=True)
