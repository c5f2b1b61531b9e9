"""Turns this process into the program, so that signals, the terminal and the exit status need no passing on.

Fuseline gets into it, and into every Python that it starts, by a `sitecustomize` module on `PYTHONPATH`.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fuseline.tools.unchanged import journal
from fuseline.tools.unchanged.targets import TargetError

_START_UP = str(Path(__file__).with_name("start_up"))
_POLL_SECONDS = 0.05


def become(command: Sequence[str]) -> NoReturn:
    notes = journal.create()
    folders = filter(None, (_START_UP, os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "FUSELINE_RUN": f"{os.getpid()}:{notes}"}
    try:
        if sys.platform == "win32":
            _run_as_child(command, environment, notes)
        _leave_watcher(notes)
        # Python ignores these, and a program that is not Python would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], list(command), environment)
    except OSError as error:
        Path(notes).unlink()
        raise TargetError(
            f"{command[0]} cannot be started ({error.strerror}); if it is a script, check its #! line or put its "
            "interpreter before it"
        ) from error


def _run_as_child(command: Sequence[str], environment: dict[str, str], notes: str) -> NoReturn:
    """Windows cannot replace a process. Its console sends Ctrl-C to the child as well."""
    signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.call(command, env=environment)
    journal.close(notes)
    sys.exit(status)


def _leave_watcher(notes: str) -> None:
    """A process that writes the closing line if the program cannot: when it is killed, or is not Python.

    It is a grandchild in a session of its own, so the program neither waits for it nor shares signals with it.
    """
    program = os.getpid()
    if child := os.fork():
        # Whoever ignores SIGCHLD has no children to wait for.
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            # The other end of a pipe must notice when the program closes it.
            os.closerange(0, 2)
            os.closerange(3, 1024)
            _wait_for(program)
            journal.close(notes)
    finally:
        os._exit(0)


def _wait_for(process: int) -> None:
    """Until it has ended, whether or not its parent has taken note."""
    with suppress(AttributeError, OSError):
        select.select([os.pidfd_open(process)], [], [])
        return
    import psutil

    with suppress(psutil.Error):
        watched = psutil.Process(process)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
