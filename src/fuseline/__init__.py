"""Fuseline makes convolutional networks, above all 3D ones, train and run faster on a CPU."""

from fuseline import nn, perf, record
from fuseline.compiler.frontend.in_place import compile, uncompile
from fuseline.tools.explain import explain
from fuseline.tools.memory import empty_cache
from fuseline.tools.predict import predict
from fuseline.tools.verify import verify
from fuseline.version import VERSION as __version__

__all__ = ["__version__", "compile", "empty_cache", "explain", "nn", "perf", "predict", "record", "uncompile", "verify"]
