"""The ONNX operators that we lower, each as a function of the node's inputs."""

from fuseline.frontends.onnx.rules import layers, pointwise, shapes, windows  # noqa: F401
from fuseline.frontends.onnx.rules.registry import RULES

__all__ = ["RULES"]
