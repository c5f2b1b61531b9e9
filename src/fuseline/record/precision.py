"""Which dtype each tensor is stored in, and the casts to it and back."""

import math
from enum import Enum
from typing import ClassVar

import torch
from torch import Tensor

from fuseline.frontends.pytorch import torch_internals
from fuseline.record.errors import RecordError, dtype_name

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class PrecisionSettings:
    """The dtypes in which floating-point tensors are stored. None keeps each tensor's own, as this class does.

    Subclass it for a setting of your own. Integers, booleans, complex numbers and counters are always stored exactly.

    Attributes:
        weights: for parameters.
        moments: for an optimizer's state of its parameter's shape. Squared gradients need float32's range.
        statistics: for buffers, such as running means and variances.
    """

    weights: ClassVar[torch.dtype | None] = None
    moments: ClassVar[torch.dtype | None] = None
    statistics: ClassVar[torch.dtype | None] = None


class FullPrecisionSettings(PrecisionSettings):
    """Everything in float32."""

    weights = moments = statistics = torch.float32


class DoublePrecisionSettings(PrecisionSettings):
    """Everything in float64."""

    weights = moments = statistics = torch.float64


class HalfPrecisionSettings(PrecisionSettings):
    """Weights in float16, an optimizer's moments in bfloat16 for its range, and running statistics in float32."""

    weights, moments, statistics = torch.float16, torch.bfloat16, torch.float32


class BFloat16PrecisionSettings(PrecisionSettings):
    """Weights and an optimizer's moments in bfloat16, and running statistics in float32."""

    weights, moments, statistics = torch.bfloat16, torch.bfloat16, torch.float32


Precision = type[PrecisionSettings] | PrecisionSettings


class Role(Enum):
    """What a tensor is for. The value names the setting that applies to it."""

    WEIGHT = "weights"
    MOMENT = "moments"
    STATISTIC = "statistics"
    EXACT = "exact"


def check_precision(precision: Precision) -> None:
    if not issubclass(precision if isinstance(precision, type) else type(precision), PrecisionSettings):
        raise TypeError(f"the precision is {precision!r}; give a PrecisionSettings, such as HalfPrecisionSettings")
    for role in (Role.WEIGHT, Role.MOMENT, Role.STATISTIC):
        if (dtype := getattr(precision, role.value)) not in (None, *FLOATS):
            raise TypeError(f"the precision's {role.value} are {dtype!r}; choose None or one of {FLOATS}")


def asked_dtype(tensor: Tensor, role: Role, precision: Precision) -> torch.dtype:
    if role is Role.EXACT or tensor.dtype not in FLOATS:
        return tensor.dtype
    return getattr(precision, role.value) or tensor.dtype


def stored_dtype(name: str, tensor: Tensor, role: Role, precision: Precision) -> torch.dtype:
    """The dtype that `precision` asks for, unless all of the tensor would be below its normal numbers."""
    if torch_internals.is_global(tensor):
        raise RecordError(f"{name} is a global tensor that was not gathered; store a whole, local copy of it instead")
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_quantized:
        kind = "on the meta device" if tensor.is_meta else "sparse or quantized"
        raise RecordError(f"{name} is {kind}; a record holds dense tensors with values, so convert it or leave it out")
    dtype = asked_dtype(tensor, role, precision)
    peak = check_range(name, tensor, dtype, "store it at a wider precision, such as BFloat16PrecisionSettings")
    return tensor.dtype if peak and peak < torch.finfo(dtype).tiny else dtype


def check_range(name: str, tensor: Tensor, dtype: torch.dtype, way_out: str) -> float | None:
    """Refuses a cast that would overflow. Returns the largest finite magnitude, if the cast narrows the range."""
    if dtype in _INTEGERS and tensor.dtype in (*_INTEGERS, *FLOATS) and dtype is not tensor.dtype and tensor.numel():
        low, high = (bound.item() for bound in tensor.detach().aminmax())
        if not torch.iinfo(dtype).min <= low <= high <= torch.iinfo(dtype).max:
            raise RecordError(f"{name} spans {low} to {high}, beyond {dtype_name(dtype)}; {way_out}")
    if tensor.dtype not in FLOATS or dtype not in FLOATS or not tensor.numel():
        return None
    if torch.finfo(dtype).max >= torch.finfo(tensor.dtype).max:
        return None
    values = tensor.detach()
    low, high = map(float, values.aminmax())
    if not math.isfinite(low) or not math.isfinite(high):
        # What is already infinite, as in an attention mask, is meant to be.
        low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
    peak = max(-low, high)
    if torch.tensor(peak, dtype=tensor.dtype, device="cpu").to(dtype).isinf():
        raise RecordError(f"{name} reaches {peak:.3g}, beyond {dtype_name(dtype)}; {way_out}")
    return peak


def store(tensor: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """The values of a live tensor, as they go into a file. Every tensor that is saved passes through here."""
    return tensor.detach().to("cpu", dtype, copy=copy).resolve_conj().resolve_neg()


def restore(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy to compute with: floats narrower than PyTorch's default are widened to it."""
    widens = tensor.dtype in FLOATS and tensor.dtype.itemsize < torch.get_default_dtype().itemsize
    return tensor.to(device, torch.get_default_dtype() if widens else tensor.dtype, copy=True)
