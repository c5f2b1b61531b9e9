import math

import pytest
import torch
from torch import nn

from fuseline import record

HALVES = [record.HalfPrecisionSettings, record.BFloat16PrecisionSettings]


@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_halves_the_file(new_run, tmp_path, precision):
    run = new_run(width=1024).train(1)
    record.save(tmp_path / "full", **run.parts)
    record.save(tmp_path / "half", **run.parts, precision=precision)
    assert (tmp_path / "half").stat().st_size <= 0.55 * (tmp_path / "full").stat().st_size


@pytest.mark.parametrize("scale", [1, 1e-4, 1e-7])
@pytest.mark.parametrize("next_scale", [1, 0])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam])
def test_the_next_update_is_within_two_percent(path, scale, next_scale, kind):
    def update(layer, optimizer, gradient):
        # From zero, so that the update is not lost in the rounding of the weight.
        nn.init.zeros_(layer.weight)
        layer.weight.grad = gradient
        optimizer.step()
        return layer.weight.detach().clone()

    layers = [nn.Linear(64, 64, bias=False) for _ in range(2)]
    exact, resumed = ((layer, kind(layer.parameters())) for layer in layers)
    for _ in range(10):
        update(*exact, scale * torch.randn(64, 64))
    record.save(path, *exact, precision=record.HalfPrecisionSettings)
    record.load(path, *resumed)
    gradient = next_scale * scale * torch.randn(64, 64)
    expected = update(*exact, gradient)
    assert (update(*resumed, gradient) - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_counters_and_statistics_stay_exact(new_run, path, precision, kind):
    run, resumed = new_run(optimizer=kind).train(1), new_run(1, kind)
    run.model[1].running_var.copy_(torch.tensor([1e5, 1e-8, 1.2345678, 1]))
    run.model[1].num_batches_tracked.fill_(70001)
    run.optimizer.state[run.model[0].weight]["step"].fill_(70001)
    record.save(path, **run.parts, precision=precision)
    record.load(path, **resumed.parts)
    assert torch.equal(resumed.model[1].running_var, run.model[1].running_var)
    assert resumed.model[1].num_batches_tracked == resumed.optimizer.state[resumed.model[0].weight]["step"] == 70001


def layer_of(*values):
    return nn.ParameterDict({"weight": torch.tensor(values)})


def test_a_cast_that_overflows_is_refused_and_the_old_file_kept(path):
    record.save(path, layer_of(65519.0, -math.inf, math.nan), precision=record.HalfPrecisionSettings)
    with pytest.raises(record.RecordError, match=r"model.weight reaches 6.55e\+04, beyond float16"):
        record.save(path, layer_of(-65520.0, math.inf, math.nan), precision=record.HalfPrecisionSettings)
    assert record.read(path).tensors["model.weight"][:2].tolist() == [65504, -math.inf]


def test_a_load_that_would_overflow_is_refused(path):
    record.save(path, layer_of(1e6))
    with pytest.raises(record.RecordError, match=r"weight reaches 1e\+06, beyond float16"):
        record.load(path, narrow := layer_of(1.0).half())
    assert narrow.weight.item() == 1


def test_a_count_that_would_wrap_is_refused(path):
    counter = nn.Module()
    counter.register_buffer("count", torch.tensor(2**31))
    record.save(path, counter)
    counter.count = torch.tensor(0, dtype=torch.int32)
    with pytest.raises(record.RecordError, match="count spans 2147483648 to 2147483648, beyond int32"):
        record.load(path, counter)


def test_a_tensor_wholly_below_the_range_keeps_its_dtype(path):
    record.save(path, layer := layer_of(1e-6, -1e-9), precision=record.HalfPrecisionSettings)
    assert torch.equal(record.read(path).tensors["model.weight"], layer.weight)
