"""`fuseline run`"""

from typing import Annotated

import typer

from fuseline.tools.unchanged.launch import become
from fuseline.tools.unchanged.targets import TargetError, command_for_module, command_for_program

# Our options end at the program's name. All that follows is its own, `--help` and `--` too.
PARSING = {"allow_interspersed_args": False}


def run(
    program: Annotated[str, typer.Argument(metavar="PROGRAM", help="A script, an installed command or a module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGUMENTS]...", help="Passed on as they are.")
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="The program is a module, as with python -m.")] = False,
) -> None:
    """Run a program unchanged, with the networks that it calls compiled."""
    try:
        command = command_for_module(program) if is_module else command_for_program(program)
        become([*command, *(arguments or ())])
    except TargetError as error:
        raise typer.BadParameter(str(error)) from error
