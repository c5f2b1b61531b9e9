"""Operators that every frontend has, from the IR's own few."""

import math
from collections.abc import Collection, Sequence

from fuseline.ir import activations, maps
from fuseline.ir.builder import Builder, Operand
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, AxisMap, Function, Shape, Statistic, Value, Window

ONE_VOXEL = Window((1, 1, 1), (1, 1, 1), (0, 0, 0))
"""With it, a convolution is a linear layer."""
WIDEST_MAX_POOL = 64
"""The taps along a row are unrolled, and LLVM's time grows faster than their number."""


class DeclinedError(Exception):
    """Says why an operator, or a whole graph, is left to the frontend."""


def field_axis(axis: int, rank: int) -> int:
    """Where a tensor's axis lies in its field."""
    if rank < 2:
        return CHANNEL
    return axis % rank if axis % rank < DEPTH else axis % rank + RANK - rank


def per_axis(numbers: Sequence[int], axes: int, fill: int = 1) -> Shape:
    """Along depth, height and width. One number stands for all the tensor's own axes."""
    return (*[fill] * (RANK - DEPTH - axes), *(list(numbers) * axes if len(numbers) == 1 else numbers))


def field_maps(matrices: Sequence[AxisMap | None]) -> list[AxisMap | None]:
    """Along depth, height and width, from those of a tensor's own voxel axes."""
    return [*[None] * (RANK - DEPTH - len(matrices)), *matrices]


def require_narrow_pool(taps: int) -> None:
    """Of a max pooling, along the width."""
    if taps > WIDEST_MAX_POOL:
        raise DeclinedError(f"its window is wider than {WIDEST_MAX_POOL} taps")


def require_softmax_across_channels(axis: int, rank: int) -> None:
    if field_axis(axis, rank) != CHANNEL:
        raise DeclinedError(f"softmax is only fused across channels, and this is across axis {axis}")


def power(builder: Builder, base: Value, exponent: complex) -> Value:
    if isinstance(exponent, complex) or abs(exponent) not in (0.5, 1, 2, 3):
        raise DeclinedError(f"only powers of ±1/2, ±1, ±2 and ±3 are fused, and this is {exponent}")
    result = builder.apply(Function.SQRT if abs(exponent) < 1 else Function.COPY, base)
    for _ in range(1, int(abs(exponent))):
        result = builder.multiply(result, base)
    return result if exponent > 0 else builder.divide(1.0, result)


def extreme(builder: Builder, left: Operand, right: Operand, largest: bool) -> Value:
    chosen = builder.select(builder.less(*((left, right) if largest else (right, left))), right, left)
    # A NaN on either side wins.
    return builder.select(builder.equal(right, right), chosen, right)


def total(builder: Builder, field: Value, axes: Collection[int], mean: bool = False) -> Value:
    shape = field.shape
    longer = {axis for axis in range(RANK) if shape[axis] > 1}
    reduced = longer.intersection(axes)
    if longer - reduced <= {BATCH, CHANNEL} and reduced - {CHANNEL}:
        group = shape[CHANNEL] if CHANNEL in reduced else 1
        summed, average = builder.reduce(Statistic.TOTAL, field, BATCH in reduced, group)
        result = average if mean else summed
        return builder.channel_slice(result, 0, 1) if group > 1 else result
    if BATCH in reduced:
        raise DeclinedError("a sum over the batch is only fused together with all voxels")
    if CHANNEL in reduced:
        field = builder.reduce_channels(field)
    field = builder.resample(field, [maps.total(shape[a]) if a in reduced else None for a in range(DEPTH, RANK)])
    return builder.divide(field, math.prod(shape[axis] for axis in reduced)) if mean else field


def softmax(builder: Builder, field: Value, logarithm: bool) -> Value:
    """Across the channels."""
    if field.shape[CHANNEL] == 2:
        # Foreground and background would leave the vectors of a reduction nearly empty.
        first, second = (builder.channel_slice(field, channel, 1) for channel in range(2))
        largest = builder.select(builder.less(first, second), second, first)
        summed = builder.add(*(activations.exp(builder, builder.subtract(each, largest)) for each in (first, second)))
        grown = activations.exp(builder, shifted := builder.subtract(field, largest))
    else:
        shifted = builder.subtract(field, builder.reduce_channels(field, maximum=True))
        summed = builder.reduce_channels(grown := activations.exp(builder, shifted))
    return (
        builder.subtract(shifted, builder.apply(Function.LOG, summed)) if logarithm else builder.divide(grown, summed)
    )


def repeat(builder: Builder, field: Value, shape: Shape) -> Value:
    """As often along each axis as fills the shape."""
    if any(size not in (1, shape[axis]) for axis, size in enumerate(field.shape) if axis != CHANNEL):
        raise DeclinedError("only channels and unit axes are repeated in a kernel")
    if field.shape[CHANNEL] > 1:
        field = builder.concatenate([field] * (shape[CHANNEL] // field.shape[CHANNEL]))
    return builder.apply(Function.COPY, field, shape=shape)
