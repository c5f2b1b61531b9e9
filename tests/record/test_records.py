import pytest
import torch
from torch import nn

from fuseline import record
from fuseline.nn import FusedBatchNorm2d


class WideWeights(record.HalfPrecisionSettings):
    weights = torch.float64


@pytest.mark.parametrize("layer", [nn.BatchNorm2d, FusedBatchNorm2d])
@pytest.mark.parametrize(
    ("precision", "weights", "statistics"),
    [
        (record.FullPrecisionSettings, torch.float32, torch.float32),
        (record.HalfPrecisionSettings, torch.float16, torch.float32),
        (record.BFloat16PrecisionSettings(), torch.bfloat16, torch.float32),
        (record.DoublePrecisionSettings, torch.float64, torch.float64),
        (WideWeights, torch.float64, torch.float32),
    ],
)
def test_a_batch_norm_goes_through_its_item(layer, precision, weights, statistics):
    norm, other = layer(2, eps=1e-3, momentum=0.3), layer(2)
    nn.init.normal_(norm.weight)
    norm.running_var.copy_(torch.tensor([1e5, 1e-8]))
    norm.num_batches_tracked.fill_(2**40 + 1)
    item = record.BatchNormRecord.from_module(norm).into_item(precision)
    assert isinstance(item, record.BatchNormRecordItem)
    assert (item.gamma.dtype, item.beta.dtype, item.running_var.dtype) == (weights, weights, statistics)

    record.BatchNormRecord.from_item(item, "cpu").load_into(other)
    assert torch.equal(other.weight, norm.weight.to(weights).float())
    assert torch.equal(other.running_var, norm.running_var)
    assert (other.eps, other.momentum, other.num_batches_tracked) == (1e-3, 0.3, 2**40 + 1)


def test_an_item_is_a_snapshot_and_comes_back_widened_on_the_device():
    norm = nn.BatchNorm1d(2)
    item = record.BatchNormRecord.from_module(norm).into_item(record.HalfPrecisionSettings)
    norm(torch.randn(4, 2))
    assert item.running_mean.tolist() == [0, 0]
    gamma = record.BatchNormRecord.from_item(item, "meta").gamma
    assert (gamma.device.type, gamma.dtype) == ("meta", torch.float32)


def test_a_record_refuses_another_layer():
    norm = record.BatchNormRecord.from_module(nn.BatchNorm1d(2, eps=0.5))
    with pytest.raises(record.RecordError, match=r"weight \[2\].*weight \[3\]"):
        norm.load_into(other := nn.BatchNorm1d(3))
    assert other.eps == 1e-5
    with pytest.raises(TypeError, match="Linear is not a batch norm"):
        record.BatchNormRecord.from_module(nn.Linear(1, 1))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_state_converts_to_and_from_pytorch(new_run, assert_identical, kind, amsgrad):
    run = new_run(optimizer=lambda parameters: kind(parameters, amsgrad=amsgrad)).train(3)
    live = run.optimizer.state[run.model[0].weight]
    state = record.AdamState.from_torch(live)
    assert (state.momentum.time, state.momentum.max_moment_2 is not None) == (3, amsgrad)
    item = state.into_item(record.FullPrecisionSettings)
    assert isinstance(item, record.AdamStateItem)
    assert_identical(record.AdamState.from_item(item, "cpu").to_torch(), live)

    clone = state.clone()
    run.train(1)
    assert torch.equal(clone.momentum.moment_1, item.momentum.moment_1)
    assert not torch.equal(state.momentum.moment_1, item.momentum.moment_1)


def test_a_count_beyond_float32_stays_exact():
    state = record.AdamState(record.AdaptiveMomentumState(2**24 + 1, torch.ones(1), torch.ones(1)))
    again = record.AdamState.from_item(state.into_item(record.BFloat16PrecisionSettings))
    assert again.to_torch()["step"].item() == 2**24 + 1


def test_bad_arguments_are_named():
    state = record.BatchNormRecord.from_module(nn.BatchNorm1d(2))
    with pytest.raises(TypeError, match="the precision is 'half'"):
        state.into_item("half")
    with pytest.raises(TypeError, match=r"weights are torch\.int8"):
        state.into_item(type("Bytes", (record.PrecisionSettings,), {"weights": torch.int8}))
    with pytest.raises(TypeError, match="takes a AdamStateItem"):
        record.AdamState.from_item(state)
    with pytest.raises(record.RecordError, match="momentum_buffer is not Adam's"):
        record.AdamState.from_torch({"momentum_buffer": torch.ones(1)})
