"""`fuseline demo`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Column, Table

from fuseline.cli.output import JsonFlag, console, track
from fuseline.demo.nodules import CREDIT, load_nodules
from fuseline.demo.training import BATCH, run_demo


def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training set.")] = 2,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and the batches.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Train a 3D network on lung-nodule shapes, and time its step beside plain PyTorch's."""
    console(stderr=True).print(f"{CREDIT}\nThe first step generates the kernels, which takes some seconds.")
    result = run_demo(*load_nodules(), epochs, seed, track)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    ours = result.step_seconds["Fuseline"]
    table = Table(f"Training step of {BATCH}", Column("Time", justify="right"), Column("Relative", justify="right"))
    for name, seconds in result.step_seconds.items():
        table.add_row(name, f"{seconds * 1e3:.0f} ms", f"{seconds / ours:.1f}×")
    console().print(f"Held-out AUC: {result.auc:.3f} on {result.held_out_nodules} outlines from unseen patients", table)
