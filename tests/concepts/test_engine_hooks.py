import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import BaseInference, ExactInference, ForwardInference


class Plain(BaseInference):
    """Without a network, and with a bare tensor for an answer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def query(self, names, evidence):
        return self.layer(evidence["x"])[:, : len(names)]


def test_a_subclass_does_without_a_network_and_ours_do_not():
    engine, seen, x = Plain(), [], torch.randn(4, 3, requires_grad=True)
    engine.register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs[0], outputs[0])))
    engine(["a"], {"x": x}).sum().backward()
    assert_close(seen, [(x.grad, torch.ones(4, 1))])
    for kind in (ExactInference, ForwardInference):
        with pytest.raises(TypeError, match="an engine takes a Network"):
            kind(None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [ExactInference, ForwardInference])
def test_backward_hooks_see_and_change_the_gradients(neural, kind):
    engine, calls, x = kind(neural), [], torch.randn(4, 3, dtype=torch.float64, requires_grad=True)

    def gradient(engine):
        return torch.autograd.grad(engine(["a", "y"], evidence={"x": x}).probability("y", "p").sum(), x)[0]

    def double(module, outputs):
        return tuple(None if each is None else 2 * each for each in outputs)

    plain, keys, text = gradient(engine), list(engine.state_dict()), repr(engine)
    handles = [
        engine.register_full_backward_pre_hook(double),
        engine.register_full_backward_hook(lambda *arguments: calls.append(arguments)),
    ]
    assert_close(gradient(engine), 2 * plain)
    ((module, (of_x,), (of_a, of_y, _)),) = calls
    assert module is engine and of_a is None and of_y[:, 0].tolist() == [2] * 4
    assert_close(of_x, 2 * plain)
    assert (list(engine.state_dict()), repr(engine)) == (keys, text)
    gradient(twin := copy.deepcopy(engine))
    assert calls[-1][0] is twin
    for handle in handles:
        handle.remove()
    assert_close(gradient(engine), plain)
    assert len(calls) == 2
