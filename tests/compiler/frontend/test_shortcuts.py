import copy
import gc
import signal
import weakref

import pytest
import torch
from support import Function, assert_close
from torch import nn

import fuseline
from fuseline.frontends.pytorch import calls, interrupts
from fuseline.runtime.runner import recording


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.1))


@pytest.fixture
def full_calls(monkeypatch):
    seen = []
    monkeypatch.setattr(calls, "_traced", lambda *given, traced=calls._traced: seen.append(1) or traced(*given))
    return seen


@pytest.mark.parametrize("freeze", [False, True])
def test_each_size_takes_the_whole_way_only_once(freeze, full_calls):
    model, inputs = network().eval(), [torch.randn(2, 3, side, 8) for side in (6, 7)]
    reference = copy.deepcopy(model).double()
    fuseline.compile(model, freeze=freeze)
    for x in inputs * 3:
        assert_close(model(x), reference(x.double()))
    assert len(full_calls) == 2


CHANGES = {
    "attribute": lambda model: setattr(model[1], "negative_slope", 0.7),
    "layer": lambda model: model.__setitem__(1, nn.Tanh()),
    "appended layer": lambda model: model.append(nn.Tanh()),
    "parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones_like(model[0].bias))),
    "hook": lambda model: model[0].register_forward_hook(lambda _, __, y: y * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_shortcut_is_seen(change, full_calls):
    model, x = network().eval(), torch.randn(2, 3, 6, 8)
    reference = copy.deepcopy(model).double()
    fuseline.compile(model, freeze=True)
    model(x), model(x)
    assert len(full_calls) == 1
    CHANGES[change](model), CHANGES[change](reference)
    assert_close(model(x), reference(x.double()))


def test_side_effects_happen_on_a_shortcut(full_calls):
    def forward(self, x):
        self.last = x + 1
        return x * 2

    model = fuseline.compile(Function(forward))
    for number in range(4):
        model(torch.full((2, 3), float(number)))
        assert (model.last == number + 1).all()
    assert len(full_calls) < 4


def test_a_model_with_a_graph_break_gets_none(full_calls):
    model = fuseline.compile(Function(lambda _, x: (x * 2 if (x + 1).sum() > 0 else x * 3) + 1))
    for sign, expected in (1, 3), (-2, -5), (1, 3):
        assert (model(torch.full((2, 3), float(sign))) == expected).all()
    assert len(full_calls) == 3


def test_a_reset_a_stance_and_the_off_switch_hold(full_calls, monkeypatch):
    model, x = fuseline.compile(network()), torch.randn(2, 3, 6, 8)
    model(x), torch.compiler.reset(), model(x), model(x)
    assert len(full_calls) == 2
    with recording() as events:
        with torch.compiler.set_stance("force_eager"):
            model(x)
        monkeypatch.setenv("FUSELINE_OFF", "1")
        model(x)
    assert not events


def test_shortcuts_keep_no_model_alive():
    model, x = fuseline.compile(network()), torch.randn(2, 3, 6, 8)
    model(x), model(x)
    number, weight = id(model), weakref.ref(model[0].weight)
    del model
    gc.collect(), gc.collect()
    assert weight() is None and number not in calls._states


@pytest.mark.without_kernels
def test_an_interrupt_that_a_guard_swallows_is_raised():
    def guards(_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return False

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupts.none_lost_in(guards, None)
        assert not interrupts.none_lost_in(lambda _: False, None)
    finally:
        signal.signal(signal.SIGINT, before)
