"""What a race gives, and what all races have in common."""

import multiprocessing
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fuseline.tools.names import OURS

Result = TypeVar("Result")

# These only keep a wrong result out of the race. A few ReLUs that flip on rounding move a gradient by 1e-3 or more.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class Footprint:
    first_step_seconds: float
    peak_bytes: int | None
    """Above the idle process. None where the system does not say."""


@dataclass(frozen=True)
class Rounded:
    """A peer that computes in bfloat16."""

    seconds: float
    error: float
    """Of its outputs, relative to those in float32."""


@dataclass(frozen=True)
class Outcome:
    model: str
    mode: str
    device: str
    threads: int
    seconds: dict[str, float]
    absent: dict[str, str]
    """Contenders that were not timed, and why."""
    fallbacks: dict[str, int]
    """How often one step calls each of PyTorch's operators from our programs."""
    share_outside: float | None
    """Of our forward and backward pass, the share of the time that is not spent in our kernels."""
    footprints: dict[str, Footprint]
    warm_first_step_seconds: float | None = None
    """Ours, in a new process that finds its kernels in the cache."""
    bfloat16: dict[str, Rounded] = field(default_factory=dict)
    """Where the CPU has it. These are shown, but are no rivals: they give other results."""

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS] if peer and OURS in self.seconds else None


def in_bfloat16(name: str) -> str:
    return f"{name} in bfloat16"


def take_rounded(seconds: dict[str, float], errors: dict[str, float]) -> dict[str, Rounded]:
    """Moves the times of those peers that have an error out of a race's results."""
    return {name: Rounded(seconds.pop(in_bfloat16(name)), error) for name, error in errors.items()}


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    # Whatever the model prints goes to standard error, and leaves standard output to the results.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def excusing(name: str, absent: dict[str, str]) -> Iterator[None]:
    """If a contender fails, this notes why it is absent, and the race goes on."""
    try:
        yield
    except ModuleNotFoundError as error:
        absent[name] = f"{error.name} is not installed"
    except Exception as error:
        absent[name] = (str(error).strip().splitlines() or [type(error).__name__])[0]


def resident_bytes(name: str) -> int | None:
    status = Path("/proc/self/status")
    found = re.search(rf"{name}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) << 10 if found else None
