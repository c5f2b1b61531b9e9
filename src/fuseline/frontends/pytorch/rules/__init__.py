"""The ATen operators that we lower, each as a function of the operator's own arguments."""

from fuseline.frontends.pytorch.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    dropout,
    normalization,
    ranks,
    reductions,
    rows,
    shapes,
    windows,
)
from fuseline.frontends.pytorch.rules.registry import RULES

__all__ = ["RULES"]
