"""`fuseline explain`"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import torch
import typer

from fuseline.cli.output import Device, DeviceOption, JsonFlag, ShapeOption, ThreadsOption, console
from fuseline.frontends.pytorch.in_place import compile
from fuseline.tools import explain as explaining
from fuseline.tools.subjects import Subject, SubjectError, parse_shape
from fuseline.tools.workloads import WORKLOADS


def explain(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(WORKLOADS)}, module:callable or file.py:callable.")],
    shape: ShapeOption = None,
    training: Annotated[bool, typer.Option("--training/--inference", help="With backward, or frozen.")] = True,
    threads: ThreadsOption = None,
    device: DeviceOption = Device.CPU,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report as a page.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where a model's time goes: each kernel, each fallback, and what was never captured."""
    if html and not html.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(html.parent)!r} to write the page in")
    if threads:
        torch.set_num_threads(threads)
    try:
        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr):
            instance = Subject(model, None if shape is None else parse_shape(shape), device.value).build()
            print(f"Compiling and timing {model} ...")
            report = explaining.explain(compile(instance.model.train(training), freeze=not training), instance.x)
    except SubjectError as error:
        raise typer.BadParameter(str(error)) from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise typer.BadParameter(f"{model} fails on an input of shape {tuple(instance.x.shape)}: {error}") from error
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        console().print(report)
    if html:
        try:
            report.to_html(html)
        except OSError as error:
            raise typer.BadParameter(f"the page could not be written ({error}); choose another path") from error
