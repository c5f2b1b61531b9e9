import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from support import Function, assert_close
from torch import nn

import fuseline

PROGRAM = """
import shutil, sys, torch, fuseline
from fuseline.compiler.cpu import launch
from fuseline.compiler.runner import recording

assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "cl", "ld"]))
if sys.argv[1] == "warm":
    launch.compile_object = None
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv3d(3, 8, 3), torch.nn.BatchNorm3d(8), torch.nn.ReLU())
x = torch.randn(2, 3, 8, 8, 8)
expected = model(x)
with recording() as events:
    result = fuseline.compile(model)(x)
    result.square().sum().backward()
assert any(type(getattr(event.instruction, "kernel", None)).__name__ == "CorrelateGradient" for event in events)
torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
print(result.tolist(), model[0].weight.grad.tolist())
"""


def test_training_needs_no_compiler_on_the_path_and_a_warm_cache_gives_the_same_bits(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    environment |= {"PATH": str(tmp_path), "FUSELINE_CACHE": str(tmp_path / "cache")}
    cold, warm = (
        subprocess.run([sys.executable, "-c", PROGRAM, state], env=environment, capture_output=True, text=True)
        for state in ("cold", "warm")
    )
    assert (cold.returncode, warm.returncode) == (0, 0), cold.stderr + warm.stderr
    assert cold.stdout == warm.stdout


def test_every_run_gives_the_same_bits():
    model = fuseline.compile(nn.Sequential(nn.Conv3d(8, 16, 3), nn.BatchNorm3d(16), nn.ReLU(), nn.Conv3d(16, 4, 3)))
    x = torch.randn(3, 8, 20, 20, 20)
    first, *others = (torch.autograd.grad(model(x).square().sum(), model.parameters()) for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_kernels_flush_denormals_and_restore_the_callers_mode():
    x = torch.full((2, 16, 1000), 1e-30)
    assert not fuseline.compile(Function(lambda _, x: x * 1e-10))(x).any()
    assert (x * 1e-10).all()


def test_several_python_threads_share_a_model():
    model = nn.Conv3d(8, 16, 3)
    reference = copy.deepcopy(model).double()
    inputs = torch.randn(12, 2, 8, 16, 16, 16)
    fuseline.compile(model)(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        for x, result in zip(inputs, threads.map(model, inputs), strict=True):
            assert_close(result, reference(x.double()))
