import copy

import pytest
import torch
from torch import distributed, nn

from fuseline import record
from fuseline.distributed import placement, sbp, to_global, to_local


def build():
    first = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    return nn.Sequential(first, nn.Linear(7, 3)).double()


def made_global(model):
    """A stage with a split weight on all ranks, and one on the last rank alone."""
    everywhere = placement.all("cpu")
    to_global(model[0], everywhere, sbp.broadcast)
    to_global(model[0], sbp=lambda tensor: sbp.split(0) if tensor.dim() == 2 else sbp.broadcast)
    to_global(model[1], placement("cpu", everywhere.ranks[-1:]), sbp.broadcast)
    return model


def train(model, optimizer, seeds):
    for seed in seeds:
        x = torch.randn(9, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        if type(model[1].weight) is nn.Parameter:
            model(x).sin().sum().backward()
        else:
            x = to_global(to_global(x, placement.all("cpu"), sbp.broadcast), sbp=sbp.split(0))
            model[1](to_global(model[0](x), placement.of(model[1].weight), sbp.broadcast)).sin().sum().backward()
        optimizer.step()


def adam(model):
    # The bias before the norm has only rounding errors for a gradient, which a small epsilon would blow up.
    return torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3)


def saving(path, initial):
    model = build()
    model.load_state_dict(initial)
    train(made_global(model), optimizer := adam(model), [1, 2])
    torch.manual_seed(distributed.get_rank())
    record.save(path, model, optimizer, extra=model[0][0].state_dict())
    assert path.exists()
    return torch.rand(1).item()


def resuming(path, is_global=True):
    model = made_global(build()) if is_global else build()
    extra = record.load(path, model, optimizer := adam(model))
    drawn = torch.rand(1).item()
    train(model, optimizer, [3, 4])
    assert extra["weight"].shape == (7, 5)
    state = model.state_dict()
    return to_local(to_global(state, placement.all("cpu"), sbp.broadcast)) if is_global else state, drawn


@pytest.mark.parametrize(("savers", "loaders"), [(3, 3), (3, 2), (2, 4), (4, 1)])
def test_a_record_saved_by_some_ranks_resumes_on_others(on_ranks, tmp_path, savers, loaders):
    reference, path = build(), tmp_path / "run.safetensors"
    drawn = on_ranks(savers, saving, path, copy.deepcopy(reference.state_dict()))
    train(reference, adam(reference), [1, 2, 3, 4])
    results = on_ranks(loaders, resuming, path) if loaders > 1 else [resuming(path, is_global=False)]
    for rank, (state, number) in enumerate(results):
        torch.testing.assert_close(dict(state), dict(reference.state_dict()), rtol=1e-9, atol=1e-9)
        assert number == drawn[rank % savers]


def failing(folder):
    model, rank = made_global(build()), distributed.get_rank()
    before = copy.deepcopy(to_local(model.state_dict()))
    with pytest.raises((OSError, record.RecordError), match="taken"):
        record.save(folder / "taken" / "run.safetensors", model)
    with pytest.raises((OSError, record.RecordError), match="missing"):
        record.load(folder / ("0.safetensors", "missing")[rank], model)
    with pytest.raises(record.RecordError, match="ranks 0 and 1 see different files"):
        record.load(folder / f"{rank}.safetensors", model)
    with pytest.raises(record.RecordError, match="misshapen"):
        record.load(folder / "other.safetensors", model)
    torch.testing.assert_close(to_local(model.state_dict()), before, rtol=0, atol=0)


def test_what_fails_on_one_rank_fails_on_all_and_changes_nothing(on_ranks, tmp_path):
    (tmp_path / "taken").touch()
    for name in "01":
        record.save(tmp_path / f"{name}.safetensors", build())
    other = build()
    other[1] = nn.Linear(7, 4)
    record.save(tmp_path / "other.safetensors", other)
    on_ranks(2, failing, tmp_path)
