"""The convolution kernels under every kind of schedule, not only the ones that the planner likes."""

from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings, strategies
from support import (
    Ran,
    any_schedule,
    assert_close,
    assert_matches_float64,
    channel_counts,
    channels_last,
    fewer_examples,
    on_target,
    randomized,
    targets,
)
from torch import nn

import fuseline
from fuseline.ir.kernels import Correlate, CorrelateGradient, Sweep, Tiled
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("guarded_buffers")

LAYERS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


@strategies.composite
def cases(draw, layers, kernels, strides, dilations=(1,), grouping="none"):
    rank = draw(strategies.sampled_from([3, 2, 1]))

    def per_axis(choices):
        return tuple(draw(strategies.sampled_from(choices)) for _ in range(rank))

    kernel, stride, padding, extent = per_axis(kernels), per_axis(strides), per_axis([1, 0, 2]), per_axis(range(1, 14))
    extra = {"dilation": per_axis(dilations)}
    reach = [(k - 1) * gap + 1 for k, gap in zip(kernel, extra["dilation"], strict=True)]
    if layers is TRANSPOSED:
        extra["output_padding"] = tuple(draw(strategies.integers(0, step - 1)) for step in stride)
        extent = tuple(size // 2 + 1 for size in extent)
        assume(all((e - 1) * s + k > 2 * p for e, s, k, p in zip(extent, stride, reach, padding, strict=True)))
    else:
        extent = tuple(max(e, k - 2 * p) for e, k, p in zip(extent, reach, padding, strict=True))
    inputs, outputs = draw(channel_counts), draw(channel_counts)
    if grouping == "depthwise":
        extra["groups"] = outputs = inputs
    elif grouping == "some":
        extra["groups"] = groups = draw(strategies.integers(2, 4))
        inputs, outputs = groups * min(inputs, 17), groups * outputs
    torch.manual_seed(draw(strategies.integers(0, 1000)))
    layer = layers[rank](inputs, outputs, kernel, stride, padding, bias=draw(strategies.booleans()), **extra)
    x = torch.randn(draw(strategies.integers(1, 3)), inputs, *extent) + draw(strategies.sampled_from([0, 100]))
    # A lone sum can cancel to nothing, and then has no relative accuracy in any arithmetic.
    assume(min(x.numel(), layer(x).numel(), layer.weight.numel()) >= 8)
    return layer, channels_last(x) if draw(strategies.booleans()) else x


def check(case, random, target):
    with on_target(target), any_schedule(random):
        ran = assert_matches_float64(*case)
    assert len(ran.kernels(Correlate)) == 2
    assert len(ran.kernels(CorrelateGradient)) == 1


@given(cases(LAYERS, [3], [1]), strategies.randoms(), targets)
def test_three_taps_under_any_tile(case, random, target):
    check(case, random, target)


@given(cases(LAYERS, [3, 1, 2, 4, 5], [1, 2, 3]), strategies.randoms(), targets)
def test_any_kernel_stride_and_padding(case, random, target):
    check(case, random, target)


@given(cases(TRANSPOSED, [2, 3, 1, 4], [2, 1, 3]), strategies.randoms(), targets)
def test_transposed(case, random, target):
    check(case, random, target)


@pytest.mark.parametrize("layers", [LAYERS, TRANSPOSED], ids=["ordinary", "transposed"])
@pytest.mark.parametrize("grouping", ["none", "some", "depthwise"])
@fewer_examples
@given(data=strategies.data(), random=strategies.randoms(), target=targets)
def test_groups_dilation_and_long_kernels(layers, grouping, data, random, target):
    check(data.draw(cases(layers, [3, 5, 1, 7, 2], [1, 2, 3], [1, 1, 2, 3], grouping)), random, target)


@pytest.mark.parametrize("groups", [1, pytest.param(7, marks=pytest.mark.slow)])
@fewer_examples
@given(random=strategies.randoms(use_true_random=False), target=targets)
def test_sub_grids_of_any_length_with_masks_and_statistics(groups, random, target):
    dilation, taps = ([random.choice(choices) for _ in range(3)] for choices in ([1, 2, 3, 5, 12], [3, 3, 2, 5]))
    reach = [gap * (count - 1) for gap, count in zip(dilation, taps, strict=True)]
    padding = [random.choice([each // 2, each // 2, each // 2 + 1, 0, each + 2]) for each in reach]
    extent = [max(random.randint(2, 13), each - 2 * pad + 2) for each, pad in zip(reach, padding, strict=True)]
    layer = nn.Conv3d(7, 7, taps, 1, padding, dilation, groups, bias=False)
    norm = random.choice([nn.BatchNorm3d(7), nn.GroupNorm(1, 7)])
    with on_target(target), any_schedule(random):
        assert_matches_float64(randomized(nn.Sequential(nn.Tanh(), layer, norm, nn.ReLU())), torch.randn(2, 7, *extent))


@fewer_examples
@given(random=strategies.randoms(use_true_random=False), target=targets)
def test_few_channels_run_along_the_width_between_any_neighbours(random, target):
    thin, dilation = 3 if target == "neon" else random.choice([2, 5]), random.choice([1, 2, 5])
    layers = [
        nn.Conv3d(random.choice([1, 17]), thin, 1),
        nn.ReLU(),
        nn.Conv3d(thin, thin, 3, (1, 2, 1), dilation, dilation),
    ]
    layers += [random.choice([nn.BatchNorm3d(thin), nn.GroupNorm(1, thin)]), nn.ReLU()]
    layers += [nn.Conv3d(thin, thin, 3, 1, 1), nn.ReLU(), nn.Conv3d(thin, 9, 2)]
    x = torch.randn(2, layers[0].in_channels, 3, 7, random.choice([32, 45, 77]))
    with on_target(target), any_schedule(random):
        ran = assert_matches_float64(randomized(nn.Sequential(*layers)), x, check_strides=False)
    assert any(kernel.convolution.planar for kernel in ran.kernels(Correlate))


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 3, 3), (70, 2, 1)])
@settings(max_examples=2)
@given(random=strategies.randoms(), target=strategies.sampled_from(["avx512", "avx2"]))
def test_thin_results_of_planes_run_along_the_width(inputs, outputs, groups, random, target):
    layer = nn.Conv2d(inputs, outputs, (3, 5), padding=(2, 1), dilation=(2, 1), groups=groups)
    with on_target(target), any_schedule(random):
        ran = assert_matches_float64(layer, torch.randn(2, inputs, 21, 99))
    assert ran.kernels(Correlate)[0].convolution.planar


@pytest.mark.parametrize("dilation", [1, 4])
def test_a_thin_layer_reads_its_planes_without_a_copy(dilation):
    layer, x = nn.Conv3d(5, 5, 3, padding=dilation, dilation=dilation).eval(), torch.randn(1, 5, 20, 21, 57)
    expected = layer(x)
    with on_target("avx512"), torch.no_grad(), recording() as events:
        assert_close(fuseline.compile(layer)(x), expected)
    assert Ran(events).kernels(Correlate)[0].convolution.planar and not Ran(events).kernels(Sweep)


@pytest.mark.parametrize(("stride", "dilation"), [(2, 2), (1, 3), (3, 3), (1, 15)])
def test_planes_are_read_and_written_at_a_step(stride, dilation, monkeypatch):
    monkeypatch.setattr("fuseline.plan.storage.transposed_numbers", lambda *_: 0)
    with any_schedule(Random(stride), tile=(1, 1, 4) if stride == 1 else None):
        ran = assert_matches_float64(nn.Conv1d(19, 21, 3, stride, dilation, dilation), torch.randn(2, 19, 203))
    assert ran.kernels(Correlate)[0].convolution.steps_in_planes == (stride, 1)


@fewer_examples
@given(random=strategies.randoms(use_true_random=False), target=targets)
def test_a_direct_layer_whose_box_is_mostly_padding(random, target):
    dilation, stride = ([random.choice(choices) for _ in range(3)] for choices in ([1, 4, 7, 40], [1, 1, 2, 3]))
    layer = nn.Conv3d(
        random.choice([3, 19]), 17, 3, stride, [gap + random.choice([0, 2]) for gap in dilation], dilation
    )
    x = torch.randn(2, layer.in_channels, *(gap + random.randint(1, 5) for gap in dilation))
    with on_target(target), any_schedule(random, tile=(1, 1, 1)):
        assert_matches_float64(layer, x[:, :, :9, :11])


def test_dilated_layers_take_winograd_and_drop_the_taps_that_meet_only_padding():
    layer = nn.Conv3d(32, 32, 3, padding=(18, 2, 4), dilation=(18, 2, 4))
    for kernel in assert_matches_float64(layer, 100 + torch.randn(1, 32, 9, 31, 32)).kernels(Tiled):
        assert kernel.filters.taps == (1, 3, 3) and max(kernel.schedule.tile) > 1


@pytest.mark.parametrize("layers", [LAYERS, TRANSPOSED], ids=["ordinary", "transposed"])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(1, 4, 24), (4, 1, 24), (3, 2, 10)])
@settings(max_examples=1)
@given(random=strategies.randoms())
def test_small_groups_are_merged(layers, inputs, outputs, groups, random):
    layer = layers[2](inputs * groups, outputs * groups, (1, 3), groups=groups)
    with any_schedule(random):
        ran = assert_matches_float64(layer, torch.randn(2, inputs * groups, 19, 21))
    assert all(kernel.convolution.merged > 1 for kernel in ran.kernels(Tiled))


@pytest.mark.parametrize(("taps", "stride", "tile"), [(7, 1, (3, 3, 1)), (5, 1, (1, 2, 1)), (5, 2, (4, 1, 1))], ids=str)
@settings(max_examples=1)
@given(random=strategies.randoms())
def test_large_depthwise_windows_take_winograd(taps, stride, tile, random):
    layer = nn.Conv3d(19, 19, taps, stride, taps // 2, groups=19)
    with any_schedule(random, tile):
        assert_matches_float64(layer, 100 + torch.randn(2, 19, 7, 10, 13))


@pytest.mark.parametrize(("channels", "groups"), [(21, 3), (48, 3), (21, 21)])
@settings(max_examples=2)
@given(random=strategies.randoms())
def test_groups_with_masks_and_statistics_in_their_epilogues(channels, groups, random):
    first, second = (nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=bias) for bias in (True, False))
    model = randomized(nn.Sequential(first, nn.ReLU(), second, nn.BatchNorm2d(channels), nn.ReLU()))
    with any_schedule(random):
        assert_matches_float64(model, torch.randn(3, channels, 9, 11))


def test_five_taps_take_winograd_too():
    ran = assert_matches_float64(nn.Conv3d(16, 16, 5, padding=2), 100 + torch.randn(1, 16, 13, 16, 19))
    assert all(max(kernel.schedule.tile) == 2 for kernel in ran.kernels(Tiled))


@pytest.mark.parametrize(
    ("taps", "stride", "tile"), [(3, 2, (2, 4, 2)), (4, 2, (1, 4, 2)), (7, 2, (1, 3, 2)), (7, 1, (1, 3, 2))], ids=str
)
@settings(max_examples=1)
@given(random=strategies.randoms())
def test_strided_and_long_filters_take_winograd_in_pieces(taps, stride, tile, random):
    with any_schedule(random, tile):
        ran = assert_matches_float64(nn.Conv3d(7, 17, taps, stride, taps // 2), 100 + torch.randn(2, 7, 7, 10, 13))
    assert [kernel.schedule.tile for kernel in ran.kernels(Correlate) + ran.kernels(CorrelateGradient)] == [tile] * 3


def test_output_padding_holds_real_sums():
    assert_matches_float64(nn.ConvTranspose2d(16, 16, 3, 2, 1, output_padding=1), torch.randn(2, 16, 4, 4))


@pytest.mark.parametrize("tile", [(4, 4, 4), (2, 4, 1), (1, 1, 1)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (7, 17)])
@settings(max_examples=1)
@given(random=strategies.randoms())
def test_each_algorithm_with_mean_100_on_sizes_off_the_tile(tile, inputs, outputs, random):
    # On some CPUs so few channels would get a planar kernel, which has no tiles.
    with any_schedule(random, tile), mock.patch("fuseline.perf.schedule._can_be_planar", lambda *_: False):
        ran = assert_matches_float64(nn.Conv3d(inputs, outputs, 3, padding=1), 100 + torch.randn(2, inputs, 7, 9, 13))
    assert {kernel.schedule.tile for kernel in ran.kernels(Tiled)} == {tile}


@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2)])
def test_transposed_with_kernel_equal_to_stride(stride):
    assert_matches_float64(nn.ConvTranspose3d(17, 7, stride, stride), torch.randn(2, 17, 3, 5, 7))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_planner_takes_winograd_for_a_large_layer_and_stays_accurate(threads):
    torch.set_num_threads(threads)
    ran = assert_matches_float64(nn.Conv3d(16, 16, 3, padding=1), 100 + torch.randn(1, 16, 30, 41, 48))
    assert all(max(kernel.schedule.tile) == 4 for kernel in ran.kernels(Tiled))


def test_wide_layers():
    assert_matches_float64(nn.Conv2d(200, 136, 3, padding=1), torch.randn(3, 200, 7, 7))


def test_direct_convolution_keeps_zeros_and_infinities_where_pytorch_has_them(monkeypatch):
    monkeypatch.setenv("FUSELINE_DIRECT", "1")
    layer = nn.Conv3d(16, 16, 3, padding=1, bias=False)
    x = torch.zeros(1, 16, 16, 16, 16)
    x[0, 3, 5, 5, 5], x[0, 2, 11, 11, 11] = torch.inf, 1
    expected = nn.functional.conv3d(x.double(), layer.weight.double(), padding=1)
    with recording() as events:
        result = fuseline.compile(layer)(x)
    assert [kernel.schedule.tile for kernel in Ran(events).kernels(Correlate)] == [(1, 1, 1)]
    assert torch.equal(result == 0, expected == 0)
    assert torch.equal(result.isinf(), expected.isinf())
    assert_close(result.nan_to_num(torch.nan, 0, 0), expected.nan_to_num(0, 0, 0))
