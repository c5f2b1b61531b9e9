"""Whatever is asked of autograd, a compiled model answers as the eager one does."""

from functools import partial

import pytest
import torch
from support import Function, assert_same_use, gradients, randomized
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hvp, jacobian, jvp
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fuseline
from fuseline.ir.kernels import Correlate, CorrelateGradient

SHAPE = 2, 3, 7, 6


def convolution(inputs=5):
    return nn.Conv2d(inputs, 5, 3, padding=1)


def smooth():
    return randomized(
        nn.Sequential(convolution(3), nn.GroupNorm(1, 5), nn.Tanh(), convolution(), nn.SiLU(inplace=True))
    )


def heads():
    def forward(self, x):
        features = self.trunk(x).tanh()
        return self.first(features), (self.second(features) * 0).log(), self.third(features).sigmoid()

    return Function(forward, trunk=convolution(3), first=convolution(), second=convolution(), third=convolution())


@pytest.mark.parametrize(
    "logged", [lambda y: (y * 1e4).softmax(1).log(), lambda y: y.relu()[:, :1].square().sum(1).sqrt(), lambda y: y / 0]
)
def test_an_unused_output_adds_no_nan(logged):
    def use(model, random):
        model(random(*SHAPE))[0].backward(random(2, 5, 7, 6))
        return gradients(model)

    assert_same_use(Function(lambda self, x: ((y := self.layers(x)).clone(), logged(y)), layers=smooth()), use)


@pytest.mark.parametrize(("used", "launches"), [([0], 1), ([2], 1), ([0, 2], 2)])
def test_backward_runs_for_the_used_outputs_alone(used, launches, guarded_buffers):
    def use(model, random):
        outputs = model(random(*SHAPE))
        sum((outputs[index] * random(2, 5, 7, 6)).sum() for index in used).backward()
        return gradients(model)

    ran = assert_same_use(heads(), use)
    assert len(ran.kernels(CorrelateGradient)) == launches + 1


def test_one_graph_serves_each_choice_of_outputs_in_turn():
    def use(model, random):
        first, _, third = model(random(*SHAPE))
        grad = partial(torch.autograd.grad, inputs=list(model.parameters()), retain_graph=True, allow_unused=True)
        return [grad(output, grad_outputs=random(*output.shape)) for output in (first, third, first + third, first)]

    assert_same_use(heads(), use)


def test_a_hook_on_a_parameter_of_an_unused_output_never_gets_none():
    model = fuseline.compile(heads())
    model.second.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    model(torch.randn(SHAPE))[0].sum().backward()
    assert not model.second.weight.grad.any() and model.second.bias.grad is None


@pytest.mark.parametrize("layer", range(5))
@pytest.mark.parametrize("late", [False, True])
def test_a_feature_map_that_a_hook_keeps_gets_its_whole_gradient(layer, late):
    def use(model, random):
        kept = []
        if late:
            model(random(*SHAPE))
        model[layer].register_forward_hook(lambda _, __, output: kept.append(output))
        loss = model(random(*SHAPE)).square().sum() + kept[0].sin().sum()
        return kept, torch.autograd.grad(loss, [kept[0], model[0].weight])

    assert len(assert_same_use(smooth(), use).kernels(Correlate)) >= 3


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[:, 1:3], lambda y: y.chunk(2, 1)[0], lambda y: y.flatten(2)])
def test_feature_maps_that_are_returned_get_their_whole_gradients(view):
    def forward(self, x):
        features = self.first(x).tanh()
        seen = view(features)
        return features, seen, self.second(features) + seen.square().mean()

    def use(model, random):
        features, seen, output = model(random(*SHAPE))
        return torch.autograd.grad(output.square().sum(), [features, seen, model.first.weight])

    assert_same_use(Function(forward, first=convolution(3), second=convolution()), use)


def test_a_hook_on_a_feature_map_changes_the_gradients_before_it():
    def use(model, random):
        kept = []
        model[2].register_forward_hook(lambda _, __, output: kept.append(output))
        output = model(random(*SHAPE))
        kept[0].register_hook(torch.neg)
        output.backward(random(*output.shape))
        return gradients(model)

    assert_same_use(smooth(), use)


def test_a_hook_that_forward_registers_on_a_feature_map_counts_in_the_gradient_that_it_retains():
    def use(model, random):
        kept = []
        model[2].register_forward_hook(lambda _, __, y: (y.register_hook(torch.neg), kept.append(y))[1])
        output = model(random(*SHAPE))
        kept[0].retain_grad()
        output.backward(random(*output.shape))
        return kept[0].grad, gradients(model)

    assert len(assert_same_use(smooth(), use).kernels(CorrelateGradient)) == 2


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "derive",
    [
        lambda model, x, v: hvp(lambda t: model(t).sum(), x, v),
        lambda model, x, v: jvp(model, x, v),
        lambda model, x, _: jacobian(lambda t: model(t).sum((2, 3)), x, vectorize=True),
    ],
    ids=["hvp", "jvp", "batched"],
)
def test_higher_derivatives(derive, fixed):
    model = smooth().append(nn.Upsample(scale_factor=2, mode="bilinear")).requires_grad_(not fixed)
    assert_same_use(model, lambda model, random: derive(model, random(*SHAPE), random(*SHAPE)))


def test_forward_mode_is_left_to_pytorch():
    def use(model, random):
        x, direction = random(*SHAPE), random(*SHAPE)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction))).tangent
        return model(x), tangent, torch.func.jvp(model, (x,), (direction,))

    assert_same_use(smooth(), use)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_penalty_sees_the_random_numbers_and_the_state_of_its_forward(checkpointed):
    def forward(self, x):
        body = partial(checkpoint, self.body, use_reentrant=False) if checkpointed else self.body
        return self.last(self.norm(body(x)).tanh())

    def use(model, random):
        x = random(*SHAPE).requires_grad_()
        score, other = model(x).sum(), model(random(*SHAPE)).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (slope.square().sum() + score - other).backward()
        return x.grad, gradients(model), list(model.buffers()), torch.rand(1)

    body = nn.Sequential(convolution(3), nn.Dropout(0.3), nn.Tanh())
    last = nn.utils.parametrizations.spectral_norm(nn.Conv2d(5, 2, 3, bias=False))
    assert_same_use(randomized(Function(forward, body=body, norm=nn.BatchNorm2d(5), last=last)), use)


def test_second_derivatives_by_the_weights_with_an_input_that_is_passed_twice():
    def use(model, random):
        x = random(*SHAPE).requires_grad_()
        leaves = [x, *model.parameters()]
        first = torch.autograd.grad(model(x, x, x * 2).square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    assert_same_use(Function(lambda self, a, b, c: self.layers(a * b + c), layers=smooth()), use)


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, result := x.square().exp())
        return result

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0] * context.saved_tensors[1]


def test_second_derivatives_through_a_users_function():
    model = Function(lambda self, x: Exponential.apply(self.layers(x)), layers=smooth())
    assert_same_use(model, lambda model, random: hvp(lambda t: model(t).sum(), random(*SHAPE), random(*SHAPE)))


def test_dropout_that_drops_nothing_returns_its_own_input():
    def use(model, random):
        features, dropped = model(random(*SHAPE))
        return torch.autograd.grad(features.sum() + dropped.square().sum(), [dropped, model.layer.weight])

    model = Function(lambda self, x: ((y := self.layer(x)), self.drop(y)), layer=convolution(3), drop=nn.Dropout())
    assert_same_use(model.eval(), use)


def test_a_head_whose_result_is_dropped_still_draws_its_random_numbers():
    model = Function(lambda self, x: (self.head(y := self.layers(x)), y * 2)[1], layers=smooth(), head=nn.Dropout())
    assert_same_use(model, lambda model, random: (model(random(*SHAPE)), torch.rand(3)))


def test_a_graph_that_is_not_retained_is_freed():
    loss = fuseline.compile(smooth())(torch.randn(SHAPE)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_grad_mode_that_forward_leaves_behind_stays():
    def forward(self, x):
        result = self.layers(x)
        torch.set_grad_enabled(False)
        return result

    with torch.enable_grad():
        result = fuseline.compile(Function(forward, layers=smooth()))(torch.randn(SHAPE))
        assert result.requires_grad and not torch.is_grad_enabled()


CHECKPOINTS = {
    "plain": lambda layers, x: checkpoint(layers, x, use_reentrant=False),
    "reentrant": lambda layers, x: checkpoint(layers, x, use_reentrant=True),
    "nested": lambda layers, x: checkpoint(
        lambda t: checkpoint(layers[1], layers[0](t), use_reentrant=False), x, use_reentrant=False
    ),
    "sequential": lambda layers, x: checkpoint_sequential([*layers, torch.neg], 3, x, use_reentrant=False),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_keeps_no_more_than_in_eager_and_recomputes_with_our_kernels(kind):
    def use(model, random):
        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.numel()
            return tensor

        sizes, x = {}, random(2, 5, 24, 24).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = model(x)
        kept.append(sum(sizes.values()))
        output.backward(random(*output.shape))
        return output, x.grad, gradients(model), torch.rand(1)

    def half():
        return nn.Sequential(convolution(), nn.GroupNorm(1, 5), nn.Dropout(0.2), convolution(), nn.Tanh(), nn.Tanh())

    kept, layers = [], randomized(nn.Sequential(half(), half()))
    ran = assert_same_use(Function(lambda self, x: CHECKPOINTS[kind](self.layers, x), layers=layers), use)
    eager, ours = kept
    assert ours <= eager and len(ran.kernels(Correlate)) > 4 + 4 and len(ran.kernels(CorrelateGradient)) == 4


def test_a_checkpoint_around_a_compiled_model_and_around_its_parts():
    def use(model, random):
        x = random(*SHAPE).requires_grad_()
        output = checkpoint(model, x, use_reentrant=False) + checkpoint(model[0], x, use_reentrant=False)
        output.backward(random(*output.shape))
        return x.grad, gradients(model)

    assert_same_use(smooth(), use)


@pytest.mark.parametrize("invert", [torch.linalg.inv, torch.linalg.cholesky, lambda m: torch.linalg.solve(m, m[0])])
def test_linear_algebra_leaves_the_convolutions_to_our_kernels(invert):
    def forward(self, x, diagonal):
        rows = (features := self.layers(x))[0].flatten(1)
        return features * invert(diagonal * (rows @ rows.T + torch.eye(5))).sum()

    def use(model, random):
        output = model(x := random(*SHAPE), x.new_ones(()))
        output.backward(random(*output.shape))
        with pytest.raises(torch.linalg.LinAlgError):
            model(x, x.new_zeros(()))
        return output, gradients(model)

    ran = assert_same_use(Function(forward, layers=smooth()), use)
    assert len(ran.kernels(CorrelateGradient)) == 3 and "aten.convolution" not in ran.fallbacks


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("odd", [2, 3], ids=["weight", "bias"])
def test_batch_norm_takes_vectors_with_unit_axes(odd, training):
    def forward(self, x, *vectors):
        return functional.batch_norm(self.layer(x), *vectors, training)

    def use(model, random):
        vectors = [random(5).exp().view((5, 1, 1, 1) if index == odd else (5,)) for index in range(4)]
        with torch.no_grad():
            return model(random(*SHAPE), *vectors), vectors

    assert_same_use(Function(forward, layer=convolution(3)), use)
