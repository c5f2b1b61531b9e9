"""`fuseline bench`"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Column, Table

from fuseline.cli.output import Device, DeviceOption, JsonFlag, ShapeOption, ThreadsOption, console
from fuseline.process import require_pytorch
from fuseline.tools.names import OURS, PEERS, WORKLOAD_NAMES, SubjectError, is_model_file, parse_shape
from fuseline.tools.outcomes import Outcome


class Mode(StrEnum):
    TRAINING = "training"
    INFERENCE = "inference"
    BOTH = "both"


def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(WORKLOAD_NAMES)} (all by default), a model's file, "
            "module:callable or file.py:callable."
        ),
    ] = None,
    shape: ShapeOption = None,
    mode: Annotated[Mode, typer.Option(help="What to time.")] = Mode.BOTH,
    peers: Annotated[str, typer.Option(help="What to race against, separated by commas.")] = ",".join(PEERS),
    rounds: Annotated[int, typer.Option(min=1, help="Timed steps for each contender.")] = 11,
    threads: ThreadsOption = None,
    device: DeviceOption = Device.CPU,
    memory: Annotated[bool, typer.Option(help="Also measure peak memory and the first step, beside eager's.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Race Fuseline against PyTorch and other runtimes, on the built-in networks or on your own."""
    rivals = [name.strip() for name in peers.split(",")]
    if unknown := [name for name in rivals if name not in PEERS]:
        raise typer.BadParameter(f"there is no peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    outcomes = []
    try:
        shapes = list(map(parse_shape, shape or ()))
        # A misspelt name should not surface minutes into the run.
        races = [
            race
            for name in models or WORKLOAD_NAMES
            for race in (_file_races if is_model_file(name) else _module_races)(name, shapes, mode, threads, device)
        ]
        for title, run in races:
            console(stderr=True).print(f"Compiling, checking and timing {title}. This can take minutes.")
            outcomes.append(run(rivals, rounds, memory))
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


Races = list[tuple[str, Callable[[list[str], int, bool], Outcome]]]
"""Each has a title, and takes the peers, the rounds and whether to measure memory."""


def _file_races(path: str, shapes: list[tuple[int, ...]], mode: Mode, threads: int | None, device: Device) -> Races:
    from fuseline.tools.bench_files import FileHeat, bench_file

    if not Path(path).is_file():
        raise SubjectError(f"there is no file {path!r}; give its path from {Path.cwd()}")
    if mode is Mode.TRAINING or device is not Device.CPU:
        raise SubjectError("a model's file is for inference on the CPU; leave out --mode and --device")
    return [(path, partial(bench_file, FileHeat(path, shapes, threads)))]


def _module_races(name: str, shapes: list[tuple[int, ...]], mode: Mode, threads: int | None, device: Device) -> Races:
    require_pytorch(f"{name}, which is no model's file,")
    import torch

    from fuseline.tools.bench import Heat, bench
    from fuseline.tools.subjects import Subject

    subject = Subject(name, shapes[-1] if shapes else None, device.value)
    with redirect_stdout(sys.stderr):
        subject.build()
    return [
        (f"{name}, {timed}", partial(bench, Heat(subject, timed is Mode.TRAINING, threads or torch.get_num_threads())))
        for timed in ((Mode.TRAINING, Mode.INFERENCE) if mode is Mode.BOTH else (mode,))
    ]


def _show(outcome: Outcome) -> None:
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
    if outcome.footprints and len(outcome.footprints) < len(outcome.seconds):
        output.print(f"The first step and the memory are measured only for {' and '.join(outcome.footprints)}.")
    if outcome.speedup:
        output.print(f"Fuseline runs at {outcome.speedup:.2f}× the speed of the fastest peer, {outcome.fastest_peer}.")
    for name, rounded in outcome.bfloat16.items():
        output.print(f"In bfloat16, {name} takes {rounded.seconds * 1e3:.1f} ms, with an error of {rounded.error:.1e}.")
    if outcome.warm_first_step_seconds:
        output.print(f"With its kernels in the cache, its first step takes {outcome.warm_first_step_seconds:.1f} s.")
    for name, reason in outcome.absent.items():
        output.print(f"Not timed: {name}, because {reason}")
    if outcome.fallbacks:
        output.print("Fallbacks: " + ", ".join(f"{name} ×{count}" for name, count in outcome.fallbacks.items()))
    output.print()
