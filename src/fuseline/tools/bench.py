"""Races Fuseline against its peers, by the rules that docs/performance.md gives."""

import copy
import multiprocessing
import os
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from fuseline.ir.program import Fallback, Launch
from fuseline.runtime.runner import Event
from fuseline.tools.contenders import EAGER, INFERENCE, OURS, TRAINING, Contender, Forward
from fuseline.tools.explain import timed_step
from fuseline.tools.running import results_of
from fuseline.tools.subjects import Instance, Subject, SubjectError
from fuseline.tools.timing import clock, favour_peers, race

Result = TypeVar("Result")

# These only keep a wrong result out of the race. A few ReLUs that flip on rounding move a gradient by 1e-3,
# and by more in a deep network.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2
FOOTPRINT_STEPS = 5


@dataclass(frozen=True)
class Heat:
    subject: Subject
    training: bool
    threads: int


@dataclass(frozen=True)
class Footprint:
    first_step_seconds: float
    peak_bytes: int | None
    """Above the idle process. None where the system does not say."""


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

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS] if peer and OURS in self.seconds else None


def bench(heat: Heat, peers: Sequence[str], rounds: int, footprints: bool) -> Outcome:
    outcome = _in_own_process(_race, heat, peers, rounds)
    if not footprints or OURS not in outcome.seconds:
        return outcome
    with tempfile.TemporaryDirectory() as cache:
        cold, warm, eager = (_in_own_process(_footprint, heat, name, cache) for name in (OURS, OURS, EAGER))
    return replace(outcome, footprints={OURS: cold, EAGER: eager}, warm_first_step_seconds=warm.first_step_seconds)


def _in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    # Whatever the model prints goes to standard error, and leaves standard output to the results.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *arguments).result()


class _Entry:
    """One contender with its own copy of the model."""

    def __init__(self, contender: Contender, model: nn.Module, instance: Instance, training: bool) -> None:
        self.model, self.loss, self.training = model.train(training), instance.loss, training
        self.forward: Forward = contender(model, instance.x)
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True) if training else None

    def step(self) -> None:
        with torch.set_grad_enabled(self.training):
            if self.optimizer:
                self.optimizer.zero_grad()
                self.loss(self.forward()).backward()
                self.optimizer.step()
            else:
                self.forward()

    # cuDNN's default rounds a convolution's operands to ten bits, which would drown the check.
    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    def results(self, seed: int = 0) -> list[Tensor]:
        """All outputs as one vector, and in training all gradients as another."""
        torch.manual_seed(seed)
        self.model.zero_grad()
        with torch.set_grad_enabled(self.training):
            output = self.forward()
        groups = [results_of(output)]
        if not groups[0]:
            raise ValueError("it returns no floating-point tensor")
        if self.training:
            self.loss(output).backward()
            groups.append([torch.zeros_like(p) if p.grad is None else p.grad for p in self.model.parameters()])
        return [torch.cat([tensor.detach().double().flatten() for tensor in group]) for group in groups]


def _race(heat: Heat, peers: Sequence[str], rounds: int) -> Outcome:
    favour_peers()
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(heat.threads)
    instance = heat.subject.build()
    if heat.training and not any(parameter.requires_grad for parameter in instance.model.parameters()):
        raise SubjectError(f"{heat.subject.name} has no parameters to train; use --mode inference")
    contenders = TRAINING if heat.training else INFERENCE

    def enter(name: str, training: bool) -> _Entry:
        return _Entry(contenders[name], copy.deepcopy(instance.model), instance, training)

    # Contenders draw different random numbers, so a model with dropout is checked in evaluation mode.
    try:
        checks_training = heat.training and torch.equal(*(enter(EAGER, True).results(seed)[0] for seed in (0, 1)))
        expected = enter(EAGER, checks_training).results()
    except Exception as error:
        shape = tuple(instance.x.shape)
        raise SubjectError(
            f"{heat.subject.name} fails in plain PyTorch on an input of shape {shape}: {error}"
        ) from error
    entries, absent = {}, {}
    for name in (name for name in contenders if name == OURS or name in peers):
        try:
            entry = enter(name, heat.training)
            checked = entry if checks_training == heat.training else enter(name, checks_training)
            _check(checked.results(), expected)
            entry.step()
            entries[name] = entry
        except ModuleNotFoundError as error:
            absent[name] = f"{error.name} is not installed"
        except Exception as error:
            absent[name] = (str(error).strip().splitlines() or [type(error).__name__])[0]
    seconds = race({name: entry.step for name, entry in entries.items()}, range(rounds)) if entries else {}
    events, share = list[Event](), None
    if ours := entries.get(OURS):
        with torch.set_grad_enabled(heat.training):
            steps = [timed_step(ours.model, (instance.x,), {}) for _ in range(3)]
        events = steps[-1][1]
        share = statistics.median(
            1 - sum(e.seconds for e in step if isinstance(e.instruction, Launch)) / total for total, step in steps
        )
    fallbacks = Counter(e.instruction.operation.name for e in events if isinstance(e.instruction, Fallback))
    mode = "training" if heat.training else "inference"
    return Outcome(
        heat.subject.name, mode, heat.subject.device, heat.threads, seconds, absent, dict(fallbacks), share, {}
    )


def _check(results: list[Tensor], expected: list[Tensor]) -> None:
    limits = (("outputs", OUTPUT_TOLERANCE), ("gradients", GRADIENT_TOLERANCE))
    for (name, tolerance), result, wanted in zip(limits, results, expected, strict=False):
        if not (result - wanted).norm() <= tolerance * wanted.norm():
            raise ValueError(f"its {name} differ from eager's by {(result - wanted).norm() / wanted.norm():.1e}")


def _footprint(heat: Heat, name: str, cache: str) -> Footprint:
    """Under the default allocator and without a calibrated profile, as a new user would meet it."""
    torch.set_num_threads(heat.threads)
    os.environ["FUSELINE_CACHE"] = os.environ["TRITON_CACHE_DIR"] = cache
    instance = heat.subject.build()
    entry = _Entry(INFERENCE[name], instance.model, instance, heat.training)
    idle = torch.cuda.memory_allocated() if instance.x.is_cuda else _resident_bytes("VmRSS")
    start = clock()
    entry.step()
    first = clock() - start
    for _ in range(FOOTPRINT_STEPS - 1):
        entry.step()
    peak = torch.cuda.max_memory_allocated() if instance.x.is_cuda else _resident_bytes("VmHWM")
    return Footprint(first, None if peak is None or idle is None else peak - idle)


def _resident_bytes(field: str) -> int | None:
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) << 10 if found else None
