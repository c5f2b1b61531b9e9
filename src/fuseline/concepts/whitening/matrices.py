"""The linear algebra of concept whitening, all of it in float64."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _InverseRoot(torch.autograd.Function):
    """(matrix + eps I) ** -1/2. The gradient of `eigh` itself is infinite where two eigenvalues are equal."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, eps: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        roots = (values.clamp(min=0) + eps).sqrt()
        context.save_for_backward(roots, vectors)
        inverse_root: Tensor = vectors / roots @ vectors.T
        return inverse_root

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        roots, vectors = context.saved_tensors
        # (1/a - 1/b) / (a² - b²), with the difference cancelled.
        slopes = -1 / (roots.outer(roots) * (roots + roots.unsqueeze(1)))
        return vectors @ (slopes * (vectors.T @ gradient @ vectors)) @ vectors.T, None


def whitening_matrix(covariance: Tensor, eps: float) -> Tensor:
    """Standardises, and then decorrelates with the least turn, so that no channel's unit matters."""
    scales = (covariance.diagonal() + eps).rsqrt()
    inverse_root: Tensor = _InverseRoot.apply(covariance * scales.outer(scales), eps)  # type: ignore[no-untyped-call]
    return inverse_root * scales


def moments(batches: Iterable[Tensor]) -> tuple[int, Tensor, Tensor]:
    """The count, mean and covariance of the rows of all batches together."""
    count, mean, scatter = 0, torch.zeros(()), torch.zeros(())
    for batch in batches:
        # Centre first: squaring values with a large mean would cancel their variance.
        rows, own = batch.shape[0], batch.mean(0, dtype=torch.float64)
        centred, shift, share = batch - own, own - mean, rows / max(count + rows, 1)
        scatter = scatter + centred.T @ centred + count * share * shift.outer(shift)
        count, mean = count + rows, mean + share * shift
    return count, mean, scatter / count


def align_rotation(rotation: Tensor, directions: Tensor) -> Tensor:
    """The orthogonal matrix whose first rows lie most along `directions`, with the rest nearest to `rotation`'s.

    Both are Procrustes problems, which a singular value decomposition solves exactly.
    """
    left, _, right = torch.linalg.svd(directions)
    along, across = right.tensor_split([len(directions)])
    rest_left, _, rest_right = torch.linalg.svd(rotation[len(directions) :] @ across.T)
    return torch.cat([left @ along, rest_left @ rest_right @ across])
