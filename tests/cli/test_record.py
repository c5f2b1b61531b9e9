import argparse
import json
import math
import shlex
import sys

import numpy
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from fuseline import record
from fuseline.cli import application


@pytest.fixture(autouse=True)
def _checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = nn.ModuleDict({"fc": nn.Linear(2, 3), "table": nn.Embedding(2, 2)})
    optimizer = torch.optim.Adam(model.parameters())
    model.fc(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[model.fc.bias]["exp_avg_sq"][:2] = 0
    model.fc.weight.data[0] = torch.tensor([math.nan, math.inf])
    record.save("run.safetensors", model, optimizer, extra={"epoch": 3, "best": math.inf})


def run(command):
    return CliRunner().invoke(application, ["record", *shlex.split(command)])


def test_inspect_shows_the_tree_and_its_health():
    lines = [" ".join(line.split()) for line in run("inspect run.safetensors").stdout.splitlines()]
    assert lines[0].startswith("fuseline 1: 10 tensors")
    assert lines[2:6] == ["model", "fc", "weight float32 3×2 24 bytes 1 NaN, 1 infinite", "bias float32 3 12 bytes"]
    assert {"extra.epoch = 3", "optimizer.groups.0.lr = 0.001", "Health: 1 NaN, 1 infinite, 2 underflowed"} <= set(
        lines
    )


def test_inspect_gives_strict_json():
    report = json.loads(run("inspect run.safetensors --json").stdout, parse_constant=pytest.fail)
    facts = {"dtype": "float32", "shape": [3], "bytes": 12, "id": None, "nan": 0, "infinite": 0, "underflowed": 2}
    assert report["tensors"]["optimizer.fc.bias.exp_avg_sq"] == facts
    assert (report["scalars"]["optimizer.fc.bias.step"], report["extra"]) == (1, {"epoch": 3, "best": "inf"})


def test_convert_passes_its_options_on(tmp_path):
    source = "from torch import nn\nprint('noise')\n"
    source += "def build():\n    return nn.ModuleDict({'fc': nn.Linear(2, 3), 'table': nn.Embedding(2, 2)})"
    (tmp_path / "network.py").write_text(source)
    options = "--precision half --burn-version 0.18 --optimizer-destination o.mpk --model network.py:build --json"
    result = run(f"convert run.safetensors m.mpk {options}")
    report, contents = json.loads(result.stdout), record.read("m.mpk")
    assert list(report["written"]) == ["m.mpk", "o.mpk"] and "leaves out: rng, extra" in report["warnings"][0]
    assert (contents.version, contents.tensors["fc.weight"].dtype) == ("0.18.0", torch.float16)
    assert "Warning: " in result.stderr and "takes table" not in result.stderr

    assert "Wrote back.safetensors" in run("convert m.mpk back.safetensors --optimizer-source o.mpk").stdout
    assert record.read("back.safetensors").scalars["optimizer.fc.bias.step"] == 1
    assert run("convert m.mpk plain.safetensors --plain").exit_code == 0
    assert record.read("plain.safetensors").format == "safetensors"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("inspect absent", "No such file"),
        ("inspect .", "directory"),
        ("inspect run.safetensors --schema absent.json", "No such file"),
        ("convert run.safetensors m.mpk --burn-version 0.9", "name one from"),
        ("convert run.safetensors m.mpk --model absent.py:build", "there is no file"),
    ],
)
def test_errors_are_messages(command, message):
    result = run(command)
    assert (result.exit_code, result.stdout) == (1, "") and message in result.stderr


def test_a_training_scripts_checkpoint_is_shown_and_converted():
    optimizer = torch.optim.Adam((model := nn.Linear(1, 1)).parameters(), 0.5)
    rest = {"best": numpy.float32(0.25), "args": argparse.Namespace(seed=numpy.int64(3), layer=nn.ReLU)}
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **rest}, "script.pt")
    shown = run("inspect script.pt --json")
    assert json.loads(shown.stdout)["scalars"].items() >= {"best": 0.25, "args.seed": 3}.items()
    assert "args.layer (a pickled" in shown.stderr
    assert run("convert script.pt script.safetensors").exit_code == 0
    converted = json.loads(run("inspect script.safetensors --json").stdout)
    assert converted["extra"] == {"best": 0.25, "args": {"seed": 3, "layer": None}}
    assert converted["scalars"]["optimizer.groups.0.lr"] == 0.5


def test_names_stay_text():
    name = "[red]\x1b]0;title\x07\x9b2J\u202e\r:smile:"
    torch.save({name: torch.tensor([1e9]), name + "note": name}, "odd.pt")
    shown = run("inspect odd.pt").output
    refused = run("convert odd.pt half.pt --precision half").output
    for output in (shown, refused):
        assert all(line.isprintable() for line in output.split("\n")) and r"[red]\x1b]0;title" in output
