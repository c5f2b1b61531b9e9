"""Burn's two encodings of a tensor: bytes with a dtype, and in early releases a list of elements."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.record.burn.releases import BOOL_STORAGE, BOOL_STORAGES, SETTINGS, dtypes
from fuseline.record.container import bytes_of, tensor_from
from fuseline.record.errors import RecordError, brief, dtype_name
from fuseline.record.limits import checked_shape

_DTYPES = dtypes()


def from_bytes(content: bytes | bytearray | memoryview, shape: Any, dtype: Any) -> Tensor:
    """`dtype` is as the named formats write it."""
    name, detail = next(iter(dtype.items())) if isinstance(dtype, dict) and dtype else (dtype, "Native")
    if name == "QFloat":
        raise RecordError("it holds a quantized tensor, which is not supported; dequantize the model in Burn first")
    wanted = _DTYPES.get(name) if isinstance(name, str) else None
    if wanted is None or not isinstance(detail, str) or detail not in BOOL_STORAGES:
        raise RecordError(f"a tensor has the unknown dtype {brief(name)}")
    stored, shape = BOOL_STORAGES[detail] if wanted is torch.bool else wanted, checked_shape(shape)
    if math.prod(shape) * stored.itemsize != len(content):
        raise RecordError(f"a tensor of shape {list(shape)} and dtype {name} has {len(content)} bytes")
    return tensor_from(bytearray(content), stored, shape).to(wanted)


def burn_dtype(tensor: Tensor, release: int) -> str | dict[str, str]:
    name = next((name for name, dtype in dtypes(release).items() if dtype is tensor.dtype), None)
    if name is None:
        raise RecordError(f"Burn 0.{release} has no {dtype_name(tensor.dtype)} tensors; cast them first")
    return {name: next(iter(BOOL_STORAGES))} if name == "Bool" and release in BOOL_STORAGE else name


def float_type(name: str) -> torch.dtype:
    """The dtype that a header names."""
    for dtype, settings in SETTINGS.items():
        if settings.float == name:
            return dtype
    raise RecordError(f"its floats are of the unknown type {brief(name)}")


def from_elements(elements: list[Any], shape: Any, floats: torch.dtype) -> Tensor:
    """A 16-bit float is written as its bits, so only a sign tells integers from such floats."""
    kinds, shape = set(map(type, elements)), checked_shape(shape)
    if len(elements) != math.prod(shape):
        raise RecordError(f"a tensor of shape {list(shape)} has {len(elements)} elements")
    if type(None) in kinds:
        raise RecordError("a tensor has null for an element: it was NaN or infinite, which JSON cannot hold")
    try:
        if kinds == {bool}:
            tensor = torch.from_numpy(numpy.array(elements))
        elif kinds == {int}:
            tensor = torch.from_numpy(numpy.array(elements, numpy.int64))
            if floats.itemsize == 2 and tensor.min() >= 0 and tensor.max() < 2**16:
                tensor = tensor.to(torch.uint16).view(floats)
        elif kinds <= {int, float}:
            tensor = torch.from_numpy(numpy.array(elements, numpy.float64)).to(floats)
        else:
            raise RecordError("a tensor has elements that are not numbers")
    except OverflowError as error:
        raise RecordError("a tensor has an integer beyond 64 bits") from error
    return tensor.view(shape)


def to_elements(tensor: Tensor) -> list[Any]:
    if tensor.is_floating_point() and tensor.dtype.itemsize == 2:
        return bytes_of(tensor).view(numpy.uint16).tolist()  # type: ignore[no-any-return]
    return tensor.flatten().tolist()
