"""Attention that is spelled out, in the ways that people spell it."""

import pytest
import torch
from hypothesis import given, strategies
from support import Function, Ran, assert_close, assert_matches_float64, fewer_examples, on_target, targets
from torch import nn

import fuseline
from fuseline.ir.kernels import Attend
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.usefixtures("guarded_buffers")


def check(function, *inputs, kernels=2, **layers):
    ran = assert_matches_float64(Function(function, **layers), *inputs, fallbacks=None)
    assert len(ran.kernels(Attend)) == kernels
    assert not kernels or "aten.bmm" not in ran.fallbacks


@fewer_examples
@given(strategies.randoms(use_true_random=False), targets)
def test_any_sizes_and_any_addend(random, target):
    torch.set_num_threads(random.choice([1, 2, 5]))
    batch = [random.randint(1, 3) for _ in range(random.randint(0, 3))]
    queries, keys = random.choice([12, 17, 32, 70, 150]), random.choice([2, 9, 33])
    features, value_features = (random.choice([1, 8, 19, 32]) for _ in range(2))
    added = [random.choice([size, 1]) for size in (*batch, queries)][random.randint(0, len(batch)) :]
    shapes = (queries, features), (keys, features), (keys, value_features)
    inputs = [torch.randn(*batch, *shape) for shape in shapes] + [torch.randn(*added, keys)]
    with on_target(target):
        check(lambda _, q, k, v, bias: torch.softmax(q @ k.mT / 3 + bias, -1) @ v, *inputs)


def in_windows(self, q, k, v):
    scores = (q * 0.3) @ k.transpose(-2, -1) + self.bias.unsqueeze(0)
    scores = scores.view(2, 3, 2, 13, 13) + self.mask.to(q.dtype)[None, :, None]
    return self.dropout(scores.view(-1, 2, 13, 13).softmax(dim=-1)).to(v.dtype) @ v


def by_einsum(self, q, k, v):
    scores = torch.einsum("bhxd,bhyd->bhxy", q, k) * 0.3
    scores = scores.masked_fill(torch.ones(13, 13, dtype=torch.bool).triu(1), float("-inf"))
    return torch.einsum("b h x y, b h y d -> b h x d", nn.functional.softmax(scores, dim=3), v)


def in_place(self, q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    scores *= 0.3
    scores += self.bias[0]
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def shared_keys(self, q, k, v):
    return (0.3 * torch.matmul(q, k[:, :1].mT)).softmax(-1).matmul(v[0])


def across_queries(self, q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def changed_through_a_view(self, q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


def scaled_afterwards(self, q, k, v):
    return ((q @ k.mT).softmax(-1) * 2) @ v


def without_a_gradient(self, q, k, v):
    with torch.no_grad():
        scores = q @ k.mT
    return (scores + self.bias).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "kernels"),
    [(each, 2) for each in (in_windows, by_einsum, in_place, shared_keys, without_a_gradient)]
    + [(each, 0) for each in (across_queries, changed_through_a_view, scaled_afterwards)],
)
def test_spellings_and_what_only_looks_like_them(function, kernels):
    layers = {"bias": nn.Parameter(torch.randn(2, 13, 13)), "mask": torch.randn(3, 13, 13), "dropout": nn.Dropout(0.0)}
    heads = torch.randn(6, 13, 3, 2, 5).permute(2, 0, 3, 1, 4)
    check(lambda self, x: function(self, *x).tanh(), heads, kernels=kernels, **layers)


def test_maps_that_are_returned_keep_their_gradient():
    def attend(_, q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return (weights @ v).tanh(), weights

    assert_matches_float64(Function(attend), *torch.randn(3, 2, 13, 4), fallbacks=None)


def test_large_scores_and_masked_rows_in_inference_mode():
    q, k, v = torch.randn(3, 2, 20, 4)
    mask = torch.zeros(20, 20).index_fill(0, torch.tensor(3), -torch.inf) + 500
    model = Function(lambda _, q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v)
    expected = model(q.double(), k.double(), v.double(), mask.double())
    with torch.inference_mode(), recording() as events:
        result = fuseline.compile(model)(q.clone(), k.clone(), v.clone(), mask)
    assert Ran(events).kernels(Attend) and torch.equal(result.isnan(), expected.isnan())
    assert_close(result.nan_to_num(), expected.nan_to_num())
