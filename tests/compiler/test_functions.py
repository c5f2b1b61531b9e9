"""The functions that the kernels compute themselves, number by number and over their whole range."""

import pytest
import torch
from support import Function, Ran
from torch.nn import functional

import fuseline
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("back_end", "guarded_buffers")

FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu by tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "hardswish": functional.hardswish,
    "relu6": functional.relu6,
    "clamp": lambda x: x.clamp(-0.5, 2) + x.clamp(min=1) + x.clamp_max(0.25),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_derivatives(name):
    function, magnitudes = FUNCTIONS[name], torch.cat([torch.logspace(-12, 5, 1500), torch.linspace(0, 12, 1201)])
    x = torch.cat([magnitudes, -magnitudes]).view(1, 1, -1).requires_grad_()
    with recording() as events:
        result = fuseline.compile(Function(lambda _, x: function(x)))(x)
        (derivative,) = torch.autograd.grad(result.sum(), x)
    assert Ran(events).kernels() and not Ran(events).fallbacks
    exact = x.detach().double().requires_grad_()
    expected = function(exact)
    # GELU's negative tail is a difference from one in PyTorch too, and so has only absolute accuracy.
    floor = 1e-6 if "gelu" in name else 1e-36
    torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=floor, equal_nan=True)
    torch.testing.assert_close(derivative, torch.autograd.grad(expected.sum(), exact)[0].float(), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nans_and_infinities(name):
    function, x = FUNCTIONS[name], torch.tensor([[torch.nan, torch.inf, -torch.inf, 0.0, 3e38, -3e38]])
    result = fuseline.compile(Function(lambda _, x: function(x)))(x)
    torch.testing.assert_close(result, function(x.double()).float(), equal_nan=True)
