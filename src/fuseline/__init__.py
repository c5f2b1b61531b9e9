"""Fuseline makes convolutional networks, above all 3D ones, train and run faster on a CPU."""

from fuseline import nn
from fuseline.compiler.frontend.in_place import compile, uncompile
from fuseline.version import VERSION as __version__

__all__ = ["__version__", "compile", "nn", "uncompile"]
