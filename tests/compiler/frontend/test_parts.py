"""The convolutions of a model reach our kernels however they are called, or the user is told."""

import copy
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch
from support import (
    HAS_TORCHSCRIPT,
    Function,
    Ran,
    assert_close,
    assert_same_use,
    gradients,
    needs_torchscript,
    randomized,
)
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Correlate, CorrelateGradient, Pack
from fuseline.runtime.runner import recording
from fuseline.tools.workloads import WORKLOADS


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh())
        self.decoders = nn.ModuleList([nn.ConvTranspose2d(8, 4, 3, 2), nn.Conv2d(4, 3, 1)])

    def encode(self, x):
        return self.encoder(x)

    def decode(self, code):
        for layer in self.decoders:
            code = layer(code)
        return code

    def forward(self, x):
        return self.decode(self.encode(x))


def step(model, random):
    output = model(random(2, 3, 9, 9))
    output.backward(random(*output.shape))
    return output, gradients(model), list(model.buffers())


def warnings_from(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if "Fuseline" in str(warning.message)]


def test_other_methods_than_forward_use_our_kernels():
    def use(model, random):
        output = model.decode(model.encode(random(2, 3, 9, 9)))
        output.backward(random(*output.shape))
        return output, gradients(model)

    assert len(assert_same_use(Autoencoder(), use).kernels(CorrelateGradient)) == 3


def test_the_parts_of_a_frozen_model_are_frozen_unless_they_learn():
    model, x = fuseline.compile(Autoencoder().eval(), freeze=True), torch.randn(2, 3, 9, 9)
    with torch.no_grad():
        model.encode(x)
        with recording() as events:
            model.encode(x)
    assert Ran(events).kernels(Correlate) and not Ran(events).kernels(Pack)
    assert model.encode(x).requires_grad


def test_uncompile_leaves_no_trace_but_in_a_part_that_was_compiled_for_itself():
    model = Autoencoder()
    fuseline.compile(model.encoder)
    fuseline.uncompile(fuseline.compile(model))
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["encoder", "encoder.0"]
    with recording() as events:
        model(torch.randn(2, 3, 9, 9))
    assert len(Ran(events).kernels(Correlate)) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_tools_that_take_a_model_or_a_part_apart_see_plain_layers():
    model, x = fuseline.compile(Autoencoder().eval()), torch.randn(2, 3, 9, 9)
    for whole in (model, model.encoder):
        expected = whole(x).double()
        exported = (torch.export.export(whole, (x,), strict=strict).module() for strict in (False, True))
        for plain in (
            torch.fx.symbolic_trace(whole),
            *([torch.jit.script(whole)] if HAS_TORCHSCRIPT else []),
            pickle.loads(pickle.dumps(whole)),
            *exported,
        ):
            assert_close(plain(x), expected)


def with_backward_hook():
    layer = nn.Conv2d(5, 5, 1)
    layer.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
    return layer


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "breaking",
    [
        with_backward_hook,
        lambda: nn.BatchNorm2d(5, momentum=None),
        lambda: Function(lambda _, x: x if x.sum() > -1e9 else -x),
    ],
)
def test_a_graph_break_leaves_the_rest_of_a_sequential_compiled_and_fused(breaking, nested):
    layers = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), breaking(), nn.Conv2d(5, 4, 3), nn.Tanh())
    model = randomized(nn.Sequential(layers, nn.Conv2d(4, 2, 1)) if nested else layers)
    ran = assert_same_use(model, step)
    assert len(ran.kernels(CorrelateGradient)) == sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    launches = [e.instruction for e in ran.events if isinstance(getattr(e.instruction, "kernel", None), Correlate)]
    fused = [{origin.operator for origin in launch.origins} for launch in launches]
    assert fused.count({"aten.convolution", "aten.tanh"}) == 2


def test_the_layers_of_a_sequential_keep_their_names():
    inner = nn.Sequential(OrderedDict({"it's [odd)": nn.Conv2d(4, 4, 1)}))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), inner, nn.Sequential(nn.Conv2d(4, 2, 1)))
    with recording() as events:
        fuseline.compile(model)(torch.randn(2, 3, 9, 9))
    assert {origin.layer for event in events for origin in event.instruction.origins} >= {"0", "1.it's [odd)", "2.0"}


def test_a_lazy_layer_that_is_never_reached_leaves_the_others_compiled():
    model = fuseline.compile(Function(lambda self, x: self.used(x), used=nn.LazyConv2d(4, 3), spare=nn.LazyLinear(2)))
    model(x := torch.randn(2, 3, 9, 9))
    with recording() as events:
        assert_close(model(x), torch.conv2d(x.double(), model.used.weight.double(), model.used.bias.double()))
    assert Ran(events).kernels(Correlate)


def test_a_sequential_may_change_after_its_first_call():
    def use(model, random):
        first = model(x := random(2, 3, 9, 9))
        model.insert(1, model[1]).append(nn.Sigmoid())
        return first, model(x), model(input=x)

    assert_same_use(nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh()), use)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_a_global_hook_fires_from_when_it_is_added_until_it_is_removed(kind):
    def use(model, random):
        model(x := random(2, 3, 9, 9))
        seen = []
        with getattr(nn.modules.module, f"register_module_{kind}")(lambda _, inputs, *__: seen.append(inputs[0])):
            model(x)
        model(x)
        return seen

    assert_same_use(Autoencoder(), use)


def test_lazy_layers_draw_eagers_weights_and_then_use_our_kernels():
    def outcome(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.LazyConv2d(5, 3), nn.Dropout(), nn.LazyBatchNorm2d(), nn.LazyConv2d(2, 1)))
        return model(x), model(x), *model.parameters(), torch.rand(1)

    x = torch.randn(2, 3, 9, 9)
    with recording() as events:
        for ours, eager in zip(outcome(fuseline.compile), outcome(lambda model: model), strict=True):
            assert_close(ours, eager.double())
    assert len(Ran(events).kernels(Correlate)) == 2


def in_a_loop_that_breaks(self, x):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = functional.conv2d(x, self.weight)
    return x


def with_weight(module):
    module.weight = nn.Parameter(torch.randn(4, 4, 1, 1))
    return module


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("part", "reason", "convolutions"),
    [
        pytest.param(
            lambda: torch.jit.script(nn.Sequential(nn.Conv2d(4, 4, 1))),
            "because 1 is TorchScript.",
            3,
            marks=needs_torchscript,
        ),
        (lambda: with_weight(Function(in_a_loop_that_breaks)), "cannot trace in_a_loop_that_breaks", 4),
        (lambda: nn.ConvTranspose2d(4, 4, 3, dilation=3, output_padding=2), "output padding is a whole stride", 3),
    ],
)
def test_what_stays_with_pytorch_gets_one_warning_and_is_counted(part, reason, convolutions):
    model, x = (
        fuseline.compile(nn.Sequential(nn.Conv2d(3, 4, 3), part(), nn.Conv2d(4, 2, 1)).eval()),
        torch.randn(2, 3, 9, 9),
    )
    (message,) = warnings_from(lambda: [model(x[:, :, :size]) for size in (8, 9, 9)])
    assert reason in message
    with warnings.catch_warnings(action="ignore"):
        for result in (fuseline.verify(model, x), fuseline.explain(model, x)):
            assert (result.convolutions_in_kernels, result.convolutions) == (2, convolutions)
            assert f"2 of {convolutions} convolutions" in repr(result)


@pytest.mark.parametrize("name", ["resnet3d", "unet3d"])
def test_by_default_a_3d_network_runs_in_our_kernels_without_a_warning(name, unforced):
    model, x = WORKLOADS[name].build().eval(), torch.randn(1, 1, 32, 32, 32)
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(x.double())
        with recording() as events:
            assert not warnings_from(lambda: assert_close(fuseline.compile(model)(x), expected))
    layers = sum(isinstance(layer, nn.Conv3d | nn.ConvTranspose3d) for layer in model.modules())
    assert len(Ran(events).kernels(Correlate)) > 0.7 * layers


def test_the_profiler_shows_each_launch():
    model, x = fuseline.compile(Autoencoder()), torch.randn(2, 3, 9, 9)
    with recording() as events:
        model(x).sum().backward()
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("fuseline::")]
    assert len(names) == len(Ran(events).kernels()) and names.count("fuseline::convolution") == 3
