"""What the planner needs to know about a machine, and how it finds out about this CPU."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fuseline import process
from fuseline.ir.dtypes import FLOAT32, DType
from fuseline.ir.terms import FIELD_DTYPES
from fuseline.perf.built_in import BUILT_IN, Profile
from fuseline.perf.processor import cache_sizes, description, identity_of, vector_unit
from fuseline.perf.profile import load_profile
from fuseline.perf.systems import SYSTEM
from fuseline.settings import read_settings

CPU = "cpu"


class Target(NamedTuple):
    name: str
    lanes: int
    """float32 numbers in a vector. A GPU has none, and takes eight as the bits in a word of a mask."""
    registers: int

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """Those of the models that it takes."""
        return FIELD_DTYPES if self.is_gpu else (FLOAT32,)

    @property
    def stores_float16(self) -> bool:
        """Without instructions for the conversion, LLVM would call a library that we do not link."""
        return self.name != "sse"


TARGETS = {
    target.name: target
    for target in (Target("avx512", 16, 32), Target("avx2", 8, 16), Target("neon", 4, 32), Target("sse", 4, 16))
}


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int
    """On a GPU, its multiprocessors."""
    level1_bytes: int
    level2_bytes: int
    level3_bytes: int
    profile: Profile = BUILT_IN
    device: str = CPU
    """Where the tensors are, as PyTorch spells it."""


def current_machine(threads: int | None = None) -> Machine:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ValueError(f"threads is {threads!r}; give a whole number from 1 up, or None for the default")
    settings = read_settings()
    target = target_named(settings.target) if settings.target else host_target()
    profile = load_profile(settings.profile_path, identity())
    return Machine(target, threads or default_threads(), *cache_bytes(), profile)


@cache
def host_target() -> Target:
    """Code for any target runs on any CPU of the same architecture, so a wrong guess only costs speed."""
    return TARGETS[vector_unit()]


def default_threads() -> int:
    """PyTorch's number in a process that has it. Otherwise one for each core that this process may use.

    A container's quota holds unless OMP_NUM_THREADS is set: PyTorch counts all of the host's cores.
    """
    torch = process.pytorch()
    count = int(torch.get_num_threads()) if torch else read_settings().threads or _cores(os.getpid())
    quota = process.cpu_quota()
    return quota if quota and quota < count and not read_settings().threads else count


@cache
def _cores(_process: int) -> int:
    """A forked child may have been given others."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or 1
    # Two threads on one core would share its vector units and halve its caches.
    lists = [Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") for n in os.sched_getaffinity(0)]
    return len({siblings.read_text() if siblings.exists() else siblings for siblings in lists})


@cache
def identity() -> str:
    """Tells one kind of machine from another, since a home folder may be shared between several."""
    return identity_of(description().get("model name") or platform.processor(), cache_bytes())


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]


@cache
def cache_bytes() -> tuple[int, int, int]:
    """The sizes of a core's data caches."""
    return cache_sizes(SYSTEM.cache_bytes())
