import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.without_kernels, pytest.mark.usefixtures("triton")]

LAYOUTS = ("contiguous_format", "channels_last_3d")


def assemble(cases, cache):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "FUSELINE_TARGET": "sm_90"}
    script = Path(__file__).with_name("assemble.py")
    compiled = json.loads(subprocess.check_output([sys.executable, script, *cases], env=os.environ | settings))
    assert list(compiled) == cases
    for case, kernels in compiled.items():
        assert kernels and all(kernel["spills"] == kernel["atomics"] == 0 for kernel in kernels), case
    return compiled


@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_kernels_neither_spill_nor_move_less_than_16_bytes_at_a_time(target, tmp_path):
    kinds = ("float32 batch", "float16 batch", "bfloat16 group")
    cases = [f"{target} {kind} {layout} 8x32x96x96x96" for kind in kinds for layout in LAYOUTS]
    for case, kernels in assemble(cases, tmp_path).items():
        assert sum(kernel["fields_read"] + kernel["fields_written"] for kernel in kernels) == 10, case
        for kernel in (kernel for kernel in kernels if kernel["fields_read"]):
            # A thread has eight numbers of each field.
            each = 2 if "float32" in case else 1
            assert kernel["wide_loads"] >= each * kernel["fields_read"], (case, kernel)
            assert kernel["wide_stores"] >= each * kernel["fields_written"], (case, kernel)
            # In the other layout, each task loads its one channel's scale and shift as single numbers.
            assert "contiguous" in case or not kernel["narrow_loads"], (case, kernel)


@pytest.mark.slow
def test_awkward_shapes_compile_too(tmp_path):
    shapes = ("batch 1x1x1x1x17", "batch 33x7x1x1x1", "group 3x40x5x1x19", "batch 64x2048x1x7x7")
    assemble([f"sm_90 float32 {shape.replace(' ', f' {layout} ')}" for shape in shapes for layout in LAYOUTS], tmp_path)
