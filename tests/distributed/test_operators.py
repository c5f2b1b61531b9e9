"""Layers and losses on global tensors give one process's results, in every sbp."""

import copy
import itertools
import math

import pytest
import torch
from support import Function, Ran, assert_close, randomized
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_module, distribute_tensor
from torch.nn import functional
from torch.profiler import profile

import fuseline
from fuseline.distributed import placement, sbp, to_global, to_local
from fuseline.ir.kernels import Correlate, Pool, Remap
from fuseline.nn import FusedBatchNorm3d
from fuseline.runtime.runner import recording

SHAPE = (5, 16, 8, 8, 8)
KINDS = [sbp.broadcast, sbp.partial_sum, *map(sbp.split, (0, 1, 2, 4))]
LAYERS = {
    "convolution": lambda: nn.Conv3d(16, 4, 3, padding=1),
    "transposed convolution": lambda: nn.ConvTranspose3d(16, 4, 2, 2, groups=2),
    "batch norm": lambda: nn.BatchNorm3d(16),
    "batch norm in evaluation": lambda: nn.BatchNorm3d(16).eval(),
    "bare batch norm": lambda: nn.BatchNorm3d(16, affine=False, track_running_stats=False),
    "cumulative batch norm": lambda: nn.BatchNorm3d(16, momentum=None),
    "fused": lambda: FusedBatchNorm3d(16, momentum=None),
    "fused in evaluation": lambda: FusedBatchNorm3d(16).eval(),
    "instance norm": lambda: nn.InstanceNorm3d(16, affine=True),
    "group norm": lambda: nn.GroupNorm(4, 16),
    "pooling": lambda: nn.Sequential(
        nn.MaxPool3d(2), nn.AvgPool3d(2, 1), nn.AdaptiveAvgPool3d(2), nn.AdaptiveMaxPool3d(1)
    ),
    "resampling": lambda: nn.Sequential(nn.Upsample(5), nn.Upsample(6, mode="trilinear"), nn.ReflectionPad3d(1)),
    "activations": lambda: nn.Sequential(nn.PReLU(16), nn.GELU(), nn.LeakyReLU(inplace=True), nn.Softmax(1)),
    "extremes": lambda: Function(
        lambda _, x: (x - x.max() + x.amin(0) + largest(x) * x.argmax(1, True)) / x.norm(math.inf) + x.argmin()
    ),
    "attention": lambda: Function(
        lambda _, x: functional.scaled_dot_product_attention(*[x.sum(2)] * 3, is_causal=True)
    ),
    "across samples": lambda: Function(lambda _, x: x - x.mean(0) + x.var() + x.sum(()) * x.mean(())),
}


def largest(x):
    # PyTorch 2.11 scatters the gradient of `max` along an axis into a local tensor, and so raises an error.
    return x.max(1, True)[0] if torch.__version__ >= "2.12" else x.amax(1, True)


def whole(item):
    return to_local(to_global(item, placement.all("cpu"), sbp.broadcast))


def spread(tensor, where, layout):
    everywhere = to_global(tensor, placement.all("cpu"), sbp.broadcast)
    result = to_global(everywhere, where, layout)
    if layout == (sbp.partial_sum,) and len(where.ranks) > 1:
        to_local(result).add_(1 if distributed.get_rank() != where.ranks[0] else 1 - len(where.ranks))
    return result


def compare(model, x, where, layout, tolerance=1e-12, compiled=False):
    reference, exact = copy.deepcopy(model).double(), x.double().requires_grad_()
    (expected := reference(exact)).backward(gradient := torch.randn_like(expected))
    to_global(model, where, (sbp.broadcast,) * len(layout))
    ours = spread(x.detach(), where, layout).requires_grad_()
    result = (fuseline.compile(model) if compiled else model)(ours)
    result.backward(
        spread(gradient.to(x.dtype), where, (sbp.split(0) if result.dim() else sbp.broadcast,) * len(layout))
    )
    found = whole([result, ours.grad, *(p.grad for p in model.parameters()), *model.buffers()])
    wanted = [expected, exact.grad, *(p.grad for p in reference.parameters()), *reference.buffers()]
    for index, pair in enumerate(zip(found, wanted, strict=True)):
        assert_close(*pair, f"with {layout}, tensor {index} of {model}", tolerance)


def in_every_sbp(name, ranks):
    where = placement("cpu", ranks)
    grid = [(a, b) for a, b in itertools.product(KINDS[:4], repeat=2) if a != b or a == sbp.split(0)]
    for layout in grid if isinstance(ranks[0], list) else [(kind,) for kind in KINDS]:
        compare(randomized(LAYERS[name]()).double(), torch.randn(SHAPE, dtype=torch.float64) + 1, where, layout)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_converts_any_sbp_also_with_an_empty_piece(on_ranks, name):
    on_ranks(4, in_every_sbp, name, [0, 1, 2, 3])


@pytest.mark.parametrize("ranks", [[[0, 1], [2, 3]], [1, 3]], ids=["grid", "subset"])
@pytest.mark.parametrize("name", ["convolution", "batch norm"])
def test_on_other_placements(on_ranks, name, ranks):
    on_ranks(4, in_every_sbp, name, ranks)


@pytest.mark.parametrize("name", ["cumulative batch norm", "extremes"])
def test_ranks_outside_the_placement_follow(on_ranks, name):
    on_ranks(3, in_every_sbp, name, [0, 2])


def arithmetic_on_pending_sums():
    where, wrong = placement.all("cpu"), []
    names = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "remainder", "floor_divide", "atan2", "xlogy")
    formulas = {name: lambda a, b, name=name: getattr(torch, name)(a, b) for name in names} | {
        "div_": lambda a, b: a.clone().div_(b),
        "mul_": lambda a, b: a.clone().mul_(b),
        "rounded": lambda a, b: a.div(b, rounding_mode="trunc"),
        "with numbers": lambda a, b: (a + 1) * (2 - b) + 3 / a,
        "addcmul": lambda a, b: a.addcmul(a, b),
        "addcdiv": lambda a, b: a.addcdiv(a, b),
        "lerp": lambda a, b: a.lerp(b, a),
        "foreach": lambda a, b: torch._foreach_div([a], [b])[0] + torch._foreach_mul([a], [b])[0],
    }
    # DTensor follows the operand that has more axes.
    shapes = [((3,), (3,)), ((), (3,)), ((3,), ())]
    for (name, formula), sizes, *layouts in itertools.product(formulas.items(), shapes, KINDS[:2], KINDS[:2]):
        operands = [2 + 3 * torch.rand(size, dtype=torch.float64) for size in sizes]
        try:
            result = formula(*(spread(x, where, (layout,)) for x, layout in zip(operands, layouts, strict=True)))
        except RuntimeError:
            assert name.endswith("_"), "only a result in place may be refused"
            continue
        if not torch.allclose(whole(result), formula(*operands)):
            wrong.append((name, sizes, layouts))
    assert wrong == [], wrong


def test_arithmetic_on_pending_sums_is_that_of_their_values(on_ranks):
    on_ranks(2, arithmetic_on_pending_sums)


def compiled_without_samples():
    layer, x = nn.BatchNorm1d(3, track_running_stats=False), torch.randn(4, 3, 5)
    expected, where = layer(x), placement.all("cpu")
    with torch.no_grad():
        result = fuseline.compile(to_global(layer, where, sbp.broadcast))(spread(x, where, (sbp.split(0),)))
    torch.testing.assert_close(whole(result), expected)


def test_a_compiled_rank_with_no_samples_still_joins_the_collective(on_ranks):
    on_ranks(3, compiled_without_samples)


def changing_in_place():
    where, x = placement.all("cpu"), torch.zeros(2, requires_grad=True)
    (y := to_global(x.sigmoid(), where, sbp.split(0))).mul_(2).sum().backward()
    assert x.grad.tolist() == [0.5, 0.5]
    with pytest.raises(RuntimeError, match="modified inplace"):
        to_local(y).mul_(2)
    assert whole(to_global(torch.ones(1), where, sbp.partial_sum).fill_(3)) == 3


def test_changes_in_place_are_right_or_refused(on_ranks):
    on_ranks(2, changing_in_place)


def fused_kernels(name):
    with recording() as events:
        compare(randomized(LAYERS[name]()), torch.randn(SHAPE) + 100, placement.all("cpu"), (sbp.split(0),), 2e-5)
    return bool(Ran(events).kernels())


@pytest.mark.parametrize("name", ["fused", "fused in evaluation"])
def test_ranks_with_kernels_and_one_with_no_samples_work_together(on_ranks, name):
    assert on_ranks(4, fused_kernels, name) == [True, True, True, False]


def unet(self, x):
    skip = functional.gelu(self.norm(self.first(x)))
    deep = functional.interpolate(self.groups(self.deep(functional.max_pool3d(skip, 2))), scale_factor=2.0)
    return self.last(torch.cat([skip, deep], 1))


def compiled_unet():
    convolutions = {"first": (16, 8), "deep": (8, 8), "last": (16, 3)}
    layers = {name: nn.Conv3d(*channels, 3, padding=1, bias=name != "first") for name, channels in convolutions.items()}
    model = randomized(Function(unet, norm=nn.InstanceNorm3d(8, affine=True), groups=nn.GroupNorm(2, 8), **layers))
    with recording() as events, profile() as profiler:
        compare(model, torch.randn(SHAPE), placement("cpu", [0, 2]), (sbp.split(0),), 2e-5, compiled=True)
    assert not [event for event in profiler.events() if "gather" in event.name and "functional" in event.name]
    return [bool(Ran(events).kernels(kind)) for kind in (Correlate, Pool, Remap)], set(Ran(events).fallbacks)


def test_a_compiled_unet_keeps_its_kernels_and_its_samples(on_ranks):
    holder, outsider = ([True] * 3, set()), ([False] * 3, set())
    assert on_ranks(3, compiled_unet) == [holder, outsider, holder]


def losses():
    where, scores = placement.all("cpu"), torch.randn(5, 3, 4, 2, dtype=torch.float64)
    labels, weight, target = torch.randint(3, (5, 4, 2)), scores[0, :, 0, 0].abs(), torch.rand_like(scores)
    for reduction in ("none", "mean", "sum"):
        for index, loss in enumerate(
            [
                lambda x, self, **way: functional.cross_entropy(x, self.labels, self.weight, ignore_index=1, **way),
                lambda x, self, **way: functional.cross_entropy(x[:, :, 0, 0], self.labels[:, 0, 0], **way),
                lambda x, self, **way: functional.cross_entropy(x, self.labels, label_smoothing=0.1, **way),
                lambda x, self, **way: functional.mse_loss(x, self.target, **way),
                lambda x, self, **way: functional.l1_loss(x, self.target, **way),
                lambda x, self, **way: functional.smooth_l1_loss(x, self.target, **way),
                lambda x, self, **way: functional.soft_margin_loss(x, self.target, **way),
                lambda x, self, **way: functional.mse_loss(x.sum(), self.target.sum(), **way),
                lambda x, self, **way: functional.huber_loss(x, self.target, **way),
                lambda x, self, **way: functional.binary_cross_entropy(x.sigmoid(), self.target, **way),
                lambda x, self, **way: functional.binary_cross_entropy_with_logits(x, self.target, **way),
            ]
        ):
            plain, exact = Function(None, labels=labels, weight=weight, target=target), scores.clone().requires_grad_()
            ours, split = spread(scores, where, (sbp.split(0),)).requires_grad_(), copy.copy(plain)
            split.labels, split.target = (spread(tensor, where, (sbp.split(0),)) for tensor in (labels, target))
            split.weight = spread(weight, where, (sbp.broadcast,))
            expected, result = loss(exact, plain, reduction=reduction), loss(ours, split, reduction=reduction)
            expected.sum().backward()
            result.sum().backward()
            assert_close(whole(result), expected, f"loss {index}, {reduction}", 1e-12)
            assert_close(whole(ours.grad), exact.grad, f"the gradient of loss {index}, {reduction}", 1e-12)


@pytest.mark.parametrize("size", [2, 4])
def test_losses_weigh_uneven_pieces_by_their_samples(on_ranks, size):
    on_ranks(size, losses)


def random_numbers():
    torch.manual_seed(distributed.get_rank())
    where = placement.all("cpu")
    copies, pieces = (to_global(torch.ones(4, 50, 2), where, layout) for layout in (sbp.broadcast, sbp.split(0)))
    drawn = [
        functional.dropout(copies),
        functional.dropout1d(copies),
        torch.randn_like(copies),
        nn.init.normal_(copies),
    ]
    drawn += [torch.empty_like(copies).exponential_(), torch.multinomial(torch.ones_like(copies)[..., 0], 9).float()]
    return to_local(drawn), to_local(functional.dropout(pieces))


def test_copies_stay_copies_under_random_operators_whatever_the_seeds(on_ranks):
    first, second = on_ranks(2, random_numbers)
    assert all(a.equal(b) and a.std() > 0.5 for a, b in zip(first[0], second[0], strict=True))
    assert not first[1].equal(second[1])


def per_rank(kind, compiled):
    model, x = randomized(nn.Sequential(kind(16))), torch.randn(SHAPE).split([3, 2])[distributed.get_rank()]
    alone, where = copy.deepcopy(model).double(), placement.all("cpu")
    (expected := alone(x.double())).pow(3).sum().backward()
    distributed.all_reduce(alone[0].weight.grad)
    to_global(model, where, sbp.broadcast, per_rank_statistics=True)
    with recording() as events:
        result = (fuseline.compile(model) if compiled else model)(to_global(x, where, sbp.split(0)))
    result.pow(3).sum().backward()
    assert_close(to_local(result), expected)
    assert_close(to_local(model[0].running_var), alone[0].running_var)
    assert_close(to_local(model[0].weight.grad), alone[0].weight.grad)
    assert Ran(events).kernels()
    assert "forward" not in vars(to_local(model)[0])


@pytest.mark.parametrize(("kind", "compiled"), [(FusedBatchNorm3d, False), (nn.BatchNorm3d, True)])
def test_per_rank_statistics_are_an_option(on_ranks, kind, compiled):
    on_ranks(2, per_rank, kind, compiled)


def mistakes():
    layer, x = to_global(nn.Conv1d(1, 1, 1), placement("cpu", [0]), sbp.broadcast), torch.ones(1, 1, 1)
    with pytest.raises(RuntimeError, match=r"local tensor of shape \(1, 1, 1\) beside a global one"):
        layer(x)
    with pytest.raises(RuntimeError, match=r"on placement\('cpu', \[1\]\) and on placement\('cpu', \[0\]\)"):
        layer(to_global(x, placement("cpu", [1]), sbp.broadcast))


def test_operands_must_be_global_and_in_one_place(on_ranks):
    on_ranks(2, mistakes)


def foreign_mesh():
    mesh, x = DeviceMesh("cpu", [0, 1]), torch.randn(4, 2, 6)
    model = Function(lambda self, x: self.layer(x).amax(1).sum(1), layer=nn.Conv1d(2, 2, 1))
    expected = model(x)
    result = distribute_module(model, mesh)(distribute_tensor(x, mesh))
    torch.testing.assert_close(result.full_tensor(), expected)


def test_other_libraries_global_tensors_still_work(on_ranks):
    on_ranks(2, foreign_mesh)


def as_on_a_gpu():
    where, x = placement.all("cpu"), torch.randn(5, 3, 4, dtype=torch.float64, requires_grad=True)
    weight, gradient = torch.randn(3, dtype=torch.float64), torch.randn_like(x)
    (expected := functional.batch_norm(x, None, None, weight, weight, True)).backward(gradient)
    ours, scale = spread(x.detach(), where, (sbp.split(0),)).requires_grad_(), spread(weight, where, (sbp.broadcast,))
    result = torch.ops.aten.cudnn_batch_norm(ours, scale, scale, None, None, True, 0.1, 1e-5)[0]
    result.backward(spread(gradient, where, (sbp.split(0),)))
    torch.testing.assert_close(whole([result, ours.grad]), [expected, x.grad])


def test_cudnns_operators_take_the_same_rule(on_ranks):
    on_ranks(2, as_on_a_gpu)
