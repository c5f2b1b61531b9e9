"""Attention whose scores never reach memory. Operands are tensors of three batch axes, tokens and features."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul

from fuseline.ir.arrangements import Arranged
from fuseline.ir.builder import Builder
from fuseline.ir.layout import ceil_divide, dense_strides
from fuseline.ir.terms import Attention, Shape, Value

BATCH_AXES = 3
# Queries lie along the vectors, and fewer would leave those mostly empty.
FEWEST_QUERIES = 12
# Each task has memory of its own for what it shares with others, so there are only enough to keep threads busy.
TASKS_PER_THREAD = 3
SMALLEST_SHARE = 64
_QUERIES_INNERMOST = 3, 4, 2, 1, 0


def transposes_second(equation: str) -> bool | None:
    """Of an einsum that multiplies two batches of matrices. None for any other."""
    sources, _, result = equation.replace(" ", "").partition("->")
    left, _, right = sources.partition(",")
    batch, row, column, inner = result[:-2], result[-2:-1], result[-1:], left[-1:]
    if left != batch + row + inner or not (row and (result + inner).isalpha()) or len({*result, inner}) <= len(result):
        return None
    return {batch + inner + column: False, batch + column + inner: True}.get(right)


def common_batch(batches: Sequence[Shape]) -> Shape | None:
    """Three axes into which each of these shapes of one batch splits, if there are such."""
    ends = sorted({1, *(end for batch in batches for end in accumulate(batch, mul))})
    if len(ends) > BATCH_AXES + 1 or any(outer % inner for inner, outer in pairwise(ends)):
        return None
    return (1,) * (BATCH_AXES + 1 - len(ends)) + tuple(outer // inner for inner, outer in pairwise(ends))


def as_operand(builder: Builder, source: Arranged, is_addend: bool) -> Value:
    """In memory. Kernels read the others with any strides, but an addend along its queries."""
    field, arrangement = source
    if field.strides is not None and not is_addend:
        return field
    sizes = arrangement.sizes
    strides = dense_strides(sizes, _QUERIES_INNERMOST if is_addend else None)
    return builder.export_as(field, arrangement.strides(strides), sizes, strides)


def attend(builder: Builder, operands: Sequence[Value], scale: float, sizes: Shape) -> Value:
    """softmax(scale · queries · keysᵀ + addends) · values, as a dense tensor of these sizes.

    The operands are queries, keys, values and then addends.
    """
    shape = (*operands[0].shape[:-1], operands[2].shape[-1])
    result = builder.tensor(shape, dense_strides(shape))
    builder.external(Attention(scale), operands, [result])
    return builder.alias(result, sizes, dense_strides(sizes))


def gradient_shares(
    builder: Builder, gradient: Value, operands: Sequence[Value], scale: float, learning: int | None, threads: int
) -> list[Value]:
    """Of the queries, the keys, the values and the operand `learning`. All but the first have still to be summed.

    Those of keys and values have a first axis of shares. The addend's has a share for each place along its batch axes.
    """
    queries, keys, values = (operand.shape for operand in operands[:3])
    parts = list(queries[:BATCH_AXES])
    if learning is not None:
        shared = [axis for axis in range(BATCH_AXES) if operands[learning].shape[axis] == 1]
        parts = list(operands[learning].shape[:BATCH_AXES])
        for axis in shared:
            parts[axis] = _parts(queries[axis], prod(parts), threads)
    parts.append(_parts(ceil_divide(queries[-2], SMALLEST_SHARE), prod(parts), threads))
    shapes: list[Shape] = [queries, (parts[-1], *keys), (parts[-1], *values)]
    results = [builder.tensor(shape, dense_strides(shape)) for shape in shapes]
    if learning is not None:
        shape = (*parts[:BATCH_AXES], queries[-2], keys[-2])
        results.append(builder.tensor(shape, dense_strides(shape, _QUERIES_INNERMOST)))
    builder.external(Attention(scale, tuple(parts)), [gradient, *operands], results)
    return results


def _parts(length: int, tasks: int, threads: int) -> int:
    """Into how many to cut an axis, if there are so many tasks without that."""
    if tasks % threads == 0:
        return 1
    return min(
        length, threads * ceil_divide(TASKS_PER_THREAD, tasks), ceil_divide(4 * TASKS_PER_THREAD * threads, tasks)
    )
