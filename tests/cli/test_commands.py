import json
import re
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fuseline
from fuseline.cli import application
from fuseline.concepts.curves import InterventionCurve
from fuseline.demo.run import Case, DemoResult, Options, Reading
from fuseline.perf.machine import current_machine

MODELS = """
import torch
from torch import nn

def small():
    print("This must not end up in the JSON.")
    return nn.Sequential(nn.Conv1d(2, 8, 3), nn.BatchNorm1d(8), nn.Dropout(), nn.Softplus())

def number():
    return 3

class Unfair(nn.Conv1d):
    def __init__(self):
        super().__init__(2, 2, 1)

    def forward(self, x):
        return super().forward(x) + torch.compiler.is_compiling()
"""


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(command):
    return CliRunner().invoke(application, command.split())


@pytest.mark.slow
def test_bench_races_a_users_model_and_prints_json():
    result = run(
        "bench my_models.py:small --input 2,2,50 --mode training --peers eager,channels-last --rounds 2 --json"
    )
    assert result.exit_code == 0, result.output
    (outcome,) = json.loads(result.stdout)
    assert outcome["speedup"] == outcome["seconds"]["eager"] / outcome["seconds"]["fuseline"]
    assert outcome["absent"] == {"channels-last": "there is no such format for 3 axes"}
    assert outcome["fallbacks"]["aten.softplus"] == 1
    assert list(outcome["footprints"]) == ["fuseline", "eager"] and outcome["warm_first_step_seconds"] > 0


def test_bench_does_not_time_a_wrong_result():
    result = run("bench my_models:Unfair --input 2,2,50 --mode inference --peers eager --rounds 1")
    assert result.exit_code == 1
    assert "Not timed: fuseline, because its outputs differ from eager's" in result.stdout
    assert re.search(r"eager\W+[\d.]+ ms", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet", "no workload 'resnet'; choose from resnet3d"),
        ("my_models.py:small", "needs an input shape"),
        ("my_models.py:small --input 2x2", "'2x2' is not a shape"),
        ("absent.py:small --input 2,2", "no file 'absent.py'"),
        ("absent:small --input 2,2", "absent could not be imported"),
        ("my_models.py:large --input 2,2", "no function or class 'large'"),
        ("my_models.py:number --input 2,2", "returned int"),
        (
            "my_models.py:small --input 2,3,50 --mode inference",
            "fails in plain PyTorch on an input of shape (2, 3, 50)",
        ),
        ("resnet3d --peers tvm", "no peer 'tvm'"),
    ],
)
def test_bench_names_bad_input(arguments, message):
    result = run(f"bench {arguments}")
    assert result.exit_code == 2
    assert message in " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", result.output).split())


def test_demo_shows_the_credit_a_nodule_the_scores_and_the_times(monkeypatch, tmp_path):
    case = Case(7, True, 0.31, 0.82, "size", [Reading("size", "5-6 mm", 0.6, "8-10 mm", 0.55)])
    curve = InterventionCurve("auc", {"random": [0.8765, 0.9312]})
    outcome, asked = DemoResult(3000, 800, case, curve, {"fuseline": 0.1, "eager": 0.25}), []
    monkeypatch.setattr("fuseline.demo.run.run_demo", lambda *given: asked.append(given[2]) or outcome)
    printed = " ".join(run("demo --plot curve.svg").output.split())
    expected = [
        "CC BY 3.0",
        "Not for clinical use",
        "risk of 31%",
        "5-6 mm (60%)",
        "55%",
        "AUC: 0.876",
        "0.931",
        "2.5×",
    ]
    assert [text for text in expected if text not in printed] == []
    assert "<polyline" in (tmp_path / "curve.svg").read_text()
    (tmp_path / "old").touch()
    assert json.loads(run("demo --json --resume old --nodule 7").stdout)["curve"]["scores"] == curve.scores
    assert asked == [Options(save=Path("fuseline-demo.safetensors")), Options(None, 0, 7, Path("old"), Path("old"))]


@pytest.mark.parametrize("options", ["--nodule 9999", "--resume absent", "--resume my_models.py", "--save absent/x"])
def test_demo_refuses_bad_options_before_it_trains(options, tmp_path):
    result = run(f"demo {options}")
    assert result.exit_code == 2 and "Epoch" not in result.output
    assert (tmp_path / "my_models.py").read_text() == MODELS


def test_explain_prints_a_table_or_json_and_writes_a_page(tmp_path):
    table = run("explain my_models.py:small --input 2,2,50 --html report.html")
    assert table.exit_code == 0, table.output
    assert "aten.softplus" in table.stdout and "Roofline" in (tmp_path / "report.html").read_text()
    report = json.loads(run("explain my_models.py:small --input 2,2,50 --inference --json").stdout)
    assert not report["training"] and "0 convolution" in [kernel["name"] for kernel in report["kernels"]]
    assert run("explain my_models.py:small --input 2,3,50").exit_code == 2
    assert run("explain resnet3d --html absent/report.html").exit_code == 2


def test_calibrate_stores_a_profile_that_is_then_used(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE", str(tmp_path))
    result = run("calibrate --seconds 1 --json")
    assert result.exit_code == 0, result.output
    stored = json.loads(result.stdout)
    assert fuseline.perf.model_of("norm").model_accuracy == stored["scores"]["norm"]["model_accuracy"]
    assert current_machine().profile.unit_seconds._asdict() == stored["unit_seconds"]
