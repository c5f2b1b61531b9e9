"""Which vector instructions this CPU has. The answer is part of a profile's identity, so it must stay PyTorch's."""

import platform
from functools import cache

import numpy

from fuseline.settings import read_settings

# Each with the name of the same set of extensions before NumPy 2.4, and since.
_X86 = {"avx512": {"AVX512_SKX", "X86_V4"}, "avx2": {"AVX2", "X86_V3"}}


@cache
def vector_unit() -> str:
    """The name of a target."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    if (chosen := read_settings().pytorch_capability) in (*_X86, "default"):
        return chosen if chosen in _X86 else "sse"
    extensions = numpy.show_config(mode="dicts").get("SIMD Extensions", {})
    present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return next((name for name, marks in _X86.items() if marks & present), "sse")
