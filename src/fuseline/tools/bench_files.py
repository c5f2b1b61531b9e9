"""Races a model file: ONNX against the other runtimes, and PyTorch's formats against PyTorch."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy

from fuseline.frontends.loaded import LoadedModel
from fuseline.frontends.onnx.model import OnnxModel
from fuseline.loading import load
from fuseline.perf.processor import has_bfloat16
from fuseline.runtime.arrays import Array
from fuseline.tools.coverage import fallbacks_in, share_outside_kernels
from fuseline.tools.explain import timed_call
from fuseline.tools.loaded import random_inputs
from fuseline.tools.names import EAGER, OURS, SubjectError
from fuseline.tools.outcomes import (
    OUTPUT_TOLERANCE,
    Footprint,
    Outcome,
    excusing,
    in_bfloat16,
    in_own_process,
    resident_bytes,
    take_rounded,
)
from fuseline.tools.runtimes import RUNTIMES, RUNTIMES_IN_BFLOAT16
from fuseline.tools.timing import clock, favour_peers, race
from fuseline.tools.verify import relative_error


@dataclass(frozen=True)
class FileHeat:
    path: str
    shapes: Sequence[Sequence[int]]
    threads: int | None

    def open(self) -> tuple[LoadedModel, list[Array]]:
        model = load(self.path, self.threads)
        return model, random_inputs(model, self.shapes)


def bench_file(heat: FileHeat, peers: Sequence[str], rounds: int, footprints: bool) -> Outcome:
    try:
        outcome = in_own_process(_race, heat, peers, rounds)
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise SubjectError(str(error)) from error
    if not footprints or OURS not in outcome.seconds:
        return outcome
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_own_process(_footprint, heat, cache) for _ in range(2))
    return replace(outcome, footprints={OURS: cold}, warm_first_step_seconds=warm.first_step_seconds)


def _race(heat: FileHeat, peers: Sequence[str], rounds: int) -> Outcome:
    model, arrays = heat.open()
    favour_peers()
    threads, ours = model.options().machine.threads, model.compute(arrays)
    starts: dict[str, Callable[[], Any]] = {EAGER: lambda: partial(model.compute_plainly, wide=False)}
    if isinstance(model, OnnxModel):
        starts = {name: partial(start, heat.path, threads) for name, start in RUNTIMES.items()}
    entries, absent, errors = {OURS: partial(model.compute, arrays)}, dict[str, str](), {}

    def admit(name: str, start: Callable[[], Any]) -> float | None:
        """How far its outputs are from ours."""
        with excusing(name, absent):
            pairs = list(zip(ours, (run := partial(start(), arrays))(), strict=True))
            entries[name] = run
            # A class that is chosen from nearly equal scores may differ.
            return max((relative_error(*pair) for pair in pairs if numpy.asarray(pair[1]).dtype.kind == "f"), default=0)
        return None

    for name in (name for name in starts if name in peers):
        if (worst := admit(name, starts[name])) and worst > OUTPUT_TOLERANCE:
            entries.pop(OURS, None)
            absent[OURS] = f"its outputs differ from {name}'s by {worst:.1e}"
        if name in entries and name in RUNTIMES_IN_BFLOAT16 and has_bfloat16():
            start = partial(RUNTIMES_IN_BFLOAT16[name], heat.path, threads)
            if (difference := admit(in_bfloat16(name), start)) is not None:
                errors[name] = difference
    seconds, calls = race(entries, range(rounds)), [timed_call(model, arrays) for _ in range(3)]
    rounded = take_rounded(seconds, errors)
    fallbacks, share = fallbacks_in(calls[-1][1]), share_outside_kernels(calls)
    return Outcome(heat.path, "inference", "cpu", threads, seconds, absent, fallbacks, share, {}, bfloat16=rounded)


def _footprint(heat: FileHeat, cache: str) -> Footprint:
    """Reading the file counts towards the first step."""
    os.environ["FUSELINE_CACHE"] = cache
    idle, start = resident_bytes("VmRSS"), clock()
    model, arrays = heat.open()
    model.compute(arrays)
    first, peak = clock() - start, resident_bytes("VmHWM")
    return Footprint(first, None if peak is None or idle is None else peak - idle)
