"""The ATen operators that we lower, each as a function of the operator's own arguments."""

from fuseline.frontends.pytorch.rules import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    normalization,
    reductions,
    shapes,
    windows,
)
from fuseline.frontends.pytorch.rules.registry import RULES

__all__ = ["RULES"]
