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
from fuseline.terminal import spell_out_what_cannot_be_encoded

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
    spell_out_what_cannot_be_encoded()
    try:
        # On Windows, Typer does the shell's work on wildcards and variables. A program's arguments are its own.
        application(prog_name="fuseline", windows_expand_args=sys.argv[1:2] != ["run"])
    except NoPyTorchError as error:
        sys.exit(f"Error: {error}")
