"""Python runs this before anything else, in each process under `fuseline run`. It waits for PyTorch's import.

That Python may be older than ours, and lack Fuseline. Until the program has imported PyTorch, next to nothing is
imported here, so that its settings and its own modules' names count as they always do.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FIRST_PROCESS, _, _JOURNAL = os.environ.get("FUSELINE_RUN", "").partition(":")
_PATIENCE_SECONDS = 2


def _note(event: str, name: str = "", reason: str = "") -> None:
    line = "\t".join(" ".join(field.split()) for field in (event, name, reason)) + "\n"
    try:
        # One write in append mode does not mix with another process's. Once the journal is closed, there is none.
        descriptor = os.open(f"{_JOURNAL}/notes", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode("utf-8", "replace"))
        finally:
            os.close(descriptor)
    except OSError:
        pass


def _after_pytorch() -> None:
    _note("torch")
    try:
        from fuseline.frontends.pytorch.automatic import compile_when_called

        compile_when_called(_note)
    except Exception as error:
        if isinstance(error, ImportError) and error.name == "fuseline":
            _note("unable", reason=f"{sys.executable} has no Fuseline, so install it in that environment")
        else:
            _note("unable", reason=f"it cannot start in {sys.executable} ({type(error).__name__}: {error})")


class _PyTorchFinder:
    """Lets the other finders find it, and adds a step to their loader."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too.
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _after_pytorch()

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _ring() -> None:
    """Has the watcher write the closing line now, so that it comes before the shell's prompt.

    This imports nothing: after an `eval`, as in any named tuple, Python forgets that it must die of Ctrl-C.
    """
    if str(os.getpid()) != _FIRST_PROCESS:
        return
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        os.write(os.open(f"{_JOURNAL}/bell", os.O_WRONLY | os.O_NONBLOCK), b"!")
    except (AttributeError, OSError, ValueError):
        # It also notices when this process has gone.
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while os.access(_JOURNAL, os.F_OK) and time.monotonic() < deadline:
        time.sleep(0.002)


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if _JOURNAL:
        _note("python")
        sys.meta_path.insert(0, _PyTorchFinder())
        # The first to be registered is the last to run.
        atexit.register(_ring)
    # This module has hidden any other of its name. If there is none, Python expects just this ImportError.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _start()
