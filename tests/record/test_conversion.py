import pytest
import safetensors.torch
import torch
from torch import nn

from fuseline import record
from fuseline.frontends.pytorch import torch_internals

pytestmark = pytest.mark.filterwarnings("ignore::fuseline.record.RecordWarning")

ENDINGS = [".safetensors", ".pt", ".mpk", ".json.gz", ".bpk"]


def build():
    layers = {"conv": nn.Conv2d(1, 2, 1), "norm": nn.BatchNorm2d(2), "fc": nn.Linear(2, 2), "last": nn.LayerNorm(2)}
    return nn.ModuleDict(layers | {"gru": nn.GRU(2, 2, bidirectional=True), "attention": nn.MultiheadAttention(2, 1)})


def load(path, model):
    (record.load if path.suffix in (".safetensors", ".pt") else record.burn.load)(path, model)
    return model


@pytest.mark.parametrize("first", ENDINGS)
@pytest.mark.parametrize("second", ENDINGS)
def test_any_format_converts_to_any_other_with_no_model(tmp_path, path, assert_identical, first, second):
    record.save(path, model := build())
    record.convert(path, tmp_path / f"first{first}")
    record.convert(tmp_path / f"first{first}", tmp_path / f"second{second}")
    assert_identical(load(tmp_path / f"second{second}", build()).state_dict(), model.state_dict())


def test_a_checkpoint_is_halved_in_place_and_keeps_all_its_parts(new_run, path, tmp_path):
    run = new_run(scheduler=torch.optim.lr_scheduler.LinearLR).train(2)
    for name, precision in ((path, record.PrecisionSettings), (tmp_path / "half", record.HalfPrecisionSettings)):
        record.save(name, **run.parts, extra=[torch.ones(2)], precision=precision)
    record.convert(path, path, precision=record.HalfPrecisionSettings)
    assert path.read_bytes() == (tmp_path / "half").read_bytes()


def test_plain_safetensors_is_a_state_dict(new_run, path, assert_identical):
    record.save(path, **(run := new_run().train(1)).parts)
    with pytest.warns(record.RecordWarning, match="leaves out: optimizer, rng"):
        record.convert(path, plain := path.with_stem("plain"), plain=True)
    assert_identical(safetensors.torch.load_file(plain), run.model.state_dict())


def test_an_optimizer_goes_to_burn_and_back(new_run, path, tmp_path):
    run, resumed = new_run().train(2), new_run(1, torch.optim.AdamW)
    record.save(path, **run.parts)
    record.convert(path, tmp_path / "m.bpk", optimizer_destination=tmp_path / "o.bpk")
    record.convert(tmp_path / "m.bpk", path, optimizer_source=tmp_path / "o.bpk")
    record.load(path, **resumed.parts)
    torch.testing.assert_close(
        resumed.snapshot()["optimizer"]["state"], run.snapshot()["optimizer"]["state"], rtol=0, atol=0
    )


def test_a_guess_is_warned_of_and_a_model_settles_it(path, tmp_path):
    record.save(path, model := nn.ModuleDict({"table": nn.Embedding(2, 2)}))
    with pytest.warns(record.RecordWarning, match="takes table for a Linear"):
        record.convert(path, tmp_path / "m.bpk")
    record.convert(path, tmp_path / "m.bpk", model=model)
    assert torch.equal(record.read(tmp_path / "m.bpk").tensors["table.weight"], model.table.weight)
    with pytest.warns(record.RecordWarning, match="and not an Embedding"):
        record.convert(tmp_path / "m.bpk", tmp_path / "m.pt")
    for hint in ({"model": model}, {"schema": {"table": "Embedding"}}):
        record.convert(tmp_path / "m.bpk", tmp_path / "m.pt", **hint)
        assert torch.equal(torch.load(tmp_path / "m.pt")["table.weight"], model.table.weight)


def test_a_model_names_the_tensors_of_bincode(tmp_path):
    record.burn.save(tmp_path / "m.bin", model := build())
    record.burn.save(tmp_path / "direct.bpk", model)
    record.convert(tmp_path / "m.bin", tmp_path / "m.bpk", model=build())
    assert (tmp_path / "m.bpk").read_bytes() == (tmp_path / "direct.bpk").read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.onnx", {}, "names no format"),
        ("out.pt", {"burn_version": "0.21"}, "not a file for Burn"),
        ("out.pt", {"plain": True}, "only .safetensors can be plain"),
        ("out.mpk", {"optimizer_destination": "o.mpk"}, "holds no optimizer"),
        ("out.mpk", {"optimizer_destination": "out.mpk"}, "the same file"),
    ],
)
def test_options_that_make_no_sense_are_refused(path, monkeypatch, name, options, message):
    monkeypatch.chdir(path.parent)
    record.save(path, nn.Linear(1, 1))
    with pytest.raises(record.RecordError, match=message):
        record.convert(path, name, **options)
    assert list(path.parent.iterdir()) == [path]


def test_global_tensors_are_refused_where_ranks_do_not_work_together(tmp_path, monkeypatch):
    source, destination, model = tmp_path / "model.bpk", tmp_path / "model.mpk", nn.Linear(2, 2)
    record.burn.save(source, model)
    monkeypatch.setattr(torch_internals, "is_global", lambda value: value is model.weight)
    for attempt in (
        lambda: record.burn.save(destination, model),
        lambda: record.burn.load(source, model),
        lambda: record.convert(source, destination, model=model),
        lambda: record.save(destination, extra=model.weight),
    ):
        with pytest.raises(record.RecordError, match="global tensor"):
            attempt()
    assert not destination.exists()
