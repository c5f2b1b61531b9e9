"""Ten steps on several ranks give what one process gives."""

import copy

import pytest
import torch
from support import Function, Ran, assert_close, randomized
from torch import distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import fuseline
from fuseline.distributed import placement, sbp, to_global, to_local
from fuseline.ir.kernels import Correlate, CorrelateGradient, Sweep
from fuseline.nn import FusedBatchNorm3d
from fuseline.runtime.runner import recording

STEPS = 10


def residual(self, x):
    x = torch.relu(self.plain(self.stem(x)))
    return self.head(functional.adaptive_avg_pool3d(self.fused(self.middle(x), x), 1).flatten(1))


def network():
    stem, middle = (nn.Conv3d(channels, 16, 3, padding=1, bias=False) for channels in (2, 16))
    layers = {"plain": nn.BatchNorm3d(16), "fused": FusedBatchNorm3d(16), "head": nn.Linear(16, 3)}
    return randomized(Function(residual, stem=stem, middle=middle, **layers))


def batches(size, steps=STEPS):
    return [(torch.randn(size, 2, 8, 8, 8) + 1, torch.randint(3, (size,))) for _ in range(steps)]


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for x, labels in batches:
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def split(batch, pieces, where=None):
    own = [tensor.split(pieces)[distributed.get_rank()] for tensor in batch]
    return to_global(own, where or placement.all("cpu"), sbp.split(0))


def assert_same_state(model, reference, tolerance):
    whole = to_local(to_global(model.state_dict(), placement.all("cpu"), sbp.broadcast))
    for name, expected in reference.state_dict().items():
        assert_close(whole[name], expected, name, tolerance)


def ten_steps(pieces, compiled, dtype):
    model, data = network().to(dtype), batches(sum(pieces))
    reference = copy.deepcopy(model).double()
    expected = train(reference, [(x.double(), labels) for x, labels in data])
    to_global(model, placement.all("cpu"), sbp.broadcast)
    with recording() as events:
        own = [split((x.to(dtype), labels), pieces) for x, labels in data]
        losses = train(fuseline.compile(model) if compiled else model, own)
    # In float32, a ReLU that flips on rounding moves a gradient by 1e-3, and a weight by a hundredth of that.
    tolerance = 1e-4 if dtype == torch.float32 else 1e-12
    assert losses == pytest.approx(expected, rel=tolerance)
    assert_same_state(model, reference, tolerance)
    ran = Ran(events)
    counts = [len(ran.kernels(kind)) // STEPS for kind in (Correlate, CorrelateGradient, Sweep)]
    return counts, set(ran.fallbacks), len(to_local(own[0][0]))


# The last rank of four ends up with no sample at all.
@pytest.mark.parametrize("pieces", [[5, 4], [1, 6, 4], [4, 0, 3, 2]], ids=str)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_ten_steps_give_one_processs_weights_and_running_statistics(on_ranks, pieces, compiled):
    for (convolutions, weight_gradients, sweeps), fallbacks, samples in on_ranks(
        len(pieces), ten_steps, pieces, compiled, torch.float32
    ):
        if samples:
            assert sweeps >= 4
            assert (convolutions, weight_gradients) == ((5, 3) if compiled else (0, 0))
            assert not [name for name in fallbacks if "norm" in name or "var" in name or "conv" in name]


def test_in_float64_they_agree_to_twelve_digits(on_ranks):
    on_ranks(3, ten_steps, [1, 6, 4], False, torch.float64)


def collectives_of_a_step(compiled):
    where = placement.all("cpu")
    model = to_global(network(), where, sbp.broadcast)
    data = [split(batch, [5, 4]) for batch in batches(9, 2)]
    train(fuseline.compile(model) if compiled else model, data[:1])
    with profile(record_shapes=True) as profiler:
        train(model, data[1:])
    return [(event.name, event.input_shapes[0]) for event in profiler.events() if event.name.startswith("gloo:")]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_step_takes_one_small_collective_for_each_norm_each_way_and_one_for_all_gradients(on_ranks, compiled):
    weights = 16 * 2 * 27 + 16 * 16 * 27 + 16 * 3 + 3
    moments, loss, sums = (("gloo:all_to_all", shape) for shape in ([2, 3, 16], [2, 2], [2, 2, 16]))
    for seen in on_ranks(2, collectives_of_a_step, compiled):
        assert seen == [moments, moments, loss, sums, sums, ("gloo:all_reduce", [weights])]


def accumulating():
    model, data = network().double(), [(x.double(), labels) for x, labels in batches(9, 3)]
    reference = copy.deepcopy(model)
    to_global(model, placement.all("cpu"), sbp.broadcast)
    for each, steps in ((reference, data), (model, [split(batch, [5, 4]) for batch in data])):
        optimizer = torch.optim.AdamW(each.parameters(), fused=True)
        for x, labels in steps:
            functional.cross_entropy(each(x), labels).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        optimizer.step()
    assert all(parameter.grad.placements == (sbp.broadcast,) for parameter in model.parameters())
    assert_same_state(model, reference, 1e-10)


def test_gradient_accumulation_clipping_and_fused_adam(on_ranks):
    on_ranks(2, accumulating)


def pipeline():
    first = nn.Sequential(nn.Conv3d(2, 16, 3, padding=1, bias=False), FusedBatchNorm3d(16))
    second = nn.Sequential(nn.Conv3d(16, 3, 8), nn.Flatten())
    here, there, data = placement("cpu", [0, 1]), placement("cpu", [2, 3]), batches(5)
    reference = copy.deepcopy(nn.ModuleDict({"first": first, "second": second})).double()
    train(Function(lambda self, x: self.second(self.first(x)), **reference), [(x.double(), y) for x, y in data])
    for stage, where in ((first, here), (second, there)):
        fuseline.compile(to_global(stage, where, sbp.broadcast))
    model = Function(lambda self, x: self.second(to_global(self.first(x), there)), first=first, second=second)
    own = [(*split([x], [3, 2, 0, 0], here), *split([labels], [0, 0, 1, 4], there)) for x, labels in data]
    with recording() as events:
        train(model, own)
    assert_same_state(model, reference, 1e-4)
    return len(Ran(events).kernels(CorrelateGradient))


def test_a_pipeline_of_two_compiled_stages(on_ranks):
    assert on_ranks(4, pipeline) == [STEPS] * 4


def data_parallel(order):
    layers = [layer for size in (2, 16, 16) for layer in (nn.Conv3d(size, 16, 3, bias=False), nn.BatchNorm3d(16))]
    model, data = randomized(nn.Sequential(*layers, nn.Conv3d(16, 3, 2), nn.Flatten())), batches(8, 3)
    own = [[tensor.chunk(2)[distributed.get_rank()] for tensor in batch] for batch in data]
    reference = DistributedDataParallel(copy.deepcopy(model).double())
    train(reference, [(x.double(), labels) for x, labels in own])
    # Buckets this small would have Dynamo cut the graph after every layer.
    wrapped = DistributedDataParallel(fuseline.compile(model) if order == "inside" else model, bucket_cap_mb=0.01)
    with recording() as events:
        train(fuseline.compile(wrapped) if order == "outside" else wrapped, own)
    for name, expected in reference.module.state_dict().items():
        assert_close(model.state_dict()[name], expected, name, 1e-4)
    ran = Ran(events)
    return len(ran.kernels(CorrelateGradient)), [kernel for kernel in ran.kernels(Sweep) if kernel.extent == (4, 4, 4)]


@pytest.mark.parametrize("order", ["inside", "outside"])
def test_distributed_data_parallel_keeps_the_kernels_and_their_fusions(on_ranks, order):
    assert on_ranks(2, data_parallel, order) == [(12, [])] * 2


def two_placements():
    places, x = [placement("cpu", [0]), placement.all("cpu"), placement("cpu", [1])], torch.randn(4, 3).double()
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        for way in ("fused", "foreach"):
            reference = nn.Sequential(*(nn.Linear(3, 3) for _ in places)).double()
            stages = [
                to_global(copy.deepcopy(s), where, sbp.broadcast) for s, where in zip(reference, places, strict=True)
            ]
            # Both take the hooks off the parameters.
            model = copy.deepcopy(nn.Sequential(*stages).to("cpu"))
            y = to_global(x, places[0], sbp.broadcast)
            for stage, where in zip(model, places, strict=True):
                y = stage(to_global(y, where, sbp.split(0)))
            for each, result in ((reference, reference(x)), (model, y)):
                result.sin().sum().backward()
                kind(each.parameters(), lr=0.1, **{way: True}).step()
            assert_same_state(model, reference, 1e-10)


def test_one_optimizer_trains_all_placements_also_of_a_deep_copy(on_ranks):
    on_ranks(2, two_placements)
