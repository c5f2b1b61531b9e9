import copy

import pytest
import torch
from support import (
    Function,
    Ran,
)
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.frontends.pytorch import calls, passes
from fuseline.frontends.pytorch.lowering import Lowering
from fuseline.runtime.runner import recording


def test_a_label_out_of_range_raises_as_in_eager():
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        fuseline.compile(Function(lambda _, *pair: functional.cross_entropy(*pair)))(
            torch.randn(2, 7), torch.tensor([1, 7])
        )


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        (lambda: torch.nn.ConvTranspose1d(3, 4, 3, dilation=3, output_padding=2), "aten.convolution"),
        (lambda: torch.nn.MaxPool2d((1, 70)), "aten.max_pool2d_with_indices"),
        (lambda: Function(lambda _, x: x**1j), "aten.pow"),
    ],
    ids=["output padding", "wide window", "complex power"],
)
@pytest.mark.without_kernels
def test_rare_forms_are_left_to_pytorch(layer, operator):
    model, x = layer(), torch.rand(2, 3, 140, requires_grad=True)
    x = x[:, :, None] if "pool" in operator else x
    expected = model(x)
    with recording() as events:
        result = fuseline.compile(model)(x)
    assert operator in Ran(events).fallbacks
    torch.testing.assert_close(result, expected)
    gradient = torch.randn_like(result)
    torch.testing.assert_close(torch.autograd.grad(result, x, gradient), torch.autograd.grad(expected, x, gradient))


@pytest.mark.without_kernels
def test_repeating_channels_zero_times_gives_an_empty_tensor():
    assert fuseline.compile(Function(lambda _, x: x.repeat(1, 0, 1)))(torch.randn(2, 3, 4)).shape == (2, 0, 4)


@pytest.mark.without_kernels
def test_a_layer_that_would_gain_nothing_is_left_whole_and_passes_the_tracer_by(unforced, monkeypatch):
    layer, x = nn.Conv2d(1, 1, 1).eval(), torch.randn(8, 1, 512, 512)
    monkeypatch.setattr(Lowering, "eager_seconds", lambda _: 0.0)
    with torch.no_grad():
        expected = layer(x)
        with recording() as events:
            first = fuseline.compile(layer)(x)
        monkeypatch.delattr(calls, "_traced")
        assert torch.equal(first, expected) and torch.equal(layer(x), expected)
    assert Ran(events).fallbacks == {"graph": "PyTorch is predicted to be as fast on all of it"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN to turn off")
def test_pytorch_is_priced_anew_and_higher_without_onednn(unforced, monkeypatch):
    layer, x, prices = nn.Conv3d(16, 16, 3).eval(), torch.randn(1, 16, 19, 20, 21), []
    monkeypatch.setattr(passes, "gains_nothing", lambda _, eager_seconds, __: prices.append(eager_seconds))
    for enabled in True, False:
        torch.compiler.reset()
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        with torch.no_grad():
            torch.testing.assert_close(fuseline.compile(copy.deepcopy(layer))(x), layer(x))
    with_onednn, without = prices
    assert without > 2 * with_onednn
