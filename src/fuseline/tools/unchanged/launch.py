"""Turns this process into the program, so that signals, the terminal and the exit status need no passing on.

Fuseline gets into it, and into every Python that it starts, by a `sitecustomize` module on `PYTHONPATH`.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fuseline.tools.unchanged import journal
from fuseline.tools.unchanged.targets import TargetError

_START_UP = str(Path(__file__).with_name("start_up"))
_POLL_SECONDS = 0.05
_MOST_DESCRIPTORS = 256


def become(command: Sequence[str]) -> NoReturn:
    folder = journal.create()
    paths = filter(None, (_START_UP, os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "FUSELINE_RUN": f"{os.getpid()}:{folder}"}
    try:
        if sys.platform == "win32":
            _run_as_child(command, environment, folder)
        _leave_watcher(folder)
        # Python ignores these, and a program that is not Python would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], list(command), environment)
    except OSError as error:
        journal.discard(folder)
        raise TargetError(
            f"{command[0]} cannot be started ({error.strerror}); if it is a script, check its #! line or put its "
            "interpreter before it"
        ) from error


def _run_as_child(command: Sequence[str], environment: dict[str, str], folder: Path) -> NoReturn:
    """Windows cannot replace a process. Its console sends Ctrl-C to the child as well."""
    signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.call(command, env=environment)
    journal.close(folder)
    # A crash or Ctrl-C gives a status that `exit` only takes as a negative number.
    sys.exit(status - (1 << 32) if status >> 31 else status)


def _leave_watcher(folder: Path) -> None:
    """A process that writes the closing line, as the program may be killed, or not be Python.

    It is a grandchild in a session of its own, so the program neither waits for it nor shares signals with it.
    """
    program = os.getpid()
    os.mkfifo(folder / "bell")
    # Open before the program starts, which may ring at once.
    bell = os.open(folder / "bell", os.O_RDWR)
    if child := os.fork():
        # Whoever ignores SIGCHLD has no children to wait for.
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            # The other end of a pipe must notice when the program closes it.
            for descriptor in set(range(_MOST_DESCRIPTORS)) - {2, bell}:
                os.closerange(descriptor, descriptor + 1)
            _wait_for(program, bell)
            journal.close(folder)
    finally:
        os._exit(0)


def _wait_for(process: int, bell: int) -> None:
    """Until it rings or has ended, whether or not its parent has taken note of that."""
    with suppress(AttributeError, OSError):
        select.select([bell, os.pidfd_open(process)], [], [])
        return
    import psutil

    with suppress(psutil.Error):
        watched = psutil.Process(process)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            if select.select([bell], [], [], _POLL_SECONDS)[0]:
                return
