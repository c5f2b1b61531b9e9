"""Fuseline makes convolutional networks, above all 3D ones, train and run faster on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuseline import process
from fuseline.version import VERSION as __version__

if TYPE_CHECKING:
    from fuseline import concepts, distributed, nn, perf, record, scans  # noqa: F401
    from fuseline.frontends.pytorch.in_place import compile, uncompile
    from fuseline.loading import load
    from fuseline.tools.explain import explain
    from fuseline.tools.memory import empty_cache
    from fuseline.tools.predict import predict
    from fuseline.tools.verify import verify

__all__ = ["__version__", "compile", "empty_cache", "explain", "load", "nn", "perf", "predict", "uncompile", "verify"]

_PACKAGES = ("concepts", "distributed", "nn", "perf", "record", "scans")
_WITH_PYTORCH = {
    "compile": "frontends.pytorch.in_place",
    "uncompile": "frontends.pytorch.in_place",
    "predict": "tools.predict",
}
_HOMES = _WITH_PYTORCH | {
    "empty_cache": "tools.memory",
    "explain": "tools.explain",
    "load": "loading",
    "verify": "tools.verify",
}


def __getattr__(name: str) -> Any:
    """Everything is imported when it is first used. PyTorch alone takes longer than a model file's whole answer."""
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _WITH_PYTORCH:
        process.require_pytorch(f"fuseline.{name}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
