"""Batch norm, residual add and ReLU as one layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.frontends.pytorch import torch_internals
from fuseline.nn.batch_norm_kernels import fused_batch_norm
from fuseline.nn.module import Module


# It must not be a BatchNorm: `convert_sync_batchnorm` would swap it for one and drop the ReLU.
class _FusedBatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if isinstance(self, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            # A subclass may be a BatchNorm as well, for tools that look for one. All that it would set up follows here.
            nn.Module.__init__(self)
        else:
            super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats

        def vector() -> Tensor:
            return torch.empty(num_features, device=device, dtype=dtype)

        self.register_parameter("weight", nn.Parameter(vector()) if affine else None)
        self.register_parameter("bias", nn.Parameter(vector()) if affine and bias else None)
        self.register_buffer("running_mean", vector() if track_running_stats else None)
        self.register_buffer("running_var", vector() if track_running_stats else None)
        self.register_buffer("num_batches_tracked", torch.tensor(0, device=device) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Sets the running mean to zero, the running variance to one and the batch count to zero."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        """Resets the running statistics, and sets the weight to one and the bias to zero."""
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """Returns `relu(batch_norm(x) + addend)`. The addend must have the shape and dtype of `x`."""
        mean, variance = self.running_mean, self.running_var
        measures = self.training or mean is None or variance is None
        self._check(x, addend, measures)
        updates = self.training and self.track_running_stats
        if measures and not updates:
            mean = variance = None

        running = (None, None) if measures else (mean, variance)
        with_kernels: Any = fused_batch_norm
        if not torch_internals.needs_plain_operators() and torch_internals.is_global(x):
            from fuseline.nn.batch_norm_global import global_fused_batch_norm as with_kernels
        fused = with_kernels(x, addend, self.weight, self.bias, *running, self.eps)
        result, moments = fused or self._with_plain_operators(x, addend, mean, variance, measures)
        if updates and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            for buffer, moment in zip((mean, variance), moments, strict=False):
                # Through `data`, as in BatchNorm: an earlier evaluation pass may still await its backward.
                if buffer is not None and self.momentum is None:
                    buffer.data.add_((moment - buffer) / self.num_batches_tracked)
                elif buffer is not None and self.momentum is not None and buffer.dtype == moment.dtype:
                    buffer.data.lerp_(moment, self.momentum)
                elif buffer is not None and self.momentum is not None:
                    # The moment may be beyond a narrow buffer's range while the average is not.
                    buffer.data.copy_(buffer.to(moment.dtype).lerp_(moment, self.momentum))
        return result

    def _with_plain_operators(
        self, x: Tensor, addend: Tensor | None, mean: Tensor | None, variance: Tensor | None, measures: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Also returns the batch's moments, unless PyTorch has already updated the running ones."""
        moments: tuple[Tensor, ...] = ()
        if measures and self.momentum is None and mean is not None and variance is not None:
            # Reading the batch count as a Python number would break a captured graph in two.
            moments = mean, variance = mean.clone(), variance.clone()
        momentum = 1.0 if self.momentum is None else self.momentum
        result = functional.batch_norm(x, mean, variance, self.weight, self.bias, measures, momentum, self.eps)
        return torch.relu(result if addend is None else result + addend), moments

    def _check(self, x: Tensor, addend: Tensor | None, measures: bool) -> None:
        name = type(self).__name__
        if x.dim() not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"{name}: expected {expected} input (got {x.dim()}D input)")
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return
        if x.shape[1] != self.num_features:
            raise ValueError(f"{name}: expected {self.num_features} channels on axis 1, got shape {tuple(x.shape)}")
        # Under autocast a shortcut keeps its dtype while the branch beside it is narrowed.
        promotes = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
        if addend is not None and (addend.shape != x.shape or (addend.dtype != x.dtype and not promotes)):
            raise ValueError(
                f"{name}: the addend is {addend.dtype} {tuple(addend.shape)} and the input {x.dtype} "
                f"{tuple(x.shape)}; expand or cast the addend to match"
            )
        if measures and x.numel() == self.num_features:
            raise ValueError(
                f"{name}: expected more than 1 value per channel when training, got shape {tuple(x.shape)}; "
                "use a larger batch, or eval() with running statistics"
            )

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        # OneFlow's fused layer and early PyTorch kept no batch count.
        if (count := self.num_batches_tracked) is not None:
            state_dict.setdefault(prefix + "num_batches_tracked", torch.tensor(0) if count.is_meta else count)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)


class FusedBatchNorm1d(_FusedBatchNorm):
    """`relu(batch_norm(x) + addend)` for input of shape (N, C) or (N, C, L). See `FusedBatchNorm3d`."""

    _ranks = (2, 3)


class FusedBatchNorm2d(_FusedBatchNorm):
    """`relu(batch_norm(x) + addend)` for input of shape (N, C, H, W). See `FusedBatchNorm3d`."""

    _ranks = (4,)


class FusedBatchNorm3d(_FusedBatchNorm):
    """`relu(batch_norm(x) + addend)` for input of shape (N, C, D, H, W).

    The arguments and the state dict are those of `torch.nn.BatchNorm3d`. The ReLU is applied with or without
    an addend, so this replaces a batch norm *and* its ReLU, never a batch norm alone.

    Fuseline's kernels take float32 on the CPU, and on an NVIDIA GPU float16 and bfloat16 too. Anything else goes
    through PyTorch's operators.

    It is no `BatchNorm`, so `swa_utils.update_bn` and Lightning's `freeze` pass it by. They find a class that
    derives from both this and `torch.nn.BatchNorm3d`, in that order.
    """

    _ranks = (5,)
