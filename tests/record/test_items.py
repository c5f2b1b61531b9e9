from dataclasses import asdict

import msgpack
import pytest
import torch
from torch import nn

from fuseline import record

pytestmark = pytest.mark.filterwarnings("error::fuseline.record.RecordWarning")


def norm_item(precision=record.FullPrecisionSettings, **options):
    norm = nn.BatchNorm1d(3, **options)
    norm(torch.randn(4, 3))
    return record.BatchNormRecord.from_module(norm).into_item(precision)


def adam_item(precision=record.FullPrecisionSettings, amsgrad=False):
    moments = torch.rand(2 + amsgrad, 2, 3)
    return record.AdamState(record.AdaptiveMomentumState(7, *moments)).into_item(precision)


@pytest.mark.parametrize("precision", [record.HalfPrecisionSettings, record.DoublePrecisionSettings])
def test_each_item_is_a_file_of_its_own_or_a_part_of_extra(path, assert_identical, precision):
    adam = adam_item(precision, amsgrad=True)
    items = [norm_item(precision, eps=0.5, momentum=None), norm_item(precision, affine=False), adam, adam.momentum]
    for item in items:
        item.save(path)
        assert_identical(asdict(type(item).load(path)), asdict(item))
    record.save(path, extra=items, precision=record.FullPrecisionSettings)
    loaded = record.load(path)
    assert list(map(type, loaded)) == list(map(type, items))
    assert_identical(list(map(asdict, loaded)), list(map(asdict, items)))


def test_a_loaded_item_or_record_does_not_depend_on_its_file(path):
    item = adam_item().momentum
    record.save(path, extra=[item, record.AdaptiveMomentumState.from_item(item)])
    loaded = record.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(torch.equal(each.moment_1, item.moment_1) for each in loaded)


@pytest.mark.parametrize(
    ("ending", "version"), [(".mpk", "0.11"), (".mpk.gz", None), (".json", "0.18"), (".bin", "0.13"), (".bin", None)]
)
def test_each_item_goes_through_a_file_of_burns(tmp_path, assert_identical, ending, version):
    norm, adam, path = norm_item(), adam_item(amsgrad=version is None), tmp_path / f"item{ending}"
    norm.num_batches_tracked = None
    for item in (norm, adam, adam.momentum):
        item.save(path, version=version)
        assert_identical(asdict(type(item).load(path)), asdict(item))


@pytest.mark.parametrize("ending", [".mpk", ".bpk"])
def test_a_batch_norms_item_is_what_burn_has_for_the_layer(tmp_path, ending):
    (item := norm_item(record.HalfPrecisionSettings)).save(path := tmp_path / f"norm{ending}")
    record.burn.load(path, norm := nn.BatchNorm1d(3))
    assert torch.equal(norm.running_var, item.running_var)
    record.burn.save(path, norm)
    assert torch.equal(record.BatchNormRecordItem.load(path).running_mean, item.running_mean)


def test_adams_item_is_one_state_out_of_a_file_that_burn_wrote(tmp_path, burn_files):
    files = (msgpack.unpackb(path.read_bytes()) for path in sorted(burn_files.rglob("*optim*.mpk")))
    whole = next(file for file in files if file["metadata"]["version"].startswith("0.18"))
    (state,) = next(iter(whole["item"].values()))["V1"].values()
    (path := tmp_path / "state.mpk").write_bytes(msgpack.packb(whole | {"item": state}))
    record.AdamStateItem.load(path).save(path, version="0.18")
    assert msgpack.unpackb(path.read_bytes())["item"] == state


def test_what_burn_has_no_place_for_is_told(tmp_path):
    with pytest.warns(record.RecordWarning, match="'epsilon': 0.5} are left out"):
        norm_item(eps=0.5).save(tmp_path / "norm.mpk")
    for item, name, version, message in [
        (norm_item(affine=False), "a.mpk", None, "all have gamma"),
        (adam_item(), "a.bpk", None, "write .mpk instead"),
        (adam_item(amsgrad=True), "a.mpk", "0.20", "no place for momentum.max_moment_2"),
        (adam_item(), "a.safetensors", "0.20", "leave out version="),
    ]:
        with pytest.raises(record.RecordError, match=message):
            item.save(tmp_path / name, version=version)
    assert [path.name for path in tmp_path.iterdir()] == ["norm.mpk"]


@pytest.mark.parametrize("name", ["item.safetensors", "item.mpk", "item.bin"])
def test_another_kind_of_item_is_refused(tmp_path, name):
    norm_item().save(tmp_path / name)
    with pytest.raises(record.RecordError, match=name):
        record.AdamStateItem.load(tmp_path / name)
