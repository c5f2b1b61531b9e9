"""From the name that the user gave to the command that starts it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_WINDOWS_SUFFIXES = (".exe", ".com", ".bat", ".cmd")


class TargetError(ValueError):
    """The program cannot be started."""


def command_for_program(name: str) -> list[str]:
    path = Path(name)
    if name == "-" or (name and (path / "__main__.py").is_file()):
        return [sys.executable, name]
    # Not `is_file`, which would miss a pipe.
    if path.exists() and not path.is_dir():
        if path.suffix in _PYTHON_SUFFIXES or not _is_executable(path):
            return [sys.executable, name]
        return [os.path.join(os.curdir, name) if path.name == name else name]  # noqa: PTH118
    # This environment's commands come first, as they can import Fuseline. It need not be activated.
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return [found]
    if name and path.is_dir():
        raise TargetError(f"{name!r} is a folder without a __main__.py; name a script in it")
    way_out = f"to run the module, use -m {name}" if _is_module(name) else "give a script's path, or -m and a module"
    raise TargetError(f"there is no file {name!r}, and no such command in {folders[0]} or on the PATH; {way_out}")


def command_for_module(name: str) -> list[str]:
    if not _is_module(name):
        way_out = "to run the file, leave out -m" if Path(name).is_file() else "install it beside Fuseline"
        raise TargetError(f"{sys.executable} has no module {name!r}; {way_out}")
    return [sys.executable, "-m", name]


def _is_executable(path: Path) -> bool:
    # On Windows, `access` says so of every file.
    return path.suffix.lower() in _WINDOWS_SUFFIXES if sys.platform == "win32" else os.access(path, os.X_OK)


def _is_module(name: str) -> bool:
    """By its outermost package alone, since looking within one would run it."""
    package = name.partition(".")[0]
    if not package or os.sep in name or (name.endswith(".py") and Path(name).is_file()):
        return False
    return package in sys.modules or bool(PathFinder.find_spec(package, [""]) or importlib.util.find_spec(package))
