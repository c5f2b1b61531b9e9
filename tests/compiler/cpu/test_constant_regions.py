"""Winograd's rounding differs across a tile, and yet outputs that read one constant must be equal."""

import copy
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies
from support import Ran, assert_close, assert_matches_float64, channel_counts, on_target, randomized, targets
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Correlate, Remap
from fuseline.perf.schedule import spaces
from fuseline.plan import planner
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("guarded_buffers")

AIR = -1024.0
LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
NORMS = {
    "instance": lambda channels: nn.InstanceNorm3d(channels, affine=True),
    "batch": nn.BatchNorm3d,
    "group": lambda channels: nn.GroupNorm(channels, channels),
}


@pytest.fixture(autouse=True)
def _never_planar(monkeypatch):
    """That form is direct, and so keeps constants anyway."""
    monkeypatch.setattr("fuseline.perf.schedule.MOST_PLANAR_CHANNELS", 0)


def any_winograd(random=None):
    """Winograd wherever it applies: under any tile and box, or else the planner's box for the largest tile."""

    def scheduler(convolution, batch, gradient, machine, winograd):
        options = spaces(convolution, batch, gradient, machine, winograd)
        if random is None:
            return options[-1].schedule(options[-1].start())
        space = random.choice(options[1:] or options)
        return space.schedule(tuple(random.randrange(len(option)) for option in space.options))

    return mock.patch.object(planner, "choose_schedule", scheduler)


def compiled_results(model, *inputs, random=None, winograd_layers=1):
    model = fuseline.compile(copy.deepcopy(model))
    with any_winograd(random), recording() as events:
        results = [model(x).detach() for x in inputs]
    tiles = [kernel.schedule.tile for kernel in Ran(events).kernels(Correlate)]
    assert sum(max(tile) > 1 for tile in tiles) == winograd_layers * len(inputs)
    return results


def in_float64(model, x):
    with torch.no_grad():
        return copy.deepcopy(model).double()(x.double())


def reading_only(layer, region):
    """The outputs, by sample and place, that read nothing outside the region: no other voxel, and no padding."""
    rank, counter = region.dim() - 1, copy.deepcopy(layer).double()
    counter.weight, counter.bias, counter.groups = (
        nn.Parameter(counter.weight.new_ones(1, 1, *layer.kernel_size)),
        None,
        1,
    )
    with torch.no_grad():
        met = counter(region[:, None].double())[:, 0]
        # Far from the edges, each output meets all the taps of its phase.
        margin = 12
        everywhere = counter(torch.ones(1, 1, *(size + 2 * margin for size in region.shape[1:]), dtype=torch.double))
    for axis, stride in zip(range(-rank, 0), layer.stride, strict=True):
        everywhere = everywhere.narrow(axis, margin * stride if layer.transposed else margin // stride, met.shape[axis])
    return met == everywhere[:, 0]


def assert_equal_within(layer, result, region):
    """Returns how many outputs that was about."""
    wanted, spreads = reading_only(layer, region), layer.stride if layer.transposed else [1] * len(layer.stride)
    for phases in product(*map(range, spreads)):
        index = (slice(None), *(slice(phase, None, spread) for phase, spread in zip(phases, spreads, strict=True)))
        values = result.movedim(1, -1)[index][wanted[index]]
        assert torch.equal(values, values[:1].expand_as(values)), f"phases {phases}"
    return int(wanted.sum())


def assert_uniform(result):
    assert torch.equal(result, result[:1, :, :1, :1, :1].expand_as(result))


def constants(channels, rank):
    return AIR * torch.rand(channels, *[1] * rank)


def check_regions(layer, extent, random):
    """One sample is air, one is air with specks, and one is tissue with blocks of air and of another constant."""
    rank, shape = len(extent), (3, layer.in_channels, *extent)
    labels = torch.zeros(3, *extent, dtype=torch.long)
    labels[1] = 2 * (torch.rand(extent) < 0.02)
    labels[2] = 2
    for label in (0, 1, 0, 1):
        corner = [int(torch.randint(size, ())) for size in extent]
        labels[(2, *(slice(max(0, first - 4), first + int(torch.randint(1, 5, ()))) for first in corner))] = label
    air = constants(layer.in_channels, rank)
    # Only the last channel tells the two constants apart.
    other = torch.cat([air[:-1], air[-1:] + 500])
    x = torch.where(labels[:, None] == 0, air, torch.where(labels[:, None] == 1, other, 300 * torch.randn(shape)))
    (result,) = compiled_results(layer, x, random=random)
    assert_close(result, in_float64(layer, x))
    assert assert_equal_within(layer, result, labels == 0)
    assert_equal_within(layer, result, labels == 1)


@pytest.mark.parametrize("layers", [LAYERS, TRANSPOSED], ids=["ordinary", "transposed"])
@given(data=strategies.data(), random=strategies.randoms(), target=targets)
def test_outputs_that_read_one_constant_are_equal_under_any_schedule(layers, data, random, target):
    rank, groups = data.draw(strategies.sampled_from([3, 2, 1])), data.draw(strategies.sampled_from([1, 1, 2, 3]))

    def per_axis(choices, first=None):
        drawn = [data.draw(strategies.sampled_from(first or choices))]
        return drawn + [data.draw(strategies.sampled_from(choices)) for _ in range(rank - 1)]

    # One axis, which may be any, can always take Winograd.
    order = data.draw(strategies.permutations(range(rank)))
    taps_and_strides = per_axis([3, 1, 2, 4, 5], [3, 4, 5, 7]), per_axis([1, 2, 3], [1, 2])
    geometry = *taps_and_strides, per_axis([1, 0, 2]), per_axis([1, 1, 2], [1])
    kernel, stride, padding, dilation = (tuple(each[axis] for axis in order) for each in geometry)
    inputs, outputs = groups * max(data.draw(channel_counts), min(groups, 2)), groups * data.draw(channel_counts)
    torch.manual_seed(data.draw(strategies.integers(0, 1000)))
    layer = layers[rank](inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups)
    with on_target(target):
        check_regions(layer, per_axis({1: range(20, 70), 2: range(11, 24), 3: range(11, 15)}[rank]), random)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize(
    ("layer", "extent"),
    [
        (lambda: nn.Conv3d(17, 7, 3, padding=1), (9, 14, 19)),
        (lambda: nn.Conv2d(3, 17, 7, 2, 3), (29, 38)),
        (lambda: nn.Conv2d(5, 7, 3, 1, 2, 2), (21, 23)),
        (lambda: nn.ConvTranspose3d(7, 17, 3, 2, 1), (5, 9, 10)),
        (lambda: nn.Conv2d(14, 34, 3, padding=(2, 1), dilation=(2, 1), groups=2), (13, 21)),
    ],
    ids=["padded", "stem", "sub-grids", "transposed", "dilated and grouped"],
)
def test_common_layers_on_each_target(layer, extent, target):
    with on_target(target):
        check_regions(layer(), extent, None)


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.Conv2d(7, 7, 3), lambda: nn.Conv2d(7, 7, (4, 5), 2, 1), lambda: nn.ConvTranspose2d(7, 7, 3, 2, 1)],
    ids=["plain", "strided", "transposed"],
)
def test_a_region_no_larger_than_one_window_is_found_anywhere(layer):
    layer, places = layer(), list(product(range(9), repeat=2))
    height, width = (1, 2) if layer.transposed else layer.kernel_size
    region = torch.zeros(len(places), 13, 14, dtype=torch.bool)
    for sample, (top, left) in enumerate(places):
        region[sample, top : top + height, left : left + width] = True
    x = torch.where(region[:, None], constants(7, 2), 300 * torch.randn(len(places), 7, 13, 14))
    (result,) = compiled_results(layer, x)
    assert assert_equal_within(layer, result, region) >= len(places) // 6


@settings(max_examples=4)
@given(random=strategies.randoms())
def test_a_single_slice_is_constant_though_each_window_reaches_into_the_padding(random):
    layer, x = nn.Conv3d(7, 17, 3, padding=(1, 0, 0)), constants(7, 3).expand(2, 7, 1, 11, 13).contiguous()
    (result,) = compiled_results(layer, x, random=random)
    assert_close(result, in_float64(layer, x))
    assert_uniform(result)


@settings(max_examples=3)
@given(random=strategies.randoms())
def test_a_single_window_is_found_anywhere_in_a_volume(random):
    layer, places = nn.Conv3d(1, 7, 3), list(product(range(5), range(6), range(7)))
    region = torch.zeros(len(places), 7, 8, 9, dtype=torch.bool)
    for sample, corner in enumerate(places):
        region[(sample, *(slice(first, first + 3) for first in corner))] = True
    x = torch.where(region, AIR, 300 * torch.randn(region.shape))[:, None]
    (result,) = compiled_results(layer, x, random=random)
    assert assert_equal_within(layer, result, region) == len(places)


def test_more_constants_than_are_remembered():
    layer, blocks = nn.Conv2d(7, 17, 3), torch.randn(2, 7, 3, 40)
    x = functional.interpolate(blocks, scale_factor=4)
    (result,) = compiled_results(layer, x)
    assert_close(result, in_float64(layer, x))
    for row, column in product(range(2), repeat=2):
        assert torch.equal(result[..., row::4, column::4], result[..., ::4, ::4])


def three_norms(norm):
    layers = [nn.Conv3d(1, 17, 1), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv3d(17, 17, 3), NORMS[norm](17), nn.LeakyReLU()]
    return randomized(nn.Sequential(*layers, nn.Conv3d(17, 2, 1)))


@pytest.mark.parametrize(
    ("norm", "training"), [("instance", False), ("instance", True), ("batch", True), ("group", False)]
)
def test_three_norms_leave_air_uniform(norm, training):
    model, x = three_norms(norm).train(training), torch.full((2, 1, 15, 17, 22), AIR)
    if norm != "batch":
        x[1] = 300 * torch.randn_like(x[1])
    with torch.set_grad_enabled(training):
        (result,) = compiled_results(model, x, winograd_layers=3)
    assert_uniform(result[:1])
    assert_close(result[0], in_float64(model, x)[0])
    assert_close(result[1], in_float64(model, x)[1])


def test_air_stays_uniform_under_frozen_weights():
    model, x = three_norms("instance").eval(), torch.full((1, 1, 15, 17, 22), AIR)
    expected = in_float64(model, x)
    with any_winograd(), recording() as events:
        results = [fuseline.compile(model, freeze=True)(x), model(x)]
    assert sum(max(kernel.schedule.tile) > 1 for kernel in Ran(events).kernels(Correlate)) == 6
    for result in results:
        assert_uniform(result)
        assert_close(result, expected)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("groups", [1, 3, 21])
def test_direct_convolutions_keep_a_constant(groups, target, monkeypatch):
    monkeypatch.setenv("FUSELINE_DIRECT", "1")
    layer, x = nn.Conv3d(21, 21, 3, groups=groups), constants(21, 3).expand(2, 21, 7, 10, 19).contiguous()
    with on_target(target), recording() as events:
        result = fuseline.compile(copy.deepcopy(layer))(x)
    assert [kernel.schedule.tile for kernel in Ran(events).kernels(Correlate)] == [(1, 1, 1)]
    assert_uniform(result)
    assert_close(result, in_float64(layer, x))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("extent", "size"),
    [((5, 7, 9), (10, 14, 18)), ((5, 9, 7), (13, 4, 19)), ((7, 9), (22, 31)), ((11,), (50,))],
    ids=str,
)
def test_linear_interpolation_gives_a_constant_back(extent, size, align_corners):
    layer = nn.Upsample(size, mode=["linear", "bilinear", "trilinear"][len(size) - 1], align_corners=align_corners)
    values = constants(131, len(size))
    x = torch.stack([values.expand(131, *extent), torch.randn(131, *extent)])
    with recording() as events:
        result = fuseline.compile(copy.deepcopy(layer))(x)
    assert Ran(events).kernels(Remap)
    assert torch.equal(result[0], values.expand_as(result[0]))
    assert_close(result[1], in_float64(layer, x)[1])


def test_air_stays_uniform_around_a_faint_speck():
    model, x = three_norms("instance"), torch.full((1, 1, 19, 21, 26), AIR)
    x[..., 9, 10, 13] += 1
    (result,) = compiled_results(model, x, winograd_layers=3)
    far = torch.ones(result.shape[2:], dtype=torch.bool)
    far[3:10, 4:11, 7:14] = False
    assert torch.equal(result[0][:, far], result[0, :, 0, 0, :1].expand(-1, int(far.sum())))


def test_gradients_of_a_scan_that_is_mostly_air():
    model = nn.Sequential(nn.Conv3d(3, 17, 3, padding=1), nn.InstanceNorm3d(17), nn.Tanh(), nn.Conv3d(17, 7, 3, 2))
    x = torch.full((2, 3, 13, 15, 18), -1.0)
    x[..., 4:9, 5:9, 7:13] = torch.randn(2, 3, 5, 4, 6)
    with any_winograd():
        ran = assert_matches_float64(model, x)
    assert all(max(kernel.schedule.tile) > 1 for kernel in ran.kernels(Correlate))


def test_a_change_of_one_bit_in_one_channel_is_not_taken_for_a_constant():
    layer, x = nn.Conv2d(17, 7, 3, bias=False), torch.zeros(17, 17, 9, 11)
    x[range(17), range(17), 4, 5] = 2.0**-100
    (result,) = compiled_results(layer, x)
    assert_close(result, in_float64(layer, x))
    assert torch.equal(result == 0, in_float64(layer, x) == 0)


def test_tissue_beside_air_keeps_its_bits():
    layer, tissue = nn.Conv2d(17, 7, 3), 1e-3 * torch.randn(1, 17, 18, 34)
    x = tissue.clone()
    x[..., 18:] = AIR
    alone, beside = compiled_results(layer, tissue, x)
    assert torch.equal(alone[..., :16], beside[..., :16])


@pytest.mark.parametrize("number", [torch.inf, torch.nan])
def test_a_number_that_is_not_finite_reaches_only_the_air_that_reads_it(number):
    layer, x = nn.Conv3d(7, 17, 3), torch.full((3, 7, 9, 11, 14), AIR)
    x[0, 6, 0, 0, 0] = x[0, 3, 5, 5, 5] = x[1, 2] = number
    (result,), expected = compiled_results(layer, x), in_float64(layer, x)
    finite = expected.isfinite()
    assert torch.equal(result.isfinite(), finite)
    assert_close(result[finite], expected[finite])


@pytest.mark.parametrize("channels", [16, 19])
def test_a_depthwise_winograd_layer_gives_a_constant_one_value(channels):
    layer, x = nn.Conv3d(channels, channels, 7, groups=channels), constants(channels, 3).expand(1, -1, 14, 15, 9)
    (result,) = compiled_results(layer, x.contiguous())
    assert_close(result, in_float64(layer, x))
    assert_uniform(result)
