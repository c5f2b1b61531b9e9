"""`fuseline demo`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from fuseline.cli.output import JsonFlag, console, track
from fuseline.demo import BATCH, EPOCHS
from fuseline.process import require_pytorch

if TYPE_CHECKING:
    from fuseline.concepts.curves import InterventionCurve
    from fuseline.demo.run import Case

RECORD = Path("fuseline-demo.safetensors")
CONTENDERS = {"fuseline": "Fuseline", "eager": "PyTorch", "channels-last": "PyTorch, channels-last"}


def demo(
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help=f"Passes over the training set: {EPOCHS}, or what a resumed run was to have."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and the batches.")] = 0,
    nodule: Annotated[int, typer.Option(min=0, help="Which held-out nodule to show.")] = 0,
    save: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help=f"The checkpoint to write after each epoch: {RECORD}, or the resumed one."),
    ] = None,
    resume: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A checkpoint to resume.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the intervention curve as SVG.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a concept model on lung-nodule shapes, correct its concepts, and time its step beside plain PyTorch's."""
    require_pytorch("fuseline demo")
    from fuseline.demo.nodules import CREDIT, load_nodules
    from fuseline.demo.run import Options, run_demo
    from fuseline.record import RecordError

    training, held_out = load_nodules()
    if nodule >= len(held_out):
        raise typer.BadParameter(f"the held-out nodules are 0 to {len(held_out) - 1}", param_hint="--nodule")
    for option, path in (("--save", save), ("--plot", plot)):
        if path and not path.parent.is_dir():
            raise typer.BadParameter(f"there is no folder {path.parent}", param_hint=option)
    options = Options(epochs, seed, nodule, save or resume or RECORD, resume)
    console(stderr=True).print(
        f"{CREDIT}\nThe first step generates the kernels, which takes some seconds.\n"
        f"Each epoch is saved; to go on from there, add --resume {options.save}"
    )
    try:
        result = run_demo(training, held_out, options, track)
        if plot:
            plot.write_text(result.curve.to_svg(), encoding="utf-8")
    except (RecordError, OSError) as error:
        raise typer.BadParameter(str(error)) from None
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    _show_case(result.case)
    _show_curve(result.curve, result.held_out_nodules)
    ours = result.step_seconds["fuseline"]
    table = Table(f"Training step of {BATCH}", *_numbers("Time", "Relative"))
    for name, seconds in result.step_seconds.items():
        table.add_row(CONTENDERS[name], f"{seconds * 1e3:.0f} ms", f"{seconds / ours:.1f}×")
    console().print(table)


def _show_case(case: "Case") -> None:
    table = Table("Concept", "From the shape", "Recorded", *_numbers("Risk if corrected"))
    for reading in case.readings:
        predicted = f"{reading.predicted} ({reading.probability:.0%})"
        table.add_row(reading.concept, predicted, reading.rated, f"{reading.risk_if_corrected:.0%}")
    console().print(
        f"Nodule {case.nodule} has a risk of {case.risk:.0%} from its shape, and of {case.risk_if_all_corrected:.0%} "
        f"with all concepts corrected. Its radiologist found it {'' if case.rated_suspicious else 'not '}suspicious. "
        f"The concept to ask about first is {case.ask_first}.",
        table,
    )


def _show_curve(curve: "InterventionCurve", nodules: int) -> None:
    table = Table(*_numbers("Concepts corrected", *(f"AUC, {policy} policy" for policy in curve.scores)))
    rows = list(zip(*curve.scores.values(), strict=True))
    for count, row in enumerate(rows):
        table.add_row(str(count), *(f"{auc:.3f}" for auc in row))
    console().print(
        f"Held-out AUC: {rows[0][0]:.3f} from the shape alone and {rows[-1][0]:.3f} with all concepts corrected, on "
        f"{nodules} outlines from unseen patients.",
        table,
    )


def _numbers(*titles: str) -> list[Column]:
    return [Column(title, justify="right") for title in titles]
