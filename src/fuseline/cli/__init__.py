"""The `fuseline` command."""

import typer

from fuseline.cli.bench import bench
from fuseline.cli.demo import demo

application = typer.Typer(
    help="Train and run convolutional networks faster on a CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
application.command()(demo)
application.command()(bench)


def main() -> None:
    application(prog_name="fuseline")
