"""A concept bottleneck on a small 3D residual network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fuseline.concepts import ConceptBottleneck
from fuseline.demo.nodules import CONCEPTS, SUSPICIOUS
from fuseline.nn import FusedBatchNorm3d

Norm = Callable[[int], nn.Module]


class PlainNorm(nn.BatchNorm3d):
    """What `FusedBatchNorm3d` computes, in plain PyTorch, for comparison."""

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        normalized = super().forward(x)
        return torch.relu_(normalized if addend is None else normalized.add_(addend))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False),
            norm(outputs),
            nn.Conv3d(outputs, outputs, 3, 1, 1, bias=False),
        )
        keeps_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if keeps_shape else nn.Conv3d(inputs, outputs, 1, stride, bias=False)
        self.norm = norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.norm(self.body(x), self.shortcut(x))
        return result


def nodule_model(norm: Norm = FusedBatchNorm3d) -> ConceptBottleneck:
    """From masks of shape (N, 1, 32, 32, 32) through the concepts to whether each nodule is suspicious."""
    backbone = nn.Sequential(
        nn.Conv3d(1, 32, 3, 2, 1, bias=False),
        norm(32),
        Block(32, 32, 1, norm),
        Block(32, 64, 2, norm),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
    )
    # A quarter of the time the risk is learned from a true concept, so that it serves with and without corrections.
    return ConceptBottleneck(backbone, 64, CONCEPTS, SUSPICIOUS, teacher_forcing=0.25)
