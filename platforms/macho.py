"""A pytest plugin for the emulated ARM Linux: kernels are compiled, loaded and run as Apple's Mach-O objects."""

import llvmlite.binding as llvm
import pytest
import torch

from fuseline.codegen.cpu import jit

MACH_O = bytes.fromhex("cffaedfe")


@pytest.fixture(autouse=True, scope="session")
def _as_on_macos():
    formats, load = set(), jit.Executable
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
        patch.setattr(jit, "Executable", lambda code: formats.add(code[:4]) or load(code))
        # PyTorch's wheel for macOS has no oneDNN.
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        yield
    assert formats == {MACH_O}
