"""`fuseline record inspect` and `fuseline record convert`"""

import json
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from fuseline.cli.output import JsonFlag, console
from fuseline.process import require_pytorch
from fuseline.terminal import printable

application = typer.Typer(help="Look into checkpoints, and convert them.", no_args_is_help=True)


class Precision(StrEnum):
    HALF = "half"
    BFLOAT16 = "bfloat16"
    FULL = "full"
    DOUBLE = "double"


SchemaOption = Annotated[
    str | None, typer.Option(help="For bincode, a .json file with the Rust struct. For a scheduler, its type.")
]
SourceVersionOption = Annotated[str | None, typer.Option(help="The Burn release that wrote it, if it claims another.")]


@application.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A file of Fuseline, safetensors, PyTorch or Burn.")],
    schema: SchemaOption = None,
    source_version: SourceVersionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a file's tensors as a tree, with their dtypes, sizes and health."""
    require_pytorch("fuseline record")
    from fuseline.cli.record_output import show

    show(file, schema, source_version, as_json)


@application.command()
def convert(
    source: Annotated[Path, typer.Argument(help="A file of Fuseline, safetensors, PyTorch or Burn.")],
    destination: Annotated[
        Path, typer.Argument(help="Ends in .safetensors, .pt, .bpk, or in .mpk, .json or .bin with or without .gz.")
    ],
    precision: Annotated[Precision | None, typer.Option(help="By default, nothing is rounded.")] = None,
    burn_version: Annotated[str | None, typer.Option(help="The release to write for, as in 0.21.")] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Write safetensors with the model's state dict alone.")
    ] = False,
    optimizer_source: Annotated[Path | None, typer.Option(help="The optimizer's file of a Burn source.")] = None,
    optimizer_destination: Annotated[Path | None, typer.Option(help="The optimizer's file to write for Burn.")] = None,
    model: Annotated[
        str | None, typer.Option(help="module:callable or file.py:callable, to say what the layers are.")
    ] = None,
    schema: SchemaOption = None,
    source_version: SourceVersionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a file to the format that the destination's ending names."""
    require_pytorch("fuseline record")
    from fuseline import record
    from fuseline.cli.record_output import reporting
    from fuseline.tools.subjects import build_model

    settings = {
        Precision.HALF: record.HalfPrecisionSettings,
        Precision.BFLOAT16: record.BFloat16PrecisionSettings,
        Precision.FULL: record.FullPrecisionSettings,
        Precision.DOUBLE: record.DoublePrecisionSettings,
    }
    # What the user's code prints must not end up in the JSON.
    with reporting() as caught, redirect_stdout(sys.stderr):
        record.convert(
            source,
            destination,
            precision=settings[precision] if precision else None,
            burn_version=burn_version,
            plain=plain,
            optimizer_source=optimizer_source,
            optimizer_destination=optimizer_destination,
            model=None if model is None else build_model(model),
            schema=schema,
            source_version=source_version,
        )
    sizes = {str(path): path.stat().st_size for path in (destination, optimizer_destination) if path}
    if as_json:
        print(json.dumps({"written": sizes, "warnings": [str(warning.message) for warning in caught]}, indent=2))
        return
    for path, size in sizes.items():
        console().print(printable(f"Wrote {path} ({decimal(size)})"))
