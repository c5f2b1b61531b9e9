import copy
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
from support import Function, assert_close
from torch import nn

import fuseline
from fuseline.codegen.cpu import jit
from fuseline.frontends.pytorch import driver
from fuseline.runtime import threads as pools
from fuseline.runtime.runner import recording

PROGRAM = """
import shutil, sys, torch, fuseline
from fuseline.codegen.cpu import generate
from fuseline.frontends.pytorch import piece
from fuseline.runtime.runner import recording
from fuseline.perf import schedule

assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "cl", "ld"]))
if sys.argv[1] == "warm":
    generate.generate = piece.Trace = schedule._search = None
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


@pytest.mark.without_kernels
@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("system", "path"),
    [
        ("linux", "torch/lib/libtorch_cpu.so"),
        ("darwin", "torch/lib/libtorch_cpu.dylib"),
        ("win32", "torch/lib/torch_cpu.dll"),
        ("linux", "lib/libtorch_cpu.so"),
        ("win32", "Library/bin/torch_cpu.dll"),
    ],
)
@pytest.mark.without_kernels
def test_pytorchs_library_is_found_in_each_layout(tmp_path, system, path):
    library = tmp_path / path
    library.parent.mkdir(parents=True)
    for neighbour in ("torch_cpu.lib", "libtorch.so", "libtorch_python.dylib"):
        library.with_name(neighbour).touch()
    with pytest.raises(FileNotFoundError, match=library.name):
        pools.find_library(tmp_path / "torch", tmp_path, system)
    library.touch()
    assert pools.find_library(tmp_path / "torch", tmp_path, system) == library


WITHOUT_LLVMLITE = """
import sys, warnings
sys.modules["llvmlite"] = None
import torch, fuseline

warnings.simplefilter("always", UserWarning)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), fuseline.nn.FusedBatchNorm2d(4))
x = torch.randn(2, 3, 8, 8)
expected = torch.relu(torch.nn.BatchNorm2d(4)(model[0](x)))
assert torch.equal(model(x), expected) and torch.equal(fuseline.compile(model)(x), expected)
fuseline.empty_cache()
"""


@pytest.mark.without_kernels
def test_without_llvmlite_everything_runs_on_pytorch_with_one_warning():
    result = subprocess.run([sys.executable, "-c", WITHOUT_LLVMLITE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("UserWarning") == 1 and "llvmlite cannot be imported" in result.stderr


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (jit.llvm, "check_jit_execution", OSError("cannot allocate executable memory")),
        (jit.llvm, "create_new_module_pass_manager", AttributeError("this llvmlite has no such function")),
        (pools, "find_library", FileNotFoundError("no library")),
        (pools.ctypes.CDLL, "__getitem__", AttributeError("undefined symbol: torch_parallel_for")),
    ],
    ids=["memory", "llvmlite", "library", "symbol"],
)
@pytest.mark.without_kernels
def test_where_kernels_cannot_start_everything_runs_on_pytorch_with_one_warning(monkeypatch, owner, name, error):
    jit.start()
    monkeypatch.setattr("fuseline.runtime.kernels.remembered", lambda _, build: build())
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=error))
    monkeypatch.setattr(driver, "_llvm_warning", threading.Lock())
    for module, once in ((driver, "_why_no_llvm"), (pools, "pytorch_threads")):
        monkeypatch.setattr(module, once, cache(getattr(module, once).__wrapped__))
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), fuseline.nn.FusedBatchNorm2d(4)), torch.randn(2, 3, 8, 8)
    expected = torch.relu(nn.BatchNorm2d(4)(model[0](x)))
    with pytest.warns(UserWarning, match=str(error)) as warned, recording() as events:
        for network in (model, fuseline.compile(copy.deepcopy(model)), torch.compile(model, backend="fuseline")):
            result = network(x)
            assert torch.equal(result, expected)
            result.sum().backward()
    assert not events and [w.category for w in warned].count(UserWarning) == 1
