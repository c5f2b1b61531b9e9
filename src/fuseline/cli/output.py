"""What the commands' output has in common. Results go to standard output and progress to standard error."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich import progress
from rich.console import Console


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


DeviceOption = Annotated[Device, typer.Option(help="Where to run the model.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
ShapeOption = Annotated[
    list[str] | None, typer.Option("--input", help="A shape, as in 4,1,32,32,32; once for each input.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Threads to use; by default, one for each core.")]


def console(stderr: bool = False) -> Console:
    # Names and messages come from users' files, and must stay text.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def track(items: Sequence[Any], description: str) -> Iterable[Any]:
    return progress.track(
        items, f"{description:<26}", console=Console(stderr=True), update_period=0.5, refresh_per_second=2
    )
