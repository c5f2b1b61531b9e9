"""Whole uses, in real processes, for a user whose name has a space and other alphabets, on a console without them."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy
import onnx
import pytest
import torch
from nnunet_cases import LABELS, PLAIN, write_model, write_scan
from onnx_support import assert_close, model_of, random
from torch import nn

from fuseline import record

NAME = "Zoë größe 日本"
SPELLED = NAME.encode("cp1252", "backslashreplace").decode("cp1252")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / NAME).mkdir()
    monkeypatch.chdir(folder)
    for name in ("TMPDIR", "FUSELINE_CACHE"):
        (folder / name).mkdir()
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    return folder


def python(*arguments, status=0):
    """Both streams, in one."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    finished = subprocess.run(command, stdout=pipe, stderr=subprocess.STDOUT, encoding="cp1252", timeout=900)
    assert finished.returncode == status, finished.stdout
    return finished.stdout


def test_a_scan_is_segmented(home):
    model, (scan,) = write_model(PLAIN, home), write_scan(PLAIN, home, NAME)
    output = python("-m", "fuseline", "segment", model, scan, labels := home / f"{NAME}.nii.gz", "--preview")
    assert SPELLED in output and (home / f"{NAME}.png").exists() and not any(Path("TMPDIR").iterdir())
    with numpy.load(LABELS) as stored:
        assert (numpy.asarray(nibabel.load(labels).dataobj) == stored["plain"]).mean() >= 0.999


def test_an_onnx_file_runs_on_our_own_threads_from_a_cold_and_a_warm_cache(home):
    x, weights = random(1, 8, 10, 11, 13), random(20, 8, 3, 3, 3)
    nodes = [onnx.helper.make_node("Conv", ["x", "w"], ["c"]), onnx.helper.make_node("Relu", ["c"], ["y"])]
    model = model_of(nodes, {"x": x}, {"w": weights})
    onnx.external_data_helper.set_external_data(stored := model.graph.initializer[0], f"{NAME}.data")
    Path(f"{NAME}.data").write_bytes(stored.raw_data)
    stored.ClearField("raw_data")
    (path := home / f"{NAME}.onnx").write_bytes(model.SerializeToString())
    numpy.save("x.npy", x)
    program = (
        "import sys, threading, numpy, fuseline\n"
        "numpy.save('y.npy', fuseline.load(sys.argv[1], threads=3).run(None, {'x': numpy.load('x.npy')})[0])\n"
        "print(threading.active_count(), *{'onnx', 'torch'} & set(sys.modules))"
    )
    expected = torch.conv3d(torch.tensor(x).double(), torch.tensor(weights).double()).relu().float().numpy()
    for printed in "3 onnx\n", "3\n":
        assert python("-c", program, path) == printed
        assert_close(numpy.load("y.npy"), expected)


def test_a_record_is_shown(home):
    record.save(path := home / f"{NAME}.safetensors", nn.ModuleDict({NAME: nn.Linear(2, 3)}))
    assert SPELLED in python("-m", "fuseline", "record", "inspect", path)


def test_a_program_is_run_and_its_network_named(home):
    (script := home / f"{NAME}.py").write_text(
        "import torch\n"
        "model = type('Größe日本', (torch.nn.Sequential,), {})(torch.nn.Conv3d(1, 4, 3), torch.nn.ReLU())\n"
        "model(torch.randn(1, 1, 6, 6, 6)).mean().backward()",
        "utf-8",
    )
    assert python("-m", "fuseline", "run", script) == "Fuseline compiled Größe\\u65e5\\u672c.\n"


def test_a_script_without_an_ending_gets_its_arguments_as_they_are():
    # On Windows, this is the status of a program that Ctrl-C has ended.
    status, arguments = 0xC000013A if sys.platform == "win32" else 3, ["*", "~", "%PATH%", "$PATH", NAME]
    Path("train").write_text(
        "import ctypes, json, os, sys\n"
        f"print(json.dumps(sys.argv[1:]), flush=True)\nos._exit(ctypes.c_int({status}).value)"
    )
    assert json.loads(python("-m", "fuseline", "run", "train", *arguments, status=status).splitlines()[0]) == arguments


def test_a_world_of_one_needs_no_hash_store():
    program = (
        "import torch\n"
        "from fuseline import record\n"
        "from fuseline.distributed import placement, sbp, to_global\n"
        "vars(torch.distributed).pop('HashStore', None)\n"
        "layer = to_global(torch.nn.Linear(2, 3), where := placement.all('cpu'), sbp.broadcast)\n"
        "layer(to_global(torch.ones(4, 2), where, sbp.split(0))).sum().backward()\n"
        "record.save('layer.safetensors', layer)\n"
        "print(layer.bias.grad.mean().item())"
    )
    assert python("-c", program).splitlines()[-1] == "4.0"
