"""Each operator on a split volume gives one process's results, and leaves the volume split or says that it does not."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from hypothesis import given, strategies
from support import Function, assert_close, randomized
from torch import nn
from torch.nn import functional
from torch.profiler import profile
from volumes import GATHERS, compare, spatial, spread, whole

import fuseline
from fuseline.distributed import placement, sbp, to_global, to_local
from fuseline.distributed.spatial.convolution import Taps
from fuseline.nn import FusedBatchNorm3d


def function(body):
    return lambda: Function(lambda _, x: body(x))


def masked(x):
    x = x.clone()
    x[x < 0] = 0.5
    return x


LAYERS = {
    "convolution": lambda: nn.Conv3d(4, 3, 3, padding=1),
    "no padding": lambda: nn.Conv3d(4, 3, 3),
    "same, even": lambda: nn.Conv3d(4, 3, 4, padding="same"),
    "strided": lambda: nn.Conv3d(4, 4, 3, 2, 1, groups=2),
    "one tap, strided": lambda: nn.Conv3d(4, 3, 1, 2),
    "dilated past the neighbour": lambda: nn.Conv3d(4, 4, 3, padding=6, dilation=6, groups=4),
    "reflecting": lambda: nn.Conv3d(4, 3, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose3d(4, 3, 2, 2),
    "transposed, overlapping": lambda: nn.ConvTranspose3d(4, 3, 3, 2, 1, 1),
    "transposed, with gaps": lambda: nn.ConvTranspose3d(4, 3, 2, 3, 1, 2, dilation=2),
    "batch norm": lambda: nn.BatchNorm3d(4),
    "batch norm in evaluation": lambda: nn.BatchNorm3d(4).eval(),
    "fused batch norm": lambda: FusedBatchNorm3d(4),
    "instance norm": lambda: nn.Sequential(nn.Conv3d(4, 4, 1), nn.InstanceNorm3d(4, affine=True)),
    "instance norm as a function": function(functional.instance_norm),
    "group norm": lambda: nn.Sequential(nn.Conv3d(4, 4, 1), nn.GroupNorm(2, 4)),
    "bare group norm": lambda: nn.GroupNorm(1, 4, affine=False),
    "max pooling": lambda: nn.MaxPool3d(2),
    "overlapping max pooling": lambda: nn.MaxPool3d(3, 2, 1, ceil_mode=True),
    "average pooling": lambda: nn.AvgPool3d(3, 2, 1, count_include_pad=False),
    "adaptive pooling": lambda: nn.AdaptiveAvgPool3d((5, 4, 3)),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "trilinear": lambda: nn.Upsample(scale_factor=1.5, mode="trilinear"),
    "aligned": lambda: nn.Upsample((7, 9, 8), mode="trilinear", align_corners=True),
    "padding": lambda: nn.Sequential(nn.ConstantPad3d((1, -1, 2, 0, 3, -1), 0.5), nn.ReplicationPad3d(2)),
    "activations": lambda: nn.Sequential(nn.PReLU(4), nn.GELU(), nn.SiLU(), nn.ELU(inplace=True), nn.Softmax(1)),
    "channels": function(lambda x: torch.cat([x[:, 1:], *x.chunk(2, 1), x[:, 0].unsqueeze(1), x.amax(1, True)], 1)),
    "crops": function(lambda x: x[:, :, 1:-1, 1:, :-1] + x[:, :, :-2, :-1, 1:].flip(2, 3)),
    "repeating": function(lambda x: x.repeat(1, 3, 1, 1, 1)),
    "masking": function(masked),
    "counting": function(lambda x: x * (x > 2).count_nonzero((2, 3))[..., None, None, :] * (x > 2).any(2, True)),
    "new with more channels": function(lambda x: x[:, :1].new_ones(x.shape).mul_(x)),
    "steps": function(lambda x: x[:, :, 1::2, ::2, ::3]),
    "gate": function(lambda x: x * functional.adaptive_avg_pool3d(x, 1).sigmoid() + x.amax((2, 3, 4), True)),
    "gate from a window": function(lambda x: x * functional.avg_pool3d(x, x.shape[2:]).tanh()),
    "standardising": function(lambda x: (x - x.mean()) / x.std() + x.max() / x.norm()),
    "layer norm": lambda: Function(lambda self, x: self.norm(x.movedim(1, -1)).movedim(-1, 1), norm=nn.LayerNorm(4)),
    "down to one plane and up": lambda: nn.Sequential(
        *(layer for _ in range(4) for layer in (nn.Conv3d(4, 4, 3, 2, 1), nn.Tanh())),
        *(layer for _ in range(3) for layer in (nn.ConvTranspose3d(4, 4, 2, 2), nn.GroupNorm(2, 4), nn.Tanh())),
    ),
}
# With four ranks, 9 planes leave the last one none.
SHAPES = {2: [(2, 4, 8, 5, 6), (1, 4, 9, 5, 4), (2, 4, 11, 4, 5)], 3: [(2, 4, 5, 10, 6)], 4: [(1, 4, 5, 6, 13)]}


def along_each_axis(name):
    for axis, shapes in SHAPES.items():
        for shape in shapes:
            x = torch.randn(shape, dtype=torch.float64) + 1
            (y,), _ = compare(randomized(LAYERS[name]()).double(), x, (sbp.split(axis),))
            assert y.placements == (sbp.split(axis),), shape


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_the_volume_split(on_spatial_ranks, name):
    on_spatial_ranks(4, along_each_axis, name)


def on_other_ranks(name, ranks, layout):
    x = torch.randn(3, 4, 7, 5, 6, dtype=torch.float64)
    (y,), _ = compare(randomized(LAYERS[name]()).double(), x, layout, placement("cpu", ranks))
    return y.placements


@pytest.mark.parametrize("name", LAYERS)
def test_on_a_grid_of_samples_and_planes(on_spatial_ranks, name):
    (samples, planes), *_ = on_spatial_ranks(4, on_other_ranks, name, [[0, 1], [2, 3]], (sbp.split(0), sbp.split(2)))
    # That function folds the samples into the channels.
    assert planes == sbp.split(2) and (samples == sbp.split(0) or name == "instance norm as a function")


def with_two_cuts():
    grid, x = placement("cpu", [[0, 1], [2, 3]]), torch.randn(3, 2, 7, 5, 4, dtype=torch.float64)
    compare(nn.Conv3d(2, 2, 3).double(), x, (sbp.split(2), sbp.split(3)), grid, gathers=True)
    stacking = Function(lambda _, x: torch.stack([x, x.sin()]).mean(0))
    compare(stacking, x, (sbp.split(0), sbp.split(2)), grid, gathers=True)


def test_a_second_cut_on_a_grid_is_gathered(on_spatial_ranks):
    on_spatial_ranks(4, with_two_cuts)


@pytest.mark.parametrize("name", ["strided", "group norm", "trilinear"])
def test_on_some_of_the_ranks(on_spatial_ranks, name):
    assert on_spatial_ranks(4, on_other_ranks, name, [1, 3], (sbp.split(2),))[1] == (sbp.split(2),)


def with_a_plane_left_over():
    for layer in (nn.AvgPool3d(2), nn.Upsample(scale_factor=0.5, mode="trilinear")):
        compare(layer, torch.randn(1, 2, 7, 4, 4, dtype=torch.float64), where=placement("cpu", [0, 1, 2]))


def test_a_rank_whose_planes_no_output_reads(on_spatial_ranks):
    on_spatial_ranks(4, with_a_plane_left_over)


def compiled_layer(name, shape, axis):
    layers = nn.Conv3d(4, 4, 1), nn.Tanh(), LAYERS[name](), nn.Tanh()
    (y,), ran = compare(randomized(nn.Sequential(*layers)), torch.randn(shape), (sbp.split(axis),), compiled=True)
    assert y.placements == (sbp.split(axis),)
    return bool(ran.kernels())


COMPILED = ["strided", "dilated past the neighbour", "transposed, overlapping", "overlapping max pooling", "trilinear"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in COMPILED else [pytest.mark.slow]) for name in LAYERS]
)
def test_compiled_also_with_an_empty_piece(on_spatial_ranks, name):
    assert all(on_spatial_ranks(4, compiled_layer, name, (2, 4, 9, 5, 6), 2)[:3])


@pytest.mark.slow
@pytest.mark.parametrize("axis", [3, 4])
@pytest.mark.parametrize("name", [*COMPILED, "convolution", "one tap, strided"])
def test_compiled_along_height_and_width(on_spatial_ranks, name, axis):
    assert all(on_spatial_ranks(2, compiled_layer, name, (1, 4, 5, 15, 19), axis))


def linear_over_channels(learns):
    linear = nn.Linear(3, 5).double().requires_grad_(learns)
    model = Function(lambda self, x: self.linear(x.movedim(1, -1)).movedim(-1, 1), linear=linear)
    (y,), _ = compare(model, torch.randn(1, 3, 9, 5, 6, dtype=torch.float64))
    assert y.placements == (sbp.split(2),)


@pytest.mark.parametrize("learns", [True, False])
def test_a_linear_layer_over_the_channels_of_one_volume(on_spatial_ranks, learns):
    on_spatial_ranks(4, linear_over_channels, learns)


def in_fewer_dimensions():
    for axes in (1, 2):
        kinds = [getattr(nn, f"{name}{axes}d") for name in ("Conv", "InstanceNorm", "MaxPool", "ConvTranspose")]
        model = nn.Sequential(kinds[0](2, 4, 3, padding=1), kinds[1](4), kinds[2](3, 2), kinds[3](4, 2, 3, 2))
        for compiled in (False, True):
            (y,), _ = compare(
                copy.deepcopy(model), torch.randn(2, 2, 21, 9)[..., 0 if axes == 1 else slice(None)], compiled=compiled
            )
            assert y.placements == (sbp.split(2),)


def test_images_and_signals(on_spatial_ranks):
    on_spatial_ranks(2, in_fewer_dimensions)


@given(*(strategies.integers(*ends) for ends in ((1, 9), (1, 4), (0, 9), (0, 20), (1, 9))))
def test_a_narrow_window_has_all_readers_and_paddings_that_pytorch_takes(reach, stride, padding, start, length):
    own = range(start, start + length)
    planes, fetched, before, after = Taps(reach, stride, padding).narrow_window(own)
    readers = [o for o in range(-20, 40) if {*own} & {*range(o * stride - padding, o * stride - padding + reach)}]
    assert list(fetched) == readers and {*readers} <= {*planes}
    assert before >= 0 and 0 <= after < stride and planes.start * stride - padding + before == start
    assert (len(planes) - 1) * stride + reach - 2 * before + after == length


def dice(x, labels, classes):
    chances, truth = x.softmax(1), (labels.unsqueeze(1) == classes).to(x.dtype)
    common, total = (chances * truth).flatten(2).sum(-1), (chances + truth).sum((2, 3, 4))
    return 1 - (2 * common / total).mean()


LOSSES = {
    "cross entropy": lambda x, labels, _: functional.cross_entropy(x, labels),
    "weighted": lambda x, labels, c: functional.cross_entropy(x, labels, c.flatten().double() + 1, ignore_index=2),
    "unreduced": lambda x, labels, _: functional.cross_entropy(x, labels, reduction="none").square().mean(),
    "smoothed": lambda x, labels, _: functional.cross_entropy(x, labels, label_smoothing=0.1),
    "binary": lambda x, labels, _: functional.binary_cross_entropy_with_logits(x[:, 0], (labels > 1).double()),
    "squared": lambda x, labels, _: functional.mse_loss(x, x.detach().sin()) + functional.l1_loss(x, x.cos()),
    "dice": dice,
    "one-hot": lambda x, labels, _: (x.softmax(1) * functional.one_hot(labels, 3).movedim(-1, 1)).mean(),
    "focal": lambda x, labels, _: (1 - x.softmax(1).gather(1, labels.unsqueeze(1))).square().mean(),
}


def with_loss(name):
    where = placement.all("cpu")
    spatial(nn.Identity())
    for shape, axis in [((2, 3, 8, 4, 5), 2), ((1, 3, 9, 4, 5), 2), ((2, 3, 11, 3, 2), 2), ((2, 3, 5, 7, 4), 3)]:
        x, labels = torch.randn(shape, dtype=torch.float64), torch.randint(3, (shape[0], *shape[2:]))
        classes = torch.arange(3).view(3, 1, 1, 1)
        (expected := LOSSES[name](x.requires_grad_(), labels, classes)).backward()
        ours = spread(x.detach(), where, sbp.split(axis)).requires_grad_()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", GATHERS)
            loss = LOSSES[name](ours, spread(labels, where, sbp.split(axis - 1)), spread(classes, where, sbp.broadcast))
            loss.backward()
        assert math.isclose(loss.item(), expected.item(), rel_tol=1e-12)
        assert_close(whole(ours.grad), x.grad, tolerance=1e-12)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(on_spatial_ranks, name):
    on_spatial_ranks(4, with_loss, name)


def with_einsum():
    for formula in ("bcxyz,bcxyz->bc", "bcxyz,bdxyz->bcd"):
        model = Function(lambda _, x, formula=formula: torch.einsum(formula, x, x.softmax(1)))
        compare(model, torch.randn(2, 3, 9, 4, 5, dtype=torch.float64))


def test_einsum_sums_over_the_voxels_without_gathering(on_spatial_ranks):
    on_spatial_ranks(4, with_einsum)


def pooling_indices():
    x = torch.randn(2, 2, 9, 7, 6)
    spatial(pool := nn.MaxPool3d(3, 2, 1, return_indices=True))
    for axis in (2, 3, 4):
        assert whole(pool(spread(x, placement.all("cpu"), sbp.split(axis)))[1]).equal(pool(x)[1])


def test_indices_count_the_whole_volume(on_spatial_ranks):
    on_spatial_ranks(4, pooling_indices)


GATHERED = {
    "cumulative sum": lambda x: x.cumsum(2) + x.cumsum(2).sin(),
    "rolling": lambda x: x.roll(2, 2),
    "joining planes": lambda x: torch.cat([x, x], 2),
    "one plane": lambda x: x[:, :, 3],
    "flattening": lambda x: x.flatten(1),
    "in place": lambda x: x.clone().cumsum_(2),
    "unknown to DTensor": lambda x: functional.grid_sample(
        x, x[:, :1].movedim(1, -1).expand(-1, -1, -1, -1, 3), align_corners=True
    ),
    "pooling without channels": lambda x: functional.max_pool3d(x[:1, 0], 3, 1, 1),
    "circular": lambda x: functional.pad(x, [1] * 6, "circular"),
    "global maximum": lambda x: functional.adaptive_max_pool3d(x, 1),
}


def gathering(name, compiled):
    def build():
        return nn.Sequential(nn.Conv3d(2, 2, 3, padding=1), nn.Sequential(Function(lambda _, x: GATHERED[name](x))))

    x = torch.randn(2, 2, 7, 4, 4)
    compare(build(), x, compiled=compiled, gathers=True)
    model, x = spatial(build()), spread(x, placement.all("cpu"), sbp.split(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            (fuseline.compile(model) if compiled else model)(x).sum().backward()
    return [str(each.message) for each in caught if "gathers" in str(each.message)]


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in GATHERED), ("cumulative sum", True)])
def test_anything_else_is_gathered_with_one_warning_that_names_the_layer(on_spatial_ranks, name, compiled):
    (warning,), _ = on_spatial_ranks(2, gathering, name, compiled)
    assert warning.startswith("The layer 1.0 (Function) gathers the whole volume")


def beside_a_plain_model():
    where = placement("cpu", [0, 2])
    x, layer = spread(torch.randn(2, 2, 8, 4, 4), where, sbp.split(2)), nn.Conv3d(2, 2, 3)
    earlier = to_global(copy.deepcopy(layer), where, sbp.broadcast)
    ours = pickle.loads(pickle.dumps(spatial(copy.deepcopy(layer), where)))
    later = to_global(copy.deepcopy(layer), where, sbp.broadcast)
    found = [model(x).placements[0] for model in (earlier, later, ours, to_global(ours, where))]
    found += [to_global(ours, where, spatial=False)(x).placements[0], to_global(later, spatial=True)(x).placements[0]]
    assert not to_local(earlier)._forward_pre_hooks
    return [getattr(each, "dim", None) for each in found]


def test_other_models_still_split_the_batch(on_spatial_ranks):
    assert on_spatial_ranks(4, beside_a_plain_model)[0] == [0, 0, 2, 2, 0, 2]


def misuse():
    model, x = spatial(nn.Conv3d(2, 2, 5)), spread(torch.randn(1, 2, 4, 6, 6), placement.all("cpu"), sbp.split(2))
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        model(x)
    with pytest.raises(RuntimeError, match="would not reach the original"):
        x[:, :, 1:3] = 0
    with pytest.raises(NotImplementedError, match="shape of a split volume in place"):
        x.clone().squeeze_(0)
    with pytest.raises(RuntimeError, match="local tensor of shape"):
        x + torch.ones(6)
    with pytest.raises(ValueError, match="leave out per_rank_statistics"):
        to_global(model, spatial=True, per_rank_statistics=True)
    x[:, 1, :, 2:] = 7
    assert (whole(x)[:, 1, :, 2:] == 7).all()


def test_misuse_is_refused_on_all_ranks(on_spatial_ranks):
    on_spatial_ranks(2, misuse)


COPIES = {
    "a plane": lambda x: x[:, :, 0],
    "a chunk": lambda x: x.chunk(2, 2)[0],
    "flattened": lambda x: x.view(-1),
    "detached": lambda x: x[:, :, 1:3].detach(),
    "a slice of a slice": lambda x: x[:, :, 1:][:, :, 1:],
}


def using_a_copy(name):
    spatial(nn.Identity())
    x = spread(torch.randn(2, 2, 7, 3, 3), placement.all("cpu"), sbp.split(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", GATHERS)
        view = COPIES[name](x)
        for write in (view.zero_, view.normal_):
            with pytest.raises(RuntimeError, match="would not reach the original"):
                write()
        view.clone().zero_()
        x[:, 0].zero_()
        with pytest.raises(RuntimeError, match="lacks what was written to the original"):
            view + 1
        assert whole(COPIES[name](x) + 1).equal(COPIES[name](whole(x)) + 1)


@pytest.mark.parametrize("name", COPIES)
def test_a_view_across_the_cut_never_differs_from_its_original_in_silence(on_spatial_ranks, name):
    on_spatial_ranks(2, using_a_copy, name)


def using_a_copy_when_compiled():
    def late_read(_, x):
        view = (x := x.sin())[:, :, 1:]
        x.mul_(2)
        return view + 1

    x = spread(torch.randn(2, 2, 7, 3, 3), placement.all("cpu"), sbp.split(2))
    for body in (late_read, lambda _, x: x.sin()[:, :, 1:].relu_()):
        with pytest.raises(RuntimeError, match="so it is a copy"):
            fuseline.compile(spatial(Function(body)))(x)


def test_nor_does_it_when_compiled(on_spatial_ranks):
    on_spatial_ranks(2, using_a_copy_when_compiled)


def in_inference_mode():
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.MaxPool3d(2), nn.Upsample(scale_factor=2)
    )
    expected = model.eval()(x := torch.randn(1, 2, 10, 4, 4))
    model, x = spatial(model), spread(x, placement.all("cpu"), sbp.split(2))
    with torch.inference_mode():
        results = [model(x), fuseline.compile(model, freeze=True)(x), model(x)]
    for result in results:
        assert result.placements == (sbp.split(2),)
        assert_close(whole(result), expected.double())


def test_inference_and_frozen_weights(on_spatial_ranks):
    on_spatial_ranks(2, in_inference_mode)


def bytes_sent(shape):
    model = spatial(nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv3d(8, 3, 3, padding=1)))
    where = placement.all("cpu")
    x, labels = spread(torch.randn(1, 1, *shape), where, sbp.split(2)), torch.randint(3, (1, *shape))
    labels = spread(labels, where, sbp.split(1))
    with profile(record_shapes=True) as profiler:
        functional.cross_entropy(model(x), labels).backward()
    events = [event for event in profiler.events() if event.name.startswith("gloo:") and event.name != "gloo:recv"]
    return sum(math.prod(event.input_shapes[0]) for event in events)


def test_traffic_follows_the_area_of_the_cut(on_spatial_ranks):
    shallow, deep, wide = (on_spatial_ranks(2, bytes_sent, shape)[0] for shape in ((8, 8, 8), (64, 8, 8), (8, 8, 16)))
    # A plane of each layer's input, and one of its output's gradient.
    assert shallow == deep and wide - shallow == 64 * (1 + 8 + 8 + 3)
