"""What this CPU is, found out without PyTorch or LLVM."""

import platform
from functools import cache

import numpy

from fuseline.perf.systems import SYSTEM, Linux
from fuseline.settings import read_settings

# Each with the name of the same set of extensions before NumPy 2.4, and since.
_X86 = {"avx512": {"AVX512_SKX", "X86_V4"}, "avx2": {"AVX2", "X86_V3"}}
_MODEST_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 32 << 20}


@cache
def vector_unit() -> str:
    """The name of a target. It is part of a profile's identity, so it must stay what PyTorch would say."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    if (chosen := read_settings().pytorch_capability) in (*_X86, "default"):
        return chosen if chosen in _X86 else "sse"
    return next((name for name, marks in _X86.items() if marks.intersection(_extensions())), "sse")


@cache
def description() -> dict[str, str]:
    """What the system says of the first core, under Linux's keys."""
    return SYSTEM.description()


def cache_sizes(found: dict[int, int]) -> tuple[int, int, int]:
    """Modest ones stand in where the system does not say."""
    level1, level2, level3 = (max(found.get(level) or size, 16 << 10) for level, size in _MODEST_CACHES.items())
    return level1, level2, level3


def identity_of(name: str, caches: tuple[int, int, int]) -> str:
    return f"{name}, {vector_unit()}, {'/'.join(str(size >> 10) for size in caches)} KB"


def nameless_identity() -> str:
    """What earlier releases wrote into profiles on ARM, Windows and macOS, where they knew less of the CPU."""
    return identity_of(platform.processor(), cache_sizes(SYSTEM.cache_bytes() if isinstance(SYSTEM, Linux) else {}))


def has_bfloat16() -> bool:
    """Instructions that multiply it, as far as Linux tells."""
    names = description().get("flags") or description().get("Features", "")
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(names.split())


def fingerprint() -> tuple[object, ...] | None:
    """All that LLVM's choice of instructions hangs on, where the system tells it."""
    found = [description().get(name) for name in ("vendor_id", "cpu family", "model", "flags")]
    # An emulator shows the real machine's description, but NumPy asks the CPU.
    return (*found, platform.machine(), *_extensions()) if all(found) else None


def _extensions() -> list[str]:
    extensions = numpy.show_config(mode="dicts").get("SIMD Extensions", {})
    return [*extensions.get("baseline", ()), *extensions.get("found", ())]
