import copy
from functools import partial

import pytest
import torch
from support import Function, Ran, assert_close, assert_matches_float64, channels_last, randomized
from torch import nn
from torch.utils.checkpoint import checkpoint

import fuseline
from fuseline.ir.kernels import Correlate
from fuseline.runtime.runner import recording


def block():
    return randomized(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU()))


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_finds_the_backend_and_follows_changing_sizes(dynamic):
    model = Function(
        lambda self, x: self.norm(self.block(x)).flatten(2) * x.shape[-1], block=block(), norm=nn.BatchNorm2d(8)
    )
    reference, compiled = copy.deepcopy(model).double(), torch.compile(model, backend="fuseline", dynamic=dynamic)
    for shape in [(2, 3, 8, 9), (3, 3, 8, 9), (4, 3, 10, 7), (3, 3, 8, 9)]:
        x = torch.randn(shape)
        with recording() as events:
            result, expected = compiled(x), reference(x.double())
            gradient = torch.randn(result.shape)
            (ours,) = torch.autograd.grad(result, model.block[0].weight, gradient)
        assert Ran(events).kernels(Correlate) and not Ran(events).fallbacks
        assert_close(result, expected)
        assert_close(ours, *torch.autograd.grad(expected, reference.block[0].weight, gradient.double()))
        assert_close(model.norm.running_var, reference.norm.running_var)


def test_a_float_argument_that_varies():
    compiled, x = torch.compile(lambda x, scale: torch.relu(x) * scale, backend="fuseline"), torch.randn(2, 3, 4)
    for scale in (0.5, 1.5, -2.0, 0.5):
        assert torch.equal(compiled(x, scale), torch.relu(x) * scale)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_operators_without_kernels_fall_back_between_ours(layout):
    layers = block(), nn.Softplus(), nn.Conv2d(8, 4, 1), nn.AdaptiveMaxPool2d(3)
    fallbacks = ["softplus", "softplus_backward"]
    ran = assert_matches_float64(
        nn.Sequential(*layers), layout(torch.randn(2, 3, 8, 10)), fallbacks=[f"aten.{f}" for f in fallbacks]
    )
    assert ran.fallbacks["aten.softplus"] == "there is no kernel for this operator"
    assert len(ran.kernels(Correlate)) == 4


@pytest.mark.without_kernels
def test_other_dtypes_and_empty_batches_give_eagers_results():
    for model, x, reason in (
        (block().double(), torch.randn(2, 3, 6, 6).double(), "torch.float64"),
        (nn.Conv2d(3, 4, 3), torch.randn(0, 3, 6, 6), "none empty"),
    ):
        expected = model(x)
        with recording() as events:
            torch.testing.assert_close(fuseline.compile(model)(x), expected)
        assert reason in Ran(events).fallbacks["aten.convolution"]


@pytest.mark.without_kernels
def test_a_graph_whose_shapes_depend_on_the_data_is_left_to_pytorch():
    x = torch.randn(4, 5, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), recording() as events:
        fuseline.compile(Function(lambda _, x: x[x > 0] * 2))(x).sum().backward()
    assert torch.equal(x.grad, 2.0 * (x > 0))
    assert list(Ran(events).fallbacks) == ["graph"]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_dropout_draws_eagers_numbers_once(layout):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Conv2d(8, 2, 1), nn.Linear(6, 7), nn.Dropout(0.1))
    x, results = layout(torch.randn(2, 3, 8, 8)), []
    for runner in (model, fuseline.compile(copy.deepcopy(model))):
        torch.manual_seed(1)
        results.append((*torch.autograd.grad(runner(x).square().sum(), runner.parameters()), torch.rand(1)))
    for ours, eager in zip(*results, strict=True):
        assert_close(ours, eager.double())


def test_weights_that_are_computed_shared_frozen_or_channels_last():
    def forward(self, x):
        weight = self.first.weight - self.first.weight.mean([2, 3], keepdim=True)
        return self.second(nn.functional.conv2d(self.first(x), weight * 2, padding="same"))

    first = nn.Conv2d(5, 5, 3).to(memory_format=torch.channels_last)
    assert_matches_float64(
        Function(forward, first=first, second=nn.Conv2d(5, 3, 1).requires_grad_(False)), torch.randn(2, 5, 8, 8)
    )


def test_unbatched_input_and_outputs_that_are_views():
    def forward(self, x):
        y = self.layer(x)
        return y, y[1:3], y.transpose(1, 2)

    assert_matches_float64(Function(forward, layer=nn.Conv2d(3, 5, 3)), torch.randn(3, 8, 9))


def test_activation_checkpointing():
    model = Function(lambda self, x: checkpoint(self.layers, x, use_reentrant=False), layers=block()[:2])
    assert_matches_float64(model, torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("prepare", [fuseline.compile, partial(torch.compile, backend="fuseline", dynamic=True)])
def test_each_call_owns_what_it_saved_and_the_graph_can_be_retained(prepare):
    layers, inputs = block(), torch.randn(2, 4, 3, 64, 64)
    model = prepare(Function(lambda self, x: self.layers(x), layers=layers))
    alone = [torch.autograd.grad(model(x).square().sum(), layers[0].weight) for x in inputs]
    losses = [model(x).square().sum() for x in inputs]
    for _ in range(2):
        together = [torch.autograd.grad(loss, layers[0].weight, retain_graph=True) for loss in losses]
        torch.testing.assert_close(together, alone, rtol=0, atol=0)


def test_backward_survives_the_changes_in_place_that_eagers_does():
    def forward(self, x, shift):
        features = self.first(torch.relu(x + shift) + self.count)
        self.count.add_(1)
        return features, self.second(features * 2)

    model = Function(forward, first=nn.Conv2d(16, 16, 1), second=nn.Conv2d(16, 16, 1))
    model.register_buffer("count", torch.zeros(16, 1, 1))
    start, results = channels_last(torch.randn(2, 16, 8, 8)), []
    for runner in (copy.deepcopy(model), fuseline.compile(model)):
        x, shift = start.clone(), torch.ones(16, 1, 1)
        features, output = runner(x, shift)
        x.zero_(), shift.zero_(), features.mul_(3), output.add_(1)
        results.append(torch.autograd.grad(output.square().sum() + features.sum(), runner.parameters()))
    for eager, ours in zip(*results, strict=True):
        assert_close(ours, eager.double())


def test_an_input_that_the_model_changes_in_place():
    x = torch.randn(2, 3, 6, 6)
    ours = x.clone()
    fuseline.compile(nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3)))(ours).sum().backward()
    assert torch.equal(ours, x.relu())


def test_saved_tensors_that_come_back_in_another_layout():
    model, x = fuseline.compile(block()), torch.randn(2, 3, 8, 8)
    expected = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        loss = model(x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [lambda m, x: m[1].bias.data.add_(1), lambda m, x: m[1].bias.sub_(1), lambda m, x: m.train()(x)]
)
def test_vectors_may_change_between_the_passes(change):
    model = fuseline.compile(
        randomized(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3))).eval()
    )
    x = torch.randn(4, 3, 96, 96)
    expected = torch.autograd.grad(model(x).square().sum(), model.parameters())
    loss = model(x).square().sum()
    with torch.no_grad():
        change(model, x)
    torch.testing.assert_close(torch.autograd.grad(loss, model.parameters()), expected, rtol=0, atol=0)


def test_a_cloned_output_may_be_changed_although_backward_needs_its_original():
    def forward(self, x):
        features = torch.relu(self.first(x))
        return features.clone(), self.second(features)

    model = fuseline.compile(Function(forward, first=nn.Conv2d(3, 16, 1), second=nn.Conv2d(16, 2, 1)))
    x = channels_last(torch.randn(2, 3, 8, 8))
    expected = torch.autograd.grad(model(x)[1].sum(), model.parameters())
    features, output = model(x)
    features.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), model.parameters()), expected, rtol=0, atol=0)


def test_an_empty_slice():
    model = Function(lambda self, x: torch.cat([self.layer(x)[:, 4:], self.layer(x)], 1), layer=nn.Conv2d(3, 4, 1))
    assert_matches_float64(model, torch.randn(2, 3, 5, 5), fallbacks=["aten.cat", "aten.slice_backward"])


def test_a_checkpointed_norm_under_symbolic_sizes():
    model = Function(lambda self, x: checkpoint(self.layers, x, use_reentrant=False), layers=block())
    x = torch.randn(2, 3, 8, 8)
    with recording() as events:
        result = torch.compile(model, backend="fuseline", dynamic=True)(x)
    assert Ran(events).kernels(Correlate)
    assert_close(result, model.double()(x.double()))


@pytest.mark.without_kernels
def test_a_graph_that_autograd_cannot_trace_runs_in_pytorch_with_a_warning():
    def forward(self, x):
        self.layer.weight.data = torch.renorm(self.layer.weight.data, 2, 0, 0.1)
        return self.layer(x)

    model, x = Function(forward, layer=nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 5, 5)
    expected = copy.deepcopy(model)(x)
    with pytest.warns(UserWarning, match="AOTAutograd cannot trace it"):
        torch.testing.assert_close(fuseline.compile(model)(x), expected)


def test_a_tensor_on_another_device_leaves_the_cpus_work_to_our_kernels():
    model, x = fuseline.compile(Function(lambda _, x, other: (x * 2 + 1, other + 1))), torch.randn(2, 3)
    with recording() as events:
        result, _ = model(x, x.to("meta"))
    assert torch.equal(result, x * 2 + 1) and Ran(events).kernels() and list(Ran(events).fallbacks) == ["aten.add"]


@pytest.mark.without_kernels
def test_instance_norm_rejects_what_eager_rejects():
    with pytest.raises(RuntimeError, match="mixed dtype"):
        fuseline.compile(nn.InstanceNorm1d(5, affine=True, dtype=torch.float64))(torch.randn(2, 5, 7))


@pytest.mark.without_kernels
def test_a_transposed_convolution_with_no_output_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="too small"):
        fuseline.compile(nn.Sequential(nn.ConvTranspose3d(1, 1, 2, padding=1), nn.Sigmoid()))(torch.ones(1, 1, 1, 1, 1))
