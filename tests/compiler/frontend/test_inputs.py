"""Strides, offsets and shared memory cause neither a new trace nor another result."""

from random import Random

import pytest
import torch
from support import Function, Ran, assert_close, assert_same_use, channels_last, gradients
from torch import nn

import fuseline
from fuseline.ir.kernels import Correlate
from fuseline.runtime.runner import recording


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("channels", [1, 2])
def test_windows_of_a_hundred_scans_take_one_trace(mode, channels):
    layer, random = nn.Conv3d(channels, 4, 3), Random(0)
    model = fuseline.compile(Function(lambda self, x: self.layer(x), layer=layer))
    with mode():
        model(torch.randn(1, channels, 6, 6, 6))
        with torch.compiler.set_stance("fail_on_recompile"), recording() as events:
            for number in range(100):
                sizes = [random.randint(6, 12) for _ in range(3)]
                # NIfTI readers give every other one its first axis innermost.
                scan = (
                    torch.randn(channels, *sizes) if number % 2 else torch.randn(channels, *sizes).permute(0, 3, 2, 1)
                )
                window = scan[
                    (None, slice(None), *(slice(s := random.randint(0, n - 6), s + 6) for n in scan.shape[1:]))
                ]
                assert_close(model(window), torch.conv3d(window.double(), layer.weight.double(), layer.bias.double()))
    assert len(Ran(events).kernels(Correlate)) == 100


@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., ::2], lambda x: channels_last(x)[..., 1:], lambda x: x[:1].expand(3, -1, -1, -1), lambda x: x.mT],
)
def test_a_view_gets_its_gradient_and_eagers_layout(view):
    def use(model, random):
        x = random(2, 3, 7, 8).requires_grad_()
        output = model(view(x))
        output.backward(random(*output.shape))
        return output, x.grad, gradients(model), torch.tensor(output.stride())

    assert_same_use(nn.Conv2d(3, 4, 3), use)


def test_a_model_may_take_a_view_that_only_its_inputs_own_strides_allow():
    model = Function(lambda self, x: self.layer(x.transpose(0, 2).view(10, 3, 6, 6)), layer=nn.Conv2d(3, 4, 3))
    assert_same_use(model, lambda model, random: [model(random(5, 2, 3, 6, 6).transpose(0, 2)) for _ in range(2)])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_what_the_model_changes_reaches_the_callers_tensors_and_containers(mode):
    def forward(self, skips, named):
        named["result"] = self.layer(skips.pop().mul_(2) + skips[0] + named["extra"][0])

    def use(model, random):
        with mode():
            scans = random(3, 2, 3, 8, 9)
            first, second, third = (scan.clone()[..., 1:] for scan in scans)
            skips, named = [first, second], {"extra": (extra := (third,))}
            model(skips, named)
        assert len(skips) == 1 and skips[0] is first and named["extra"] == extra
        return second, named["result"]

    assert_same_use(Function(forward, layer=nn.Conv2d(3, 4, 3)), use)


@pytest.mark.parametrize("learns", [False, True])
def test_inputs_may_overlap_on_some_calls_and_not_on_others(learns):
    def use(model, random):
        results, source = [], random(4, 3, 6, 6).requires_grad_(learns)
        for second in (slice(2, 4), slice(1, 3), slice(0, 2), slice(2, 4)):
            whole = source * 1
            results += [output := model(whole[:2], whole[second]), whole]
            output.square().sum().backward()
        return results, source.grad, gradients(model)

    assert_same_use(Function(lambda self, a, b: (a.mul_(2), self.layer(b + 1))[1], layer=nn.Conv2d(3, 4, 3)), use)


def test_vectors_that_overlap_only_on_a_later_call():
    def use(model, random):
        x, whole = random(2, 3, 5), random(6)
        return [model(x, whole[:3], whole[second]) for second in (slice(3, 6), slice(1, 4), slice(3, 6))], whole

    ran = assert_same_use(Function(lambda _, x, a, b: (a.add_(1), x * b[:, None])[1]), use)
    assert "shares its memory" in ran.fallbacks["graph"]
