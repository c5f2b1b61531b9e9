"""Races Fuseline against its peers, by the rules that docs/performance.md gives."""

import copy
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fuseline.perf.processor import has_bfloat16
from fuseline.tools.contenders import IN_BFLOAT16, INFERENCE, TRAINING, Contender, Forward
from fuseline.tools.coverage import fallbacks_in, share_outside_kernels
from fuseline.tools.names import EAGER, OURS, SubjectError
from fuseline.tools.outcomes import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Footprint,
    Outcome,
    excusing,
    in_bfloat16,
    in_own_process,
    resident_bytes,
    take_rounded,
)
from fuseline.tools.running import results_of
from fuseline.tools.stepping import timed_step
from fuseline.tools.subjects import Instance, Subject
from fuseline.tools.timing import clock, favour_peers, race
from fuseline.tools.verify import relative_error

FOOTPRINT_STEPS = 5
FURTHER_CHECKS = 3


@dataclass(frozen=True)
class Heat:
    subject: Subject
    training: bool
    threads: int


def bench(heat: Heat, peers: Sequence[str], rounds: int, footprints: bool) -> Outcome:
    outcome = in_own_process(_race, heat, peers, rounds)
    if not footprints or OURS not in outcome.seconds:
        return outcome
    with tempfile.TemporaryDirectory() as cache:
        cold, warm, eager = (in_own_process(_footprint, heat, name, cache) for name in (OURS, OURS, EAGER))
    return replace(outcome, footprints={OURS: cold, EAGER: eager}, warm_first_step_seconds=warm.first_step_seconds)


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
    contenders, eager = TRAINING if heat.training else INFERENCE, TRAINING[EAGER]

    def enter(contender: Contender, training: bool) -> _Entry:
        return _Entry(contender, copy.deepcopy(instance.model), instance, training)

    # Contenders draw different random numbers, so a model with dropout is checked in evaluation mode.
    try:
        checks_training = heat.training and torch.equal(*(enter(eager, True).results(seed)[0] for seed in (0, 1)))
        expected = enter(eager, checks_training).results()
    except Exception as error:
        shape = tuple(instance.x.shape)
        raise SubjectError(
            f"{heat.subject.name} fails in plain PyTorch on an input of shape {shape}: {error}"
        ) from error
    entries, absent, errors = {}, dict[str, str](), {}

    def admit(name: str, contender: Contender, judge: Callable[[_Entry], None]) -> None:
        with excusing(name, absent):
            entry = enter(contender, heat.training)
            judge(entry if checks_training == heat.training else enter(contender, checks_training))
            entry.step()
            entries[name] = entry

    def note_error(name: str, entry: _Entry) -> None:
        errors[name] = relative_error(entry.results()[0], expected[0])

    for name in (name for name in contenders if name == OURS or name in peers):
        admit(name, contenders[name], partial(_check, expected=expected, eager=partial(enter, eager, True)))
        if name in entries and name in IN_BFLOAT16 and instance.x.is_cpu and has_bfloat16():
            admit(in_bfloat16(name), IN_BFLOAT16[name], partial(note_error, name))
    seconds = race({name: entry.step for name, entry in entries.items()}, range(rounds)) if entries else {}
    rounded = take_rounded(seconds, errors)
    fallbacks, share = dict[str, int](), None
    if ours := entries.get(OURS):
        with torch.set_grad_enabled(heat.training):
            steps = [timed_step(ours.model, (instance.x,), {}) for _ in range(3)]
        fallbacks, share = fallbacks_in(steps[-1][1]), share_outside_kernels(steps)
    mode = "training" if heat.training else "inference"
    setting = heat.subject.name, mode, heat.subject.device, heat.threads
    return Outcome(*setting, seconds, absent, fallbacks, share, {}, bfloat16=rounded)


def _check(entry: _Entry, expected: list[Tensor], eager: Callable[[], _Entry]) -> None:
    """One ReLU that flips on rounding can move a DenseNet's whole gradient by 6%.

    A flip needs just these weights, and a fault shows with any. So gradients that differ are compared after a step too.
    """
    reference = None
    for _ in range(1 + FURTHER_CHECKS):
        if reference:
            reference.step()
            entry.model.load_state_dict(reference.model.state_dict())
            expected = reference.results()
        results = entry.results()
        if complaint := _complaint("outputs", results[0], expected[0], OUTPUT_TOLERANCE):
            break
        if not entry.training or not (
            complaint := _complaint("gradients", results[1], expected[1], GRADIENT_TOLERANCE)
        ):
            return
        reference = reference or eager()
    raise ValueError(complaint)


def _complaint(name: str, result: Tensor, wanted: Tensor, tolerance: float) -> str | None:
    difference, size = (result - wanted).norm(), wanted.norm()
    return None if difference <= tolerance * size else f"its {name} differ from eager's by {difference / size:.1e}"


def _footprint(heat: Heat, name: str, cache: str) -> Footprint:
    """Under the default allocator and without a calibrated profile, as a new user would meet it."""
    torch.set_num_threads(heat.threads)
    os.environ["FUSELINE_CACHE"] = os.environ["TRITON_CACHE_DIR"] = cache
    instance = heat.subject.build()
    entry = _Entry(INFERENCE[name], instance.model, instance, heat.training)
    idle = torch.cuda.memory_allocated() if instance.x.is_cuda else resident_bytes("VmRSS")
    start = clock()
    entry.step()
    first = clock() - start
    for _ in range(FOOTPRINT_STEPS - 1):
        entry.step()
    peak = torch.cuda.max_memory_allocated() if instance.x.is_cuda else resident_bytes("VmHWM")
    return Footprint(first, None if peak is None or idle is None else peak - idle)
