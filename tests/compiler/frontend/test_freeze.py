import copy
import pickle
import weakref

import pytest
import torch
from support import Function, Ran, assert_close, randomized
from torch import nn

import fuseline
from fuseline import record
from fuseline.ir.kernels import Correlate, Pack
from fuseline.runtime.runner import recording


def network():
    return randomized(nn.Sequential(nn.Conv2d(3, 17, 3), nn.BatchNorm2d(17), nn.ReLU(), nn.Conv2d(17, 5, 1))).eval()


def packs(model):
    """Checks one call against float64, and returns how many weights it packed."""
    x = torch.randn(2, 3, 9, 11)
    with recording() as events:
        result = model(x)
    assert_close(result, fuseline.uncompile(copy.deepcopy(model)).double()(x.double()))
    assert Ran(events).kernels(Correlate) and not result.requires_grad
    return len(Ran(events).kernels(Pack))


def test_weights_are_packed_once_and_again_after_each_kind_of_change(tmp_path):
    def load_in_inference_mode():
        state = network().state_dict()
        with torch.inference_mode():
            model.load_state_dict(state)

    def fused_step():
        weight = model[3].weight
        weight.grad = torch.ones_like(weight)
        torch.optim.Adam([weight], fused=True).step()

    def in_part_through_data():
        model[0].weight.data[-1] = 0
        fuseline.compile(model, freeze=True)

    model = fuseline.compile(network(), freeze=True)
    record.save(tmp_path / "other.safetensors", model=network())
    assert (packs(model), packs(model)) == (2, 0)
    for change in (
        lambda: model.load_state_dict(network().state_dict()),
        lambda: model.load_state_dict(network().state_dict(), assign=True),
        lambda: model[3].load_state_dict(network()[3].state_dict()),
        lambda: record.load(tmp_path / "other.safetensors", model=model),
        lambda: nn.init.normal_(model[0].weight),
        lambda: model.half().float(),
        load_in_inference_mode,
        lambda: model[0].weight.data.mul_(2),
        fused_step,
        in_part_through_data,
    ):
        change()
        assert (packs(model), packs(model)) == (2, 0)


@pytest.mark.parametrize("kept", [slice(1, None), slice(-1, None), slice(0)], ids=["most", "the last", "none"])
def test_a_change_to_the_whole_of_a_pruned_weight_is_seen(kept):
    model = network()
    weight = model[0].weight.data
    mask = torch.zeros_like(weight)
    mask[kept, 2, 1, 1:] = 1
    weight *= mask
    packs(fuseline.compile(model, freeze=True))
    weight.mul_(2) if weight.any() else weight.add_(1)
    assert (packs(model), packs(model)) == (2, 0)


def test_replaced_weights_are_let_go():
    model = fuseline.compile(network(), freeze=True)
    packs(model)
    model[0].weight = nn.Parameter(torch.randn(17, 3, 3, 3))
    packs(model)
    replaced, model[0].weight = weakref.ref(model[0].weight), nn.Parameter(torch.randn(17, 3, 3, 3))
    assert packs(model) == 2 and replaced() is None


def test_weights_without_a_version_are_packed_on_every_call():
    with torch.inference_mode():
        model = fuseline.compile(network(), freeze=True)
        assert packs(model) == 2
        model.load_state_dict(network().state_dict())
        assert packs(model) == 2


def test_a_copy_has_its_own_weights_and_stays_frozen():
    model = fuseline.compile(network(), freeze=True)
    packs(model)
    twin = copy.deepcopy(model)
    twin.load_state_dict(network().state_dict())
    assert (packs(twin), packs(twin), packs(model)) == (2, 0, 0)
    assert pickle.loads(pickle.dumps(model))(torch.randn(1, 3, 4, 4)).requires_grad


class Broken(nn.Conv2d):
    def forward(self, x):
        torch._dynamo.graph_break()
        return torch.conv2d(x, self.weight, self.bias, padding=1)


def test_layers_that_share_a_trace_keep_their_own_weights():
    model = fuseline.compile(nn.Sequential(*(Broken(3, 3, 3) for _ in range(3))).eval(), freeze=True)
    assert (packs(model), packs(model)) == (3, 0)


def test_results_that_follow_from_weights_alone_belong_to_each_call_and_random_ones_are_drawn_anew():
    def forward(self, x):
        weight = self.layer.weight
        return (weight * 2).flatten(), torch.conv2d(x, weight + torch.rand_like(weight))

    model, x = fuseline.compile(Function(forward, layer=nn.Conv2d(3, 4, 3)).eval(), freeze=True), torch.ones(1, 3, 5, 5)
    doubled, noisy = model(x)
    doubled.zero_()
    again, other = model(x)
    assert torch.equal(again, 2 * model.layer.weight.flatten()) and not torch.equal(noisy, other)


def test_training_is_refused_until_it_is_compiled_without_freeze():
    model, x = fuseline.compile(network(), freeze=True), torch.randn(2, 3, 9, 11)
    packs(model)
    with pytest.raises(RuntimeError, match="an input requires a gradient"):
        model(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match=r"freeze=True and is in training mode; call its eval\(\)"):
        model.train()(x)
    with pytest.raises(TypeError, match="freeze is 'yes'"):
        fuseline.compile(model, freeze="yes")
    fuseline.compile(model)(x).sum().backward()
    assert model[0].weight.grad.any()


def test_a_counter_in_forward_does_not_make_weights_be_packed_again():
    model = Function(lambda self, x: self.layers(x) + 0 * self.calls.add_(1), layers=network()).eval()
    model.register_buffer("calls", torch.zeros(1))
    fuseline.compile(model, freeze=True)
    assert (packs(model), packs(model), model.calls) == (2, 0, 2)


@pytest.mark.parametrize("off", ["0", pytest.param("1", marks=pytest.mark.without_kernels)])
def test_a_frozen_part_learns_nothing_in_a_compiled_parent_or_with_fuseline_off(off, monkeypatch):
    monkeypatch.setenv("FUSELINE_OFF", off)
    parent = fuseline.compile(nn.Sequential(fuseline.compile(network(), freeze=True), nn.Conv2d(5, 2, 1)))
    parent(x := torch.randn(2, 3, 9, 11)).sum().backward()
    assert parent[1].weight.grad.any() and all(weight.grad is None for weight in parent[0].parameters())
    with pytest.raises(RuntimeError, match="is in training mode"):
        parent.train()(x)


def test_explain_and_verify_look_at_the_frozen_model():
    model, x = fuseline.compile(network(), freeze=True), torch.randn(2, 3, 9, 11)
    with recording() as events:
        report = fuseline.explain(model, x)
    weights = [e for e in events if isinstance(getattr(e.instruction, "kernel", None), Pack)]
    assert len(weights) == 2 and not report.calibrated
    assert all(kernel.measured_seconds > 0 for kernel in report.kernels) and fuseline.verify(model, x)


def test_packed_weights_keep_to_their_budget(monkeypatch):
    def packed(width):
        with recording() as events:
            result = model(x := torch.randn(1, 160, 1, width))
        assert_close(result, fuseline.uncompile(copy.deepcopy(model)).double()(x.double()))
        return len(Ran(events).kernels(Pack))

    # Each of the wide layers takes more than half a MiB, and a graph break lies between them.
    layers = nn.Conv2d(160, 1024, 1), Function(torch.compiler.disable(lambda _, x: -x)), nn.Conv2d(1024, 160, 1)
    monkeypatch.setenv("FUSELINE_PACKED_MIB", "1")
    model = fuseline.compile(nn.Sequential(*layers).eval(), freeze=True)
    assert [packed(width) for width in (3, 3, 5, 5, 3)] == [2, 1, 2, 1, 2]
