"""Several batch axes, which are folded into rows on the way in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.concepts.evidence import Value


def fold_batch(arguments: Sequence[Mapping[str, Value]], axes: int) -> tuple[tuple[int, ...], list[dict[str, Any]]]:
    """The shape that the first axes of all values broadcast to, and the values with one axis in their place."""
    if not isinstance(axes, int) or axes < 1:
        raise ValueError(f"batch_axes is a whole number above zero, not {axes!r}")
    arrays = [{name: _as_array(value) for name, value in values.items()} for values in arguments]
    shape = (1,) * axes
    for name, array in ((name, leaf) for values in arrays for name, value in values.items() for leaf in _leaves(value)):
        own = tuple(array.shape[:axes])
        if len(own) < axes or any(1 != size != other != 1 for size, other in zip(own, shape, strict=True)):
            raise ValueError(
                f"{name!r} has the shape {list(array.shape)}, and the batch so far {list(shape)}; with "
                f"batch_axes={axes}, each of a value's first {axes} axes has the batch's size or 1"
            )
        shape = numpy.broadcast_shapes(shape, own)
    return shape, [{name: _fold(value, shape) for name, value in values.items()} for values in arrays]


def _as_array(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {state: _as_array(weight) for state, weight in value.items()}
    return numpy.array(value, dtype=object) if isinstance(value, list | tuple) else value


def _leaves(value: Any) -> Iterator[Any]:
    """The arrays in it. All else stands for every row."""
    for leaf in value.values() if isinstance(value, Mapping) else [value]:
        if getattr(leaf, "shape", ()):
            yield leaf


def _fold(value: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(value, Mapping):
        return {state: _fold(weight, shape) for state, weight in value.items()}
    if not getattr(value, "shape", ()):
        return value
    whole = (*shape, *value.shape[len(shape) :])
    if isinstance(value, Tensor):
        return torch.broadcast_to(value, whole).flatten(0, len(shape) - 1)
    rows = numpy.broadcast_to(value, whole).reshape(numpy.prod(shape), *whole[len(shape) :]).copy()
    return rows.tolist() if rows.dtype == object else rows
