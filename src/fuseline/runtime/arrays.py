"""NumPy arrays as a program's buffers."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from fuseline.ir.dtypes import DType
from fuseline.ir.layout import reach, significant
from fuseline.ir.program import Fallback
from fuseline.ir.terms import Shape, Value
from fuseline.runtime.pool import LINE_BYTES, Pool, pool
from fuseline.runtime.threads import Dispatch, best_threads

Array = NDArray[Any]


def empty(value: Value) -> Array:
    if (array := lent_by(pool, value)) is not None:
        return array
    padded = numpy.empty(_form(value.shape, value.strides, value.dtype).size + LINE_BYTES, numpy.uint8)
    aligned = numpy.frombuffer(padded[-address(padded) % LINE_BYTES :].data, numpy.uint8)
    return numpy.ndarray(value.shape, value.dtype.name, aligned, 0, _bytes(value))


def lent_by(lender: Pool, value: Value) -> Array | None:
    """None where `Pool.lend` gives that."""
    size, dtype, strides = _form(value.shape, value.strides, value.dtype)
    if (block := lender.lend(size)) is None:
        return None
    # Through a memory view, as NumPy would skip the lent slice and hold on to the pool's block behind it.
    return numpy.ndarray(value.shape, dtype, numpy.frombuffer(block.data, numpy.uint8), 0, strides)


class _Form(NamedTuple):
    size: int
    dtype: numpy.dtype[Any]
    strides: Shape


@lru_cache(maxsize=4096)
def _form(shape: Shape, strides: Shape | None, dtype: DType) -> _Form:
    """In bytes."""
    steps = tuple(stride * dtype.itemsize for stride in strides or ())
    return _Form(reach(shape, strides or ()) * dtype.itemsize, numpy.dtype(dtype.name), steps)


def address(buffer: Array) -> int:
    return int(buffer.__array_interface__["data"][0])


def view(buffer: Array, value: Value) -> Array:
    return numpy.ndarray(value.shape, value.dtype.name, buffer.base, 0, _bytes(value))


def conform(value: Value, array: Array, /) -> Array:
    """The same numbers in the value's layout and in this machine's byte order."""
    if array.shape != value.shape or array.dtype.name != value.dtype.name:
        raise RuntimeError(f"a program planned for {value.dtype} {value.shape} got {array.dtype} {array.shape}")
    same_layout = significant(value.shape, array.strides) == significant(value.shape, _bytes(value))
    if (same_layout and array.dtype.isnative) or not array.size:
        return array
    copy = empty(value)
    copy[...] = array
    return copy


class ArrayFrontend:
    """The frontend of a program that has no fallbacks, and its kernels' resources."""

    empty, conform = staticmethod(empty), staticmethod(conform)
    address, view = staticmethod(address), staticmethod(view)

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def threads(self) -> tuple[int, Dispatch]:
        return best_threads(self._threads)

    def profiler(self) -> None:
        return None

    def function(self, fallback: Fallback) -> Callable[..., Sequence[Any]]:
        raise RuntimeError(f"nothing here runs {fallback.operation.name}")


def _bytes(value: Value) -> tuple[int, ...]:
    return _form(value.shape, value.strides, value.dtype).strides
