"""PyTorch's tensors as a program's buffers."""

from functools import cache

import torch
from torch import Tensor

from fuseline.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT16, UINT8, DType
from fuseline.ir.layout import significant
from fuseline.ir.terms import Value
from fuseline.runtime.arrays import lent_by
from fuseline.runtime.pool import pool
from fuseline.runtime.threads import Dispatch, best_threads

CPU = torch.device("cpu")
_IN_NUMPY = frozenset((FLOAT16, FLOAT32, FLOAT64, UINT8, INT16))


@cache
def our_dtype(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."), dtype.itemsize)


@cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


def empty(value: Value, device: torch.device = CPU) -> Tensor:
    if device == CPU and value.dtype in _IN_NUMPY and (array := lent_by(pool, value)) is not None:
        return torch.from_numpy(array)
    # If memory has run out, this raises the very error that batch-size finders look for.
    return torch.empty_strided(value.shape, value.strides or (), dtype=torch_dtype(value.dtype), device=device)


def conform(value: Value, tensor: Tensor, device: torch.device) -> Tensor:
    """Kernels have their strides built in, and PyTorch does not always deliver the ones that it traced."""
    if tensor.shape != value.shape or tensor.dtype != torch_dtype(value.dtype) or tensor.device != device:
        raise RuntimeError(
            f"a kernel planned for {value.dtype} {value.shape} on {device} got {tensor.dtype} "
            f"{tuple(tensor.shape)} on {tensor.device}; run this model without Fuseline"
        )
    strides, actual = value.strides or (), tensor.stride()
    same_layout = actual == strides or significant(value.shape, actual) == significant(value.shape, strides)
    # Lazily negated tensors and lazy zeros do not hold their numbers in memory.
    if same_layout and not tensor.is_neg() and tensor.data_ptr():
        return tensor
    copy = torch.empty_strided(value.shape, strides, dtype=tensor.dtype, device=device)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[once] = tensor.detach()[once]
    return copy


class TensorResources:
    address = staticmethod(Tensor.data_ptr)

    def empty(self, value: Value) -> Tensor:
        return empty(value)

    def view(self, buffer: Tensor, value: Value) -> Tensor:
        view = buffer.new_empty(0, dtype=torch_dtype(value.dtype))
        return view.set_(buffer.untyped_storage(), 0, value.shape, value.strides or ())

    def threads(self) -> tuple[int, Dispatch]:
        return best_threads()
