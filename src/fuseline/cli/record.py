"""`fuseline record inspect` and `fuseline record convert`"""

import json
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from rich.table import Column, Table

from fuseline import record
from fuseline.cli.output import JsonFlag, console
from fuseline.record.errors import brief, dtype_name
from fuseline.record.health import Health, health_of
from fuseline.record.reading import view
from fuseline.terminal import printable
from fuseline.tools.subjects import SubjectError, build_model

application = typer.Typer(help="Look into checkpoints, and convert them.", no_args_is_help=True)

MOST_ROWS = 2000


class Precision(StrEnum):
    HALF = "half"
    BFLOAT16 = "bfloat16"
    FULL = "full"
    DOUBLE = "double"


SETTINGS = {
    Precision.HALF: record.HalfPrecisionSettings,
    Precision.BFLOAT16: record.BFloat16PrecisionSettings,
    Precision.FULL: record.FullPrecisionSettings,
    Precision.DOUBLE: record.DoublePrecisionSettings,
}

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
    with _reporting():
        contents = view(file, schema, source_version)
        size, health = file.stat().st_size, health_of(contents.tensors)
    if as_json:
        tensors = {
            name: {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "bytes": tensor.nbytes}
            | {"id": contents.ids.get(name), **asdict(health[name])}
            for name, tensor in contents.tensors.items()
        }
        head = {"format": contents.format, "version": contents.version, "bytes": size, "metadata": contents.metadata}
        plain = {"scalars": _as_json(contents.scalars), "extra": _as_json(contents.extra)}
        print(json.dumps(head | {"tensors": tensors} | plain, indent=2))
        return
    output = console()
    elements = sum(tensor.numel() for tensor in contents.tensors.values())
    title = " ".join(filter(None, (contents.format, contents.version)))
    output.print(printable(f"{title}: {len(health):,} tensors, {elements:,} elements, {decimal(size)}"))
    if contents.tensors:
        output.print(_tree(contents, health))
    extra = (
        contents.extra if isinstance(contents.extra, dict) else {} if contents.extra is None else {"": contents.extra}
    )
    plain = contents.scalars | {f"extra.{key}".rstrip("."): value for key, value in extra.items()}
    for name, value in list(plain.items())[:MOST_ROWS]:
        output.print(printable(f"{name} = {json.dumps(_as_json(value), ensure_ascii=False)}"[:200]))
    total = Health(*(sum(getattr(counts, name) for counts in health.values()) for name in Health.__annotations__))
    output.print(f"Health: {_findings(total) or 'no NaN, infinity or underflowed moment'}")
    if total.underflowed:
        output.print("Where Adam's second moment is zero, a step is about lr × moment / eps. Do not lower eps.")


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
    # What the user's code prints must not end up in the JSON.
    with _reporting() as caught, redirect_stdout(sys.stderr):
        record.convert(
            source,
            destination,
            precision=SETTINGS[precision] if precision else None,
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


@contextmanager
def _reporting() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True, action="always", category=record.RecordWarning) as caught:
        try:
            yield caught
        except (record.RecordError, SubjectError, OSError) as error:
            console(stderr=True).print(f"Error: {error}", soft_wrap=True)
            raise typer.Exit(1) from error
    for warning in caught:
        console(stderr=True).print(f"Warning: {warning.message}", soft_wrap=True)


def _tree(contents: record.Contents, health: dict[str, Health]) -> Table:
    table = Table(
        Column("Name", overflow="fold"), "Dtype", "Shape", Column("Size", justify="right"), "Health", box=None
    )
    # Each branch is listed once, where its first tensor is.
    order: dict[tuple[str, ...], int] = {}
    paths = {name: tuple(name.split(".", 16)) for name in list(contents.tensors)[:MOST_ROWS]}
    keys = {n: [order.setdefault(p[: end + 1], len(order)) for end in range(len(p))] for n, p in paths.items()}
    shown: set[tuple[str, ...]] = set()
    for name in sorted(paths, key=keys.__getitem__):
        *parents, leaf = paths[name]
        for depth, parent in enumerate(parents):
            if (branch := paths[name][: depth + 1]) not in shown:
                shown.add(branch)
                table.add_row("  " * depth + printable(parent[:200]))
        tensor = contents.tensors[name]
        cells = dtype_name(tensor.dtype), "×".join(map(str, tensor.shape)), decimal(tensor.nbytes)
        table.add_row("  " * len(parents) + printable(leaf[:200]), *cells, _findings(health[name]))
    if len(health) > MOST_ROWS:
        table.add_row(f"and {len(health) - MOST_ROWS:,} more, which --json lists")
    return table


def _findings(health: Health) -> str:
    counts = {"NaN": health.nan, "infinite": health.infinite, "underflowed": health.underflowed}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if getattr(value, "shape", None) == () and not isinstance(value := value.item(), int | float):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else brief(value)
