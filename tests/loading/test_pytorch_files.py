"""Exported programs and TorchScript."""

import multiprocessing
import os

import numpy
import pytest
import torch
from onnx_support import assert_close, random
from support import HAS_TORCHSCRIPT, Function, Ran, needs_torchscript, randomized
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Correlate, Pack, Remap
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(3, 8, 3, 2, 1), nn.InstanceNorm3d(8, affine=True), nn.ReLU(inplace=True))
        self.up = nn.Sequential(nn.Conv3d(8, 2, 1), nn.BatchNorm3d(2), nn.Dropout())

    def forward(self, scan, shift):
        scan += shift
        features = self.down(scan)
        return self.up(functional.interpolate(features, scale_factor=2.0, mode="trilinear")), features.mean([2, 3, 4])


def save(kind, module, inputs, path):
    if kind == "exported":
        torch.export.save(torch.export.export(module, inputs), path := path.with_suffix(".pt2"))
    else:
        (torch.jit.script(module) if kind == "scripted" else torch.jit.trace(module, inputs, check_trace=False)).save(
            path
        )
    return path


@pytest.fixture(params=["exported", *["scripted", "traced"] * HAS_TORCHSCRIPT])
def saved(request, tmp_path):
    module = randomized(Network()).eval()
    return module, save(request.param, module, (torch.randn(1, 3, 8, 8, 8), torch.randn(1)), tmp_path / "m.pt")


def test_it_runs_frozen_in_our_kernels_at_any_size(saved):
    module, model = saved[0].double(), fuseline.load(saved[1], threads=1)
    assert [port.name for port in model.get_inputs()] == ["scan", "shift"] and len(model.get_outputs()) == 2
    for shape in ((1, 3, 8, 8, 8), (2, 3, 6, 10, 7)):
        inputs = random(*shape), random(1)
        expected = module(*(torch.tensor(x).double() for x in inputs))
        first = model(*inputs)
        with recording() as events:
            second = model.run(None, dict(zip(["scan", "shift"], inputs, strict=True)))
        for result, wanted in zip((*first, *second), expected * 2, strict=True):
            assert_close(result, wanted.float().detach().numpy())
        ran = Ran(events)
        assert len(ran.kernels(Correlate)) == 2 and ran.kernels(Remap) and not ran.kernels(Pack) and not ran.fallbacks
    assert fuseline.verify(model, *inputs) and fuseline.explain(model, *inputs).convolutions_in_kernels == 2
    with pytest.raises(RuntimeError, match="3 channels"):
        model(inputs[0][:, :2], inputs[1])
    with pytest.raises((TypeError, RuntimeError), match=r"float64|[Dd]ouble"):
        model(inputs[0].astype(float), inputs[1])


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_it_works_after_a_fork(saved):
    model, inputs = fuseline.load(saved[1]), (random(1, 3, 20, 20, 20), random(1))
    expected = model(*inputs)[0]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(model(*inputs)[0], expected), daemon=True
    )
    child.start()
    child.join(90)
    assert child.exitcode == 0


def test_a_truncated_file(saved):
    (path := saved[1]).write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated or damaged"):
        fuseline.load(path)


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if bool(x.sum() > 0) else -x


@needs_torchscript
def test_a_branch_on_the_data_stays_with_pytorch_with_one_warning(tmp_path):
    model, x = fuseline.load(save("scripted", Branching(), (), tmp_path / "m.pt")), numpy.ones((2, 3), "f")
    with pytest.warns(UserWarning, match="cannot trace") as caught:
        assert (model(x) == 2).all() and (model(-x) == 1).all()
    assert len(caught) == 1


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count = self.count + 1
        return x * self.count


@needs_torchscript
def test_a_state_goes_on_from_call_to_call(tmp_path):
    model = fuseline.load(save("scripted", Counting(), (), tmp_path / "m.pt"))
    with pytest.warns(UserWarning, match="keeps a state"):
        assert [model(numpy.ones(1, "f")).item() for _ in range(3)] == [1, 2, 3]


def test_a_dictionarys_keys_name_the_outputs(tmp_path):
    module, x = Function(lambda _, x: {"z": x + 1, "a": x * 2}), torch.ones(2, 3) * 5
    model = fuseline.load(save("exported", module, (x,), tmp_path / "m.pt"))
    assert [y[0, 0] for y in model.run(["a", "z"], {model.get_inputs()[0].name: x})] == [10, 6]
