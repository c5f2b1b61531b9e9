"""Arithmetic on shapes and strides."""

from collections.abc import Iterable, Sequence
from math import prod

from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, HEIGHT, RANK, WIDTH, Shape, Value

LINE_FLOATS = 16
"""float32 numbers in a cache line."""
TYPICAL_VOXELS = 1 << 18


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def next_power_of_two(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def as_field(numbers: Sequence[int], fill: int = 1) -> Shape:
    """Spreads a tensor's sizes or strides over a field's five axes. A vector lies along the channels."""
    if len(numbers) < 2:
        return (fill, *(numbers or (fill,)), fill, fill, fill)
    return (*numbers[:2], *(fill,) * (RANK - len(numbers)), *numbers[2:])


def dense_strides(shape: Sequence[int], innermost_first: Iterable[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if innermost_first is None else innermost_first:
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's lowest address to its highest, both included."""
    return 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=False))


def typical_batch(shapes: Iterable[Sequence[int]]) -> int:
    """The batch size that goes with inputs of these shapes: people take few large samples, or many small ones.

    Plans are made for it in place of any real size but one, so that a short last batch needs no new code.
    """
    voxels = max((prod(shape[DEPTH:]) for shape in shapes), default=1)
    return min(32, max(2, next_power_of_two(TYPICAL_VOXELS // max(voxels, 1))))


def planned(shape: Shape, batch: int) -> Shape:
    """A field's shape at the typical batch size."""
    return shape if shape[BATCH] == 1 else (batch, *shape[CHANNEL:])


def planned_bytes(field: Value, batch: int) -> float:
    return field.stored_bytes / field.elements * prod(planned(field.shape, batch))


def channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, (CHANNEL, WIDTH, HEIGHT, DEPTH, BATCH))


def significant(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides with zero on unit axes, where they mean nothing: equal layouts then compare equal."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    return significant(shape, strides) == significant(shape, channels_last(shape))


def step_in_planes(strides: Shape) -> int:
    """From voxel to voxel along the width, if each channel is a plane of its own, and else zero.

    Kernels whose vectors run along the channels transpose such a field in registers, or gather it if the step is long.
    """
    return strides[WIDTH] if 0 < strides[WIDTH] < strides[CHANNEL] else 0


def voxel_stride(shape: Shape, strides: Shape) -> int | None:
    """The one stride that walks all voxels in order, if there is one."""
    axes = [axis for axis in (WIDTH, HEIGHT, DEPTH) if shape[axis] > 1]
    step = expected = strides[axes[0]] if axes else 0
    for axis in axes:
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return step
