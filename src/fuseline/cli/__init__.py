"""The `fuseline` command."""

import typer

from fuseline.cli import record
from fuseline.cli.bench import bench
from fuseline.cli.calibrate import calibrate
from fuseline.cli.demo import demo
from fuseline.cli.explain import explain

application = typer.Typer(
    help="Train and run convolutional networks faster on a CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
application.command()(demo)
application.command()(bench)
application.command()(explain)
application.command()(calibrate)
application.add_typer(record.application, name="record")


def main() -> None:
    application(prog_name="fuseline")
