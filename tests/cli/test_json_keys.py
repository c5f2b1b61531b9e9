"""The keys that docs/commands.md lists are those that the commands print: no more, and no fewer."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer
from nnunet_cases import PLAIN, write_case
from typer.testing import CliRunner

from fuseline import record
from fuseline.cli import application
from fuseline.concepts.curves import InterventionCurve
from fuseline.demo.run import Case, DemoResult, Reading
from fuseline.perf.built_in import BUILT_IN
from fuseline.tools import bench_files, stepping
from fuseline.tools.outcomes import Rounded
from fuseline.tools.report import RankReport, Traffic

MANUAL = (Path(__file__).parents[2] / "docs/commands.md").read_text("utf-8")
TABLES = {
    section.partition("\n")[0]: section.split("| Key | Value |")[1]
    for section in MANUAL.split("\n## ")
    if "| Key | Value |" in section
}
ONNX = """<ir_version: 10, opset_import: ["": 20]>
small (float[1, 1, 8, 8] x) => (float[1, 1, 7, 7] y) <float[1, 1, 2, 2] w = {1, 2, 3, 4}> {
    sums = Conv(x, w)
    y = Sin(sums)
}"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def paths_in(value, listed, path=""):
    """As the manual writes them. It says which keys are names, and at which values its description ends."""
    if path in listed:
        yield path
    elif isinstance(value, list) and value:
        for member in value:
            yield from paths_in(member, listed, path + "[]")
    elif isinstance(value, dict) and value:
        are_names = any(each.startswith(f"{path}.*") for each in listed)
        for key, member in value.items():
            yield from paths_in(member, listed, f"{path}.{'*' if are_names else key}".removeprefix("."))
    else:
        yield path


def assert_keys_as_listed(command, *arguments):
    first_cells = re.findall(r"^\| (.*?) \|", TABLES[command], re.MULTILINE)
    listed = set(re.findall(r"`(.+?)`", " ".join(first_cells)))
    result = CliRunner().invoke(application, [*command.split(), *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert set(paths_in(json.loads(result.stdout), listed)) == listed


def add_to_result(monkeypatch, module, name, **fields):
    """For the parts that are empty on some machines, or in a single process."""
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: replace(function(*arguments), **fields))


def commands_with_json(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_with_json(command, f"{name} ")
        elif any("--json" in each.opts for each in command.params):
            yield prefix + name


def test_each_command_that_prints_json_has_a_table_and_a_test():
    assert set(commands_with_json(typer.main.get_command(application))) == set(TABLES)
    assert [command for command in TABLES if f"test_{command.replace(' ', '_')}" not in globals()] == []


def test_segment(tmp_path):
    model, (scan,) = write_case(PLAIN, tmp_path)
    assert_keys_as_listed("segment", model, scan, "labels.nii.gz", "--no-mirror")


@pytest.mark.filterwarnings("ignore:.*reference implementation")
def test_bench(monkeypatch):
    import onnx.parser

    onnx.save(onnx.parser.parse_model(ONNX), "small.onnx")
    parts = {"bfloat16": {"openvino": Rounded(0.1, 0.01)}, "absent": {"openvino": "it is not installed"}}
    add_to_result(monkeypatch, bench_files, "bench_file", **parts)
    assert_keys_as_listed("bench", "small.onnx", "--peers", "onnxruntime", "--rounds", 1)


def test_explain(monkeypatch):
    Path("models.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Conv1d(2, 8, 3), nn.Softplus())"
    )
    add_to_result(monkeypatch, stepping, "explain_module", ranks=[RankReport(0, 0.1, 8, 8, [Traffic("sums", 1, 8)])])
    assert_keys_as_listed("explain", "models.py:build", "--input", "2,2,50", "--inference")


def test_calibrate(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    monkeypatch.setattr("fuseline.tools.calibrate.calibrate", lambda *_: BUILT_IN)
    assert_keys_as_listed("calibrate")


def test_record_inspect():
    model = torch.nn.BatchNorm1d(2)
    record.save("run.safetensors", model, torch.optim.Adam(model.parameters()), extra={"epoch": 3})
    assert_keys_as_listed("record inspect", "run.safetensors")


def test_record_convert():
    record.save("run.safetensors", torch.nn.Linear(2, 2))
    assert_keys_as_listed("record convert", "run.safetensors", "weights.pt")


def test_demo(monkeypatch):
    case = Case(0, True, 0.3, 0.8, "size", [Reading("size", "5-6 mm", 0.6, "8-10 mm", 0.5)])
    result = DemoResult(3000, 800, case, InterventionCurve("auc", {"random": [0.8, 0.9]}), {"fuseline": 0.1})
    monkeypatch.setattr("fuseline.demo.run.run_demo", lambda *_: result)
    assert_keys_as_listed("demo")
