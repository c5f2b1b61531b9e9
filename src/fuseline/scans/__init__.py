"""Whole scans: nnU-Net's models from file to file, and sliding windows for any other network. It needs no PyTorch."""

from fuseline.scans.inferer import sliding_window_inference
from fuseline.scans.segmenter import Segmenter

__all__ = ["Segmenter", "sliding_window_inference"]
