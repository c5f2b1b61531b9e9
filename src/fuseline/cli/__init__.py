"""The `fuseline` command. Each command imports what it needs when it runs, so that help and ONNX need no PyTorch."""

import sys

import typer

from fuseline.cli import record, run
from fuseline.cli.bench import bench
from fuseline.cli.calibrate import calibrate
from fuseline.cli.demo import demo
from fuseline.cli.explain import explain
from fuseline.cli.segment import segment
from fuseline.process import NoPyTorchError

application = typer.Typer(
    help="Train and run convolutional networks faster on a CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
application.command()(segment)
application.command()(demo)
application.command(context_settings=run.PARSING)(run.run)
application.command()(bench)
application.command()(explain)
application.command()(calibrate)
application.add_typer(record.application, name="record")


def main() -> None:
    try:
        application(prog_name="fuseline")
    except NoPyTorchError as error:
        sys.exit(f"Error: {error}")
