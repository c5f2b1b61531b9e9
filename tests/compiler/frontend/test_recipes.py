"""A piece's plan comes from the disk when all that shaped it is the same, and only then."""

import copy
import functools

import numpy
import pytest
import torch
from support import Function, assert_same_use, gradients, randomized
from torch import nn
from torch.nn import functional

from fuseline.frontends.pytorch import piece

pytestmark = pytest.mark.cached_plans


@pytest.fixture
def traces(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(piece, "Trace", lambda *given, trace=piece.Trace: seen.append(1) or trace(*given))
    return seen


def network(slope=0.1, **norm):
    layers = nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5, **norm), nn.ELU(slope), nn.Dropout(), nn.Linear(5, 2)
    return randomized(nn.Sequential(*layers))


def step(model, random):
    output = model(random(2, 3, 7, 7))
    output.backward(random(*output.shape))
    return output, gradients(model), list(model.buffers())


def test_another_model_of_the_same_form_is_not_traced_and_any_other_is(traces):
    partly_fixed = network()
    partly_fixed[0].requires_grad_(False)
    models = network(), network(), network(0.2), network(momentum=0.5), network().eval(), partly_fixed, network()
    for model, expected in zip(models, (1, 1, 2, 3, 4, 5, 5), strict=True):
        assert_same_use(model, step)
        assert len(traces) == expected


def test_a_users_operator_is_traced_every_time(traces):
    for count, factor in enumerate((2, 3), 1):
        operator = torch.library.custom_op("tests::double", mutates_args=(), schema="(Tensor x) -> Tensor")(
            lambda x: 2 * x
        )
        operator.register_fake(torch.empty_like)
        operator.register_autograd(lambda _, gradient, factor=factor: factor * gradient)
        model = Function(lambda self, x: torch.ops.tests.double(self.layer(x)), layer=nn.Conv2d(3, 5, 3))
        assert_same_use(copy.deepcopy(model), step)
        assert len(traces) == count


def test_a_users_function_under_one_of_pytorchs_names_is_traced_every_time(traces):
    for factor in (2, 3):
        scaled = torch.compiler.allow_in_graph(functools.wraps(functional.silu)(lambda x, factor=factor: factor * x))
        assert_same_use(Function(lambda self, x, f=scaled: f(self.layer(x)), layer=nn.Conv2d(3, 5, 3)), step)
    assert len(traces) == 2


def test_a_number_of_numpys_may_change_between_calls(traces):
    def use(model, random):
        first, model.scale = step(model, random)[0], numpy.sqrt(3)
        return first, step(model, random)

    assert_same_use(
        Function(lambda self, x: self.layer(x) * self.scale, layer=nn.Conv2d(3, 5, 3), scale=numpy.sqrt(2)), use
    )
