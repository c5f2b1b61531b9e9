"""Arithmetic on log-probabilities whose gradients stay finite where a probability is zero."""

import math

import torch
from torch import Tensor

FEW_CELLS = 200
"""Up to here, one slow kernel takes less time than starting the many fast ones of `logsumexp`."""


def log(probabilities: Tensor) -> Tensor:
    """The logarithm, with a gradient of zero at zero."""
    if not probabilities.requires_grad:
        return probabilities.log()
    zero = probabilities == 0
    return probabilities.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)


def exponentiate(logs: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, their total along an axis, and `logsumexp`. Where all is impossible, weights / total is zero."""
    peak = logs.detach().amax(axis, keepdim=True)
    weights = (logs - peak.clamp(min=torch.finfo(logs.dtype).min)).exp()
    # The largest weight is one, so this changes only totals of zero.
    total = weights.sum(axis, keepdim=True).clamp(min=0.5)
    return weights, total, (total.log() + peak).squeeze(axis)


def is_small(logs: Tensor) -> bool:
    """Whether only the number of operations counts, and not their speed or their gradients."""
    return not logs.requires_grad and 0 < logs.numel() <= FEW_CELLS


def log_sum(logs: Tensor, axis: int) -> Tensor:
    """`logsumexp`, whose own gradient is NaN where all is impossible."""
    if is_small(logs):
        return logs.logcumsumexp(axis).select(axis, -1)
    return exponentiate(logs, axis)[2] if logs.requires_grad else logs.logsumexp(axis)


def normalize(logs: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`softmax` and `logsumexp`. Where all is impossible they are zero and minus infinity, not NaN."""
    weights, total, log_total = exponentiate(logs, axis)
    return weights / total, log_total


def entropy(probabilities: Tensor) -> Tensor:
    """In nats, along the last axis."""
    return -(probabilities * probabilities.masked_fill(probabilities == 0, 1).log()).sum(-1)


def tolerance(dtype: torch.dtype) -> float:
    """How far probabilities may be from adding up to one: enough for numbers typed with three decimals."""
    return max(5e-3, 2 * torch.finfo(dtype).eps)
