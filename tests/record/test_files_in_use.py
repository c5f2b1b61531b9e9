"""Windows does not replace a file that is open or mapped. On Linux, these tests are held to the same rule."""

import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from fuseline import record
from fuseline.record import conversion


@pytest.fixture(autouse=True)
def _rule_of_windows(monkeypatch):
    def replace(source, target, replace=Path.replace):
        process = psutil.Process()
        if str(target) in {each.path for each in (*process.open_files(), *process.memory_maps())}:
            raise PermissionError(f"{target} is in use")
        return replace(source, target)

    if sys.platform == "linux":
        monkeypatch.setattr(Path, "replace", replace)
        monkeypatch.setattr(conversion, "CAN_REPLACE_OPEN_FILES", False)


@pytest.mark.parametrize("plain", [False, True])
def test_a_file_is_converted_in_place(plain, path):
    record.save(path, layer := nn.Linear(4, 8))
    for precision in None, record.HalfPrecisionSettings:
        record.convert(path, path.parent / ".." / path.parent.name / path.name, precision=precision, plain=plain)
    record.load(path, loaded := nn.Linear(4, 8))
    assert torch.equal(loaded.weight, layer.weight.half().float())


def test_a_run_is_resumed_and_saved_under_the_same_name(new_run, path):
    record.save(path, **new_run().train(1).parts)
    record.load(path, **(run := new_run(1)).parts)
    record.save(path, **run.train(1).parts)
    record.load(path, **(resumed := new_run(2)).parts)
    resumed.assert_is(run.snapshot())


def test_neither_a_reading_nor_a_failed_or_partial_load_keeps_the_file(path):
    record.save(path, nn.Linear(4, 8))
    contents = record.read(path)
    with pytest.raises(record.RecordError):
        record.load(path, nn.Linear(4, 9))
    with pytest.warns(record.RecordWarning):
        record.load(path, other := nn.Linear(4, 9), strict=False)
    record.save(path, other)
    assert len(contents.tensors) == 2
    record.load(path, nn.Linear(4, 9))
