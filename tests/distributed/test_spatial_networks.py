"""Whole networks on a split volume, compiled and not."""

import copy
import inspect
import os
import random
import signal
import time

import pytest
import torch
from ranks import World
from support import Function, any_schedule, assert_close, import_monai, randomized
from torch import distributed, nn
from volumes import compare, spatial, spread, whole

import fuseline
from fuseline.distributed import placement, sbp, to_global
from fuseline.frontends.pytorch import transfers
from fuseline.ir.kernels import Correlate, Sweep, halo_axis
from fuseline.ir.program import Fallback
from fuseline.runtime.runner import recording
from fuseline.tools.workloads import UNet3d, resnet3d


def dynunet():
    strides = [1, 2, 2, 2]
    return import_monai().networks.nets.DynUNet(3, 2, 3, [3] * 4, strides, strides[1:], [8, 16, 24, 32], res_block=True)


def segresnet():
    return import_monai().networks.nets.SegResNet(3, 8, 1, 3, blocks_down=(1, 2, 1, 1))


# No depth divides by all of 2, 3 and 4 on every level, and the deepest have fewer planes than ranks.
NETWORKS = {
    "unet3d": (UNet3d, (1, 1, 24, 16, 16)),
    "resnet3d": (resnet3d, (2, 1, 13, 12, 12)),
    "DynUNet": (dynunet, (2, 2, 40, 16, 16)),
    "SegResNet": (segresnet, (1, 1, 24, 16, 16)),
}


def network(name, compiled, ranks=None, layout=None):
    build, shape = NETWORKS[name]
    model, x = randomized(build()), torch.randn(shape)
    model, x = (model, x) if compiled else (model.double(), x.double())
    (y,), ran = compare(model, x, layout, ranks and placement("cpu", ranks), compiled)
    assert y.dim() == 2 or y.placements == (layout or (sbp.split(2),))
    assert not compiled or not any("convolution" in name for name in ran.fallbacks)
    return [kernel.schedule.tile for kernel in ran.kernels(Correlate) if halo_axis(kernel)]


@pytest.mark.parametrize("ranks", [2, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (3, 4))])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches_one_process(on_spatial_ranks, name, ranks):
    import_monai()
    on_spatial_ranks(ranks, network, name, False)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", NETWORKS)
def test_compiled_it_does_too_and_keeps_winograd(on_spatial_ranks, name, ranks):
    import_monai()
    assert any(max(tile) > 1 for tile in on_spatial_ranks(ranks, network, name, True)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet3d", "DynUNet"])
def test_compiled_on_a_grid(on_spatial_ranks, name):
    import_monai()
    assert all(on_spatial_ranks(4, network, name, True, [[0, 1], [2, 3]], (sbp.split(0), sbp.split(2))))


def random_layer(choose, channels, depth):
    taps, stride, gap = choose.randint(1, 5), choose.choice([1, 1, 2, 3]), choose.choice([1, 1, 2, 3])
    padding = choose.randint(max(0, (taps - 1) * gap + 2 - depth) // 2, max((taps - 1) * gap, 0))
    along = lambda number, others: (number, others, others)  # noqa: E731
    geometry = along(taps, 3), along(stride, 1), along(padding, 1)
    groups, kind = choose.choice([1, 1, 2, channels]), choose.randrange(8)
    if kind < 3:
        return nn.Conv3d(channels, channels, *geometry, along(gap, 1), groups)
    if kind == 3 and depth < 20:
        padding, extra = along(choose.randint(0, (taps - 1) * gap // 2), 1), along(choose.randrange(stride), 0)
        return nn.ConvTranspose3d(channels, channels, *geometry[:2], padding, extra, groups, dilation=along(gap, 1))
    if kind == 4 and depth >= taps:
        pool = choose.choice([nn.MaxPool3d, nn.AvgPool3d])
        return pool(*geometry[:2], along(choose.randint(0, taps // 2), 1), ceil_mode=choose.random() < 0.5)
    if kind == 5:
        return nn.Upsample((choose.randint(2, 24), 5, 9), mode=choose.choice(["nearest", "trilinear"]))
    return choose.choice([nn.BatchNorm3d(channels), nn.InstanceNorm3d(channels), nn.GroupNorm(2, channels)])


def random_network(seed, compiled):
    choose = random.Random(seed)
    channels = choose.choice([2, 6, 16])
    y = x = torch.randn(choose.randint(1, 2), channels, choose.randint(3, 22), 5, 9)
    layers = []
    for _ in range(5):
        layers += [random_layer(choose, channels, y.shape[2]), nn.Tanh()]
        y = copy.deepcopy(layers[-2])(y)
    model = randomized(nn.Sequential(*layers))
    with any_schedule(choose):
        compare(*((model, x) if compiled else (model.double(), x.double())), compiled=compiled)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network(on_spatial_ranks, seed):
    on_spatial_ranks((2, 4)[seed % 2], random_network, seed, False)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 18))])
def test_a_random_network_compiled(on_spatial_ranks, seed):
    on_spatial_ranks(2 + seed % 3, random_network, seed, True)


def block():
    layers = [nn.Conv3d(16, 16, 3, padding=1), nn.InstanceNorm3d(16, affine=True), nn.LeakyReLU()]
    return nn.Sequential(*layers, *copy.deepcopy(layers), nn.Conv3d(16, 16, 1))


def volume(*shape):
    return spread(torch.randn(shape), placement.all("cpu"), sbp.split(2))


def passes_over_memory():
    local = fuseline.compile(block())
    with recording() as events:
        local(torch.randn(1, 16, 24, 24, 24).requires_grad_()).sum().backward()
    _, ran = compare(block(), torch.randn(1, 16, 48, 24, 24), compiled=True)
    assert not {"fuseline.extend", "aten.cat"} & ran.fallbacks.keys()
    sweeps = ran.kernels(Sweep), type(ran)(events).kernels(Sweep)
    return [sum(max(kernel.extent) > 1 for kernel in each) for each in sweeps]


def test_halos_cost_no_pass_over_the_volume(on_spatial_ranks):
    (ours, local), _ = on_spatial_ranks(2, passes_over_memory)
    assert ours <= local


def with_a_late_neighbour():
    """Rank 1 sends nothing until rank 0's kernel has asked for it."""
    layer, x = nn.Conv3d(16, 16, 3, padding=1), torch.randn(1, 16, 64, 24, 24)
    expected, ours = copy.deepcopy(layer).double()(x.double()), spread(x, placement.all("cpu"), sbp.split(2))
    fuseline.compile(spatial(layer))
    original, callers, token = transfers._Transfer.wait, [], torch.zeros(1)

    def wait(transfer):
        if not callers:
            callers.append(inspect.currentframe().f_back.f_code.co_name)
            distributed.send(token, 1)
        original(transfer)

    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        layer(ours)
        patch.setattr(transfers._Transfer, "wait", wait) if distributed.get_rank() == 0 else distributed.recv(token, 0)
        result = layer(ours)
    assert_close(whole(result), expected)
    return callers


def test_a_kernel_starts_before_its_halo_has_arrived(on_spatial_ranks):
    assert on_spatial_ranks(2, with_a_late_neighbour)[0] == ["_wait_in_kernel"]


def with_an_unused_head():
    def heads(self, x):
        x = self.stem(x).tanh()
        return self.first(x), self.second(x)

    layers = {name: nn.Sequential(nn.Conv3d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4)) for name in ("stem", "first", "second")}
    reference, x = copy.deepcopy(model := Function(heads, **layers)).double(), torch.randn(1, 4, 18, 8, 8)
    reference(x.double())[1].pow(3).sum().backward()
    fuseline.compile(spatial(model))(spread(x, placement.all("cpu"), sbp.split(2)))[1].pow(3).sum().backward()
    assert_close(whole(model.stem[0].weight.grad), reference.stem[0].weight.grad)
    # With zeros, weight decay would shrink them.
    assert all(parameter.grad is None for parameter in model.first.parameters())


def test_an_output_without_a_gradient_leaves_no_rank_waiting_and_its_parameters_without_one(on_spatial_ranks):
    on_spatial_ranks(4, with_an_unused_head)


def large_gradients(compiled):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv3d(56, 56, 3, padding=1), nn.Tanh())))
    reference, x, where = copy.deepcopy(model).double(), torch.randn(3, 56, 4, 4, 4), placement.all("cpu")
    to_global(model, where, sbp.broadcast)
    for is_first in (True, False):
        reference(x.double()).square().sum().backward()
        loss = (fuseline.compile(model) if compiled else model)(spread(x, where, sbp.split(0))).square().sum()
        if is_first:
            with recording() as events, torch.profiler.profile() as profiler:
                loss.backward()
        else:
            loss.backward()
    for own, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert own.grad.placements == (sbp.broadcast,) and type(own.grad.to_local()) is torch.Tensor
        assert_close(whole(own.grad), wanted.grad)
    steps = [
        e.instruction.operation.name if isinstance(e.instruction, Fallback) else type(e.instruction.kernel).__name__
        for e in events
    ]
    return steps or [event.name for event in sorted(profiler.events(), key=lambda event: event.time_range.start)]


@pytest.mark.parametrize("compiled", [False, True])
def test_large_gradients_travel_while_backward_runs(on_ranks, compiled):
    steps, _ = on_ranks(2, large_gradients, compiled)
    starts, waits = (
        [at for at, name in enumerate(steps) if name.endswith(end)]
        for end in ("functional.all_reduce" if compiled else "functional::all_reduce", "wait_tensor")
    )
    work = [at for at, name in enumerate(steps) if name.startswith(("Correlate", "aten::convolution_backward"))]
    assert starts[0] < work[-1] < waits[0]


def returned_gradient():
    layer, x, where = nn.Conv3d(56, 56, 3), torch.randn(2, 56, 3, 3, 3), placement.all("cpu")
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    loss = to_global(layer, where, sbp.broadcast)(spread(x, where, sbp.split(0))).sum()
    (gradient,) = torch.autograd.grad(loss, layer.weight)
    assert_close(whole(copy.deepcopy(gradient)), expected.double())


def test_a_large_gradient_has_arrived_when_it_is_returned(on_ranks):
    on_ranks(2, returned_gradient)


def copying_a_copys_gradient():
    where = placement.all("cpu")
    layer = copy.deepcopy(to_global(nn.Conv3d(56, 56, 3), where, sbp.broadcast))
    layer(spread(torch.randn(2, 56, 3, 3, 3), where, sbp.split(0))).sum().backward()
    assert whole(copy.deepcopy(layer.weight.grad)).equal(whole(layer.weight.grad))


def test_a_copied_models_large_gradient_has_arrived_after_backward(on_ranks):
    on_ranks(2, copying_a_copys_gradient)


def losing_the_neighbour():
    layer, x = fuseline.compile(spatial(nn.Conv3d(16, 16, 3, padding=1))), volume(1, 16, 32, 12, 12)
    with torch.no_grad():
        layer(x)
        distributed.barrier()
        if distributed.get_rank() == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError) as error:
            layer(x)
    return str(error.value)


def test_a_halo_that_never_comes_is_an_error_and_no_result():
    world = World(2)
    try:
        world.send(losing_the_neighbour)
        assert "Connection" in world.receive(0)
    finally:
        world.close()
