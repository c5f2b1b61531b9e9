"""Fuseline makes convolutional networks, above all 3D ones, train and run faster on a CPU."""

from importlib import import_module
from types import ModuleType

from fuseline import nn, perf
from fuseline.frontends.pytorch.in_place import compile, uncompile
from fuseline.tools.explain import explain
from fuseline.tools.memory import empty_cache
from fuseline.tools.predict import predict
from fuseline.tools.verify import verify
from fuseline.version import VERSION as __version__

__all__ = ["__version__", "compile", "empty_cache", "explain", "nn", "perf", "predict", "uncompile", "verify"]


def __getattr__(name: str) -> ModuleType:
    """These packages are imported when first used. They take time, and libraries that the compiler does without."""
    if name in ("concepts", "distributed", "record"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
