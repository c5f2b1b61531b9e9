"""Layers that run Fuseline's kernels in plain eager code, and fuse with their neighbours in a compiled model."""

from fuseline.process import require_pytorch

require_pytorch(__name__)

from fuseline.nn.batch_norm import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d
from fuseline.nn.module import Module

__all__ = ["FusedBatchNorm1d", "FusedBatchNorm2d", "FusedBatchNorm3d", "Module"]
