"""`fuseline explain`"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fuseline.cli.output import Device, DeviceOption, JsonFlag, ShapeOption, ThreadsOption, console
from fuseline.process import require_pytorch
from fuseline.tools.names import WORKLOAD_NAMES, SubjectError, is_model_file, parse_shape

if TYPE_CHECKING:
    from fuseline.tools.report import Report


def explain(
    model: Annotated[
        str,
        typer.Argument(
            help=f"One of {', '.join(WORKLOAD_NAMES)}, a model's file, module:callable or file.py:callable."
        ),
    ],
    shape: ShapeOption = None,
    training: Annotated[
        bool, typer.Option("--training/--inference", help="Forward and backward, or frozen inference, as for any file.")
    ] = True,
    threads: ThreadsOption = None,
    device: DeviceOption = Device.CPU,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report as a page.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a model's time goes: to each kernel, to operators that have none, and to uncompiled code."""
    if html and not html.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(html.parent)!r} to write the page in")
    try:
        shapes = list(map(parse_shape, shape or ()))
        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr):
            print(f"Compiling and timing {model} ...")
            if not is_model_file(model):
                report = _explain_module(model, shapes, training, threads, device)
            elif device is Device.CPU:
                report = _explain_file(model, shapes, threads)
            else:
                raise SubjectError("a model's file runs on the CPU; leave out --device")
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from error
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        console().print(report)
    if html:
        try:
            report.to_html(html)
        except OSError as error:
            raise typer.BadParameter(f"the page could not be written ({error}); choose another path") from error


def _explain_file(path: str, shapes: list[tuple[int, ...]], threads: int | None) -> "Report":
    from fuseline.loading import load
    from fuseline.tools.explain import explain
    from fuseline.tools.loaded import random_inputs

    model = load(path, threads)
    return explain(model, *random_inputs(model, shapes))


def _explain_module(
    name: str, shapes: list[tuple[int, ...]], training: bool, threads: int | None, device: Device
) -> "Report":
    require_pytorch(f"{name}, which is no model's file,")
    import torch

    from fuseline.frontends.pytorch.in_place import compile
    from fuseline.tools.explain import explain
    from fuseline.tools.subjects import Subject

    if threads:
        torch.set_num_threads(threads)
    instance = Subject(name, shapes[-1] if shapes else None, device.value).build()
    try:
        return explain(compile(instance.model.train(training), freeze=not training), instance.x)
    except (RuntimeError, TypeError, ValueError) as error:
        raise SubjectError(f"{name} fails on an input of shape {tuple(instance.x.shape)}: {error}") from error
