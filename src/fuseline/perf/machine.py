"""What the planner needs to know about a CPU."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int
    """float32 numbers in a vector."""
    registers: int


TARGETS = {
    target.name: target
    for target in (Target("avx512", 16, 32), Target("avx2", 8, 16), Target("neon", 4, 32), Target("sse", 4, 16))
}


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int
    level1_bytes: int
    level2_bytes: int
    level3_bytes: int


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"there is no target {name!r}; choose one of {', '.join(TARGETS)}")
    return TARGETS[name]


@cache
def cache_bytes() -> tuple[int, int, int]:
    """The sizes of a core's data caches; modest ones where the system does not say."""
    sizes = {1: 32 << 10, 2: 512 << 10, 3: 32 << 20}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if (entry / "type").read_text().strip() != "Instruction":
                kibibytes = int((entry / "size").read_text().strip().removesuffix("K"))
                sizes[int((entry / "level").read_text())] = max(kibibytes, 16) << 10
        except (OSError, ValueError):
            continue
    return sizes[1], sizes[2], sizes[3]
