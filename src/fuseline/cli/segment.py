"""`fuseline segment`."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from fuseline import progress
from fuseline.cli.output import JsonFlag, ThreadsOption, console
from fuseline.settings import read_rank
from fuseline.terminal import printable

if TYPE_CHECKING:
    from fuseline.scans.batch import Outcome


def segment(
    model: Annotated[Path, typer.Argument(help="An nnU-Net v2 folder, with plans.json and fold_0.")],
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A scan, a DICOM folder, or a folder of either.")],
    output: Annotated[Path, typer.Argument(help="A .nii.gz, .nii, .nrrd or .mha file, or a folder.")],
    folds: Annotated[
        list[str] | None,
        typer.Option("--folds", "-f", help="The folds to average, as in 0,1 or all; by default, each."),
    ] = None,
    mirror: Annotated[bool, typer.Option(help="Average over flips, which takes up to 8 times as long.")] = True,
    step: Annotated[float, typer.Option(help="The distance between windows, as a share of the patch.")] = 0.5,
    checkpoint: Annotated[str, typer.Option(help="The file to read in each fold.")] = "checkpoint_final.pth",
    postprocess: Annotated[bool, typer.Option(help="Apply the model's postprocessing, if it has any.")] = True,
    previous_stage: Annotated[Path | None, typer.Option(help="A cascade's first model, if not beside MODEL.")] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write probabilities, as .npz.")] = False,
    preview: Annotated[bool, typer.Option("--preview", help="Also draw three planes, as .png.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace whatever is in a result's place.")] = False,
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Segment scans with a trained nnU-Net, without PyTorch, and print each label's volume."""
    from fuseline.scans import batch, names
    from fuseline.scans.nnunet.pipeline import counted, read_pipeline

    chosen = [fold for each in folds for fold in each.replace(",", " ").split()] if folds else None
    try:
        with warnings.catch_warnings(record=True) as caught:
            pipeline = read_pipeline(model, chosen, mirror, step, checkpoint, postprocess, previous_stage, threads)
        tasks, is_alone = (
            batch.list_tasks(pipeline, source, output, probabilities, preview),
            batch.is_one_scan(source, output),
        )
        rank, ranks = (0, 1) if is_alone else read_rank()
        left_out = [] if is_alone else names.passed_over(source, [task.case for task in tasks], output)
    except batch.SCAN_ERRORS as error:
        _tell(f"Error: {error}")
        raise typer.Exit(2) from None
    for warning in caught:
        _tell(f"Warning: {warning.message}")
    if left_out:
        _tell(
            f"Warning: not segmented: {', '.join(left_out)}. A scan is a file that ends in {', '.join(names.ENDINGS)}, "
            "or a folder that holds one DICOM series itself."
        )
    count = len(tasks[mine := slice(rank, None, ranks)])
    share = f"Rank {rank} of {ranks} takes {count} of " if ranks > 1 else ""
    _tell(f"{share}{counted(len(tasks), 'scan')}: {pipeline}")
    outcomes = _follow(
        batch.run_tasks(tasks, mine, overwrite or (is_alone and batch.replaces_named(tasks[0], output))), count, as_json
    )
    if as_json:
        print(json.dumps({"scans": list(map(_as_json, outcomes))}, indent=2), flush=True)
    if (failed := [each.task.case.name for each in outcomes if each.error is not None]) and not is_alone:
        _tell(f"{len(failed)} of {counted(count, 'scan')} failed: {', '.join(failed)}")
    if ranks > 1:
        batch.leave_ranks(bool(failed))
    if failed:
        raise typer.Exit(1)


def _follow(outcomes: Iterable["Outcome"], count: int, quiet: bool) -> list["Outcome"]:
    seen = []
    for outcome in outcomes:
        seen.append(outcome)
        line = {
            "failed": f"Error: {outcome.error}",
            "skipped": f"{outcome.task.output} is already done",
            "segmented": f"wrote {outcome.task.output} in {progress.duration(outcome.seconds)}",
        }[outcome.status]
        if (times := [each.seconds for each in seen if each.status == "segmented"]) and len(seen) < count:
            line += f"; about {progress.duration(sum(times) / len(times) * (count - len(seen)))} left"
        _tell(f"[{len(seen)}/{count}] {outcome.task.case.name}: {line}")
        if outcome.volumes is not None and not quiet:
            table = Table(printable(outcome.task.case.name), box=None, pad_edge=False)
            table.columns[0].overflow = "fold"
            table.add_column("ml", justify="right")
            for name, millilitres in outcome.volumes.items():
                table.add_row(printable(name), f"{millilitres:,.3f}")
            console().print(table)
    return seen


def _as_json(outcome: "Outcome") -> dict[str, Any]:
    return {
        "name": outcome.task.case.name,
        "inputs": list(map(str, outcome.task.case.paths)),
        "output": str(outcome.task.output),
        "status": outcome.status,
        "seconds": outcome.seconds,
        "volumes_ml": outcome.volumes,
        "error": outcome.error,
    }


def _tell(line: str) -> None:
    typer.echo(printable(line), err=True)
