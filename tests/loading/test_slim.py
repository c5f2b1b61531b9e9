"""Fuseline without PyTorch."""

import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from onnx.helper import make_node as node
from onnx_support import model_of, random

from fuseline.tools import contenders, names, workloads

ROOT = Path(__file__).parents[2]
PROGRAM = """
import importlib.util, numpy, fuseline
assert importlib.util.find_spec("torch") is None and "site-packages" in fuseline.__file__
x = numpy.random.default_rng(0).standard_normal((2, 3, 20, 9, 11), "f")
result = fuseline.verify(fuseline.load("m.onnx"), x)
assert result.passed and result.convolutions_in_kernels == 1
assert fuseline.perf.model_of("norm").execution_time_fn((2, 3, 4), (3,)) > 0
fuseline.empty_cache()
for name in ("compile", "predict", "nn", "record", "concepts", "distributed"):
    try:
        getattr(fuseline, name)
    except ImportError as error:
        print(error)
"""


@pytest.mark.parametrize("program", ["import fuseline", "from fuseline.cli import main; main()"])
def test_neither_the_import_nor_the_help_brings_pytorch_or_llvm(program):
    watch = "import atexit, sys; atexit.register(lambda: print({'torch', 'llvmlite', 'onnx'} & set(sys.modules)))\n"
    assert subprocess.check_output([sys.executable, "-c", watch + program, "--help"], text=True).endswith("set()\n")


def test_the_help_names_what_there_is():
    assert tuple(workloads.WORKLOADS) == names.WORKLOAD_NAMES
    assert tuple(contenders.INFERENCE) == (names.OURS, *names.PEERS)


def test_the_two_packages_differ_in_pytorch_alone():
    full, slim = (tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (ROOT, ROOT / "slim"))
    assert slim["dependencies"] == [name for name in full["dependencies"] if not name.startswith("torch")]
    assert all(slim[key] == full[key] for key in ("requires-python", "license", "scripts", "entry-points"))


def test_the_slim_wheel_runs_an_onnx_file(tmp_path):
    def run(*command, check=True):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not check or finished.returncode == 0, finished.stderr
        return finished

    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    run(scripts / "pip", "wheel", "--no-deps", ROOT / "slim")
    run(scripts / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *tmp_path.glob("*.whl"))
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Relu", ["c"], ["y"])]
    model = model_of(nodes, {"x": random(1, 3, 9, 9, 9)}, {"w": random(8, 3, 3, 3, 3)})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    lines = run(scripts / "python", "-c", PROGRAM).stdout.splitlines()
    assert len(lines) == 6 and all(
        line.endswith("needs PyTorch, which is not installed; run: pip install torch") for line in lines
    )
    assert json.loads(run(scripts / "fuseline", "explain", "m.onnx", "--json", "--html", "m.html").stdout)["kernels"]
    (outcome,) = json.loads(
        run(scripts / "fuseline", "bench", "m.onnx", "--rounds", "1", "--no-memory", "--json").stdout
    )
    assert outcome["seconds"]["fuseline"] > 0 and outcome["absent"]["onnxruntime"] == "onnxruntime is not installed"
    for command in (["demo"], ["bench", "unet3d"], ["record", "inspect", "m.onnx"]):
        refused = run(scripts / "fuseline", *command, check=False)
        assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "needs PyTorch" in refused.stderr
