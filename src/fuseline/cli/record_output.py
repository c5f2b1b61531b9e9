"""What the record commands print."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer
from rich.filesize import decimal
from rich.table import Column, Table

from fuseline import record
from fuseline.cli.output import console
from fuseline.record.errors import brief, dtype_name
from fuseline.record.health import Health, health_of
from fuseline.record.reading import view
from fuseline.terminal import printable
from fuseline.tools.names import SubjectError

MOST_ROWS = 2000


def show(file: Path, schema: str | None, source_version: str | None, as_json: bool) -> None:
    with reporting():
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


@contextmanager
def reporting() -> Iterator[list[warnings.WarningMessage]]:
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
