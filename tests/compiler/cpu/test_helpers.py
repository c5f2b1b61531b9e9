import subprocess
import sys
from unittest import mock

import pytest

from fuseline.codegen.cpu import helpers, jit

pytestmark = pytest.mark.without_kernels
TEXTS = [f"define i32 @{jit.ENTRY}() {{ ret i32 {number} }}" for number in range(2 * helpers.KERNELS_PER_HELPER)]


def assemble_all(texts=TEXTS):
    return helpers.map_with_helpers(lambda text: helpers.assemble(text, jit.host()), texts, threads=2)


@pytest.fixture
def expected():
    return [jit.compile_object(text, jit.host()) for text in TEXTS]


@pytest.fixture
def started(monkeypatch):
    def start(*arguments, **keywords):
        processes.append(process := popen(*arguments, **keywords))
        return process

    monkeypatch.setattr(helpers, "MOST_HELPERS", 2)
    processes, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", start)
    yield processes
    assert all(process.returncode is not None for process in processes)


def test_helpers_make_the_same_code_and_end(expected, started, monkeypatch):
    monkeypatch.setattr(jit, "compile_object", mock.Mock(side_effect=AssertionError("no helper did it")))
    assert assemble_all() == expected and len(started) == 2


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys, "executable", "/no/such/python"),
        (sys, "executable", None),
        (sys, "frozen", True),
        (helpers, "_PROGRAM", "pass"),
        (helpers, "_PROGRAM", "print('?')"),
    ],
)
def test_without_helpers_this_process_does_the_work(expected, started, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert assemble_all() == expected and bool(started) == (owner is helpers)


def test_a_fault_in_the_text_raises_llvms_own_error(started):
    with pytest.raises(RuntimeError, match="LLVM IR parsing error"):
        assemble_all([*TEXTS, "nonsense"])
