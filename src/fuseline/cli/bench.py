"""`fuseline bench`"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import torch
import typer
from rich.table import Column, Table

from fuseline.cli.output import Device, DeviceOption, JsonFlag, ShapeOption, ThreadsOption, console
from fuseline.tools import bench as racing
from fuseline.tools.contenders import OURS, PEERS
from fuseline.tools.subjects import Subject, SubjectError, parse_shape
from fuseline.tools.workloads import WORKLOADS


class Mode(StrEnum):
    TRAINING = "training"
    INFERENCE = "inference"
    BOTH = "both"


def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(WORKLOADS)} (all by default), module:callable or file.py:callable."),
    ] = None,
    shape: ShapeOption = None,
    mode: Annotated[Mode, typer.Option(help="What to time.")] = Mode.BOTH,
    peers: Annotated[str, typer.Option(help="Whom to race against, with commas.")] = ",".join(PEERS),
    rounds: Annotated[int, typer.Option(min=1, help="Timed steps for each contender.")] = 11,
    threads: ThreadsOption = None,
    device: DeviceOption = Device.CPU,
    memory: Annotated[bool, typer.Option(help="Also measure peak memory and the first step, beside eager's.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Race Fuseline against PyTorch and other runtimes, on the workloads or on your own model."""
    rivals = [name.strip() for name in peers.split(",")]
    if unknown := [name for name in rivals if name not in PEERS]:
        raise typer.BadParameter(f"there is no peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    outcomes = []
    try:
        subjects = [
            Subject(name, None if shape is None else parse_shape(shape), device.value) for name in models or WORKLOADS
        ]
        for subject in subjects:
            with redirect_stdout(sys.stderr):
                subject.build()  # A misspelt name should not surface minutes into the run.
        for subject in subjects:
            for timed in (Mode.TRAINING, Mode.INFERENCE) if mode is Mode.BOTH else (mode,):
                heat = racing.Heat(subject, timed is Mode.TRAINING, threads or torch.get_num_threads())
                console(stderr=True).print(f"Compiling, checking and timing {subject.name}, {timed} ...")
                outcomes.append(racing.bench(heat, rivals, rounds, memory))
                if not as_json:
                    _show(outcomes[-1])
    except SubjectError as error:
        raise typer.BadParameter(str(error)) from error
    finally:
        if as_json and outcomes:
            rows = [asdict(o) | {"fastest_peer": o.fastest_peer, "speedup": o.speedup} for o in outcomes]
            print(json.dumps(rows, indent=2))
    if any(OURS in outcome.absent for outcome in outcomes):
        raise typer.Exit(1)


def _show(outcome: racing.Outcome) -> None:
    output = console()
    where = f"{outcome.threads} threads" if outcome.device == Device.CPU else outcome.device
    output.print(f"{outcome.model}, {outcome.mode}, {where}", style="bold")
    table = Table("", *(Column(name, justify="right") for name in ("Step", "Relative", "First step", "Peak memory")))
    for name, seconds in outcome.seconds.items():
        footprint = outcome.footprints.get(name)
        table.add_row(
            name,
            f"{seconds * 1e3:.1f} ms",
            f"{seconds / outcome.seconds[OURS]:.2f}×" if OURS in outcome.seconds else "",
            f"{footprint.first_step_seconds:.1f} s" if footprint else "",
            f"{footprint.peak_bytes / 1e6:.0f} MB" if footprint and footprint.peak_bytes is not None else "",
        )
    output.print(table)
    if outcome.speedup:
        output.print(f"Fuseline runs at {outcome.speedup:.2f}× the speed of the fastest peer, {outcome.fastest_peer}.")
    if outcome.warm_first_step_seconds:
        output.print(f"With its kernels in the cache, its first step takes {outcome.warm_first_step_seconds:.1f} s.")
    for name, reason in outcome.absent.items():
        output.print(f"Not timed: {name}, because {reason}")
    if outcome.fallbacks:
        output.print("Left to PyTorch: " + ", ".join(f"{name} ×{count}" for name, count in outcome.fallbacks.items()))
    output.print()
