"""Reshaping, joining, slicing and padding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch.fx import Node

from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.rules.registry import ALIASES, RESHAPES, aten, lowers, operands
from fuseline.ir import operators, selections
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.layout import as_field
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import CHANNEL, RANK, Function


@lowers(*ALIASES, *RESHAPES, aten.unsqueeze.default)
@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def reshape(lowering: Lowering, x: Node, *_: Any) -> Fields:
    if not (known := lowering.arranged(x)):
        raise DeclinedError("its operand is in memory, where strides say the same")
    return Arranged(known.field, known.arrangement.reshaped(lowering.result_shape))


@lowers(aten.permute.default)
def permute(lowering: Lowering, x: Node, order: list[int]) -> Fields:
    if not (known := lowering.arranged(x)):
        known = Arranged.in_order(lowering.field(x), example_of(x).shape)
    return Arranged(known.field, known.arrangement.permuted(order))


@lowers(aten.transpose.int, aten.t.default)
def transpose(lowering: Lowering, x: Node, first: int = 0, second: int = -1) -> Fields:
    if order := list(range(example_of(x).dim())):
        order[first], order[second] = order[second], order[first]
    return permute(lowering, x, order)


@lowers(aten.expand.default)
def expand(lowering: Lowering, x: Node, sizes: list[int], implicit: bool = False) -> Fields:
    return lowering.builder.apply(Function.COPY, *operands(lowering, x), shape=as_field(lowering.result_shape))


@lowers(aten.cat.default)
def concatenate(lowering: Lowering, pieces: list[Node], axis: int = 0) -> Fields:
    _require_channels(axis, len(lowering.result_shape))
    return lowering.builder.concatenate([lowering.field(piece) for piece in pieces])


@lowers(aten.repeat.default)
def repeat(lowering: Lowering, x: Node, repeats: list[int]) -> Fields:
    return operators.repeat(lowering.builder, lowering.field(x, len(repeats)), as_field(lowering.result_shape))


@lowers(aten.split.Tensor, aten.split_with_sizes.default)
def split(lowering: Lowering, x: Node, sizes: int | list[int], axis: int = 0) -> Fields:
    _require_channels(axis, example_of(x).dim())
    lengths = [piece.shape[CHANNEL] for piece in lowering.node.meta["val"]]
    starts = accumulate([0, *lengths])
    return [lowering.builder.channel_slice(lowering.field(x), *piece) for piece in zip(starts, lengths, strict=False)]


def _require_channels(axis: int, rank: int) -> None:
    if rank < 2 or axis % rank != CHANNEL:
        raise DeclinedError(f"only the channel axis is fused, and this is axis {axis} of {rank}")


@lowers(aten.slice.Tensor)
def take_slice(
    lowering: Lowering, x: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Fields:
    return _select(lowering, x, {axis: range(example_of(x).shape[axis])[start:end:step]})


@lowers(aten.slice_backward.default)
def slice_backward(
    lowering: Lowering, gradient: Node, sizes: list[int], axis: int, start: int, end: int, step: int
) -> Fields:
    length = sizes[axis]
    taken = range(length)[start:end:step]
    # Sources outside the gradient give zeros. Only an unbroken range of them can be fused along the channels.
    sources: Sequence[int] = range(-taken.start, length - taken.start)
    if step != 1:
        sources = [taken.index(index) if index in taken else -1 for index in range(length)]
    return _select(lowering, gradient, {axis: sources})


@lowers(aten.constant_pad_nd.default)
def constant_pad(lowering: Lowering, x: Node, amounts: list[int], value: float = 0) -> Fields:
    by_axis = {-1 - index: pair for index, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True))}
    return _select(lowering, x, selections.padded(example_of(x).shape, by_axis), value)


@lowers(aten.roll.default)
def roll(lowering: Lowering, x: Node, shifts: list[int], axes: Sequence[int] = ()) -> Fields:
    if not axes or not (sizes := example_of(x).shape):
        raise DeclinedError("it rolls the flattened tensor")
    positions = {axis % len(sizes): list(range(sizes[axis])) for axis in axes}
    for axis, shift in zip(axes, shifts, strict=True):
        before = positions[axis % len(sizes)]
        positions[axis % len(sizes)] = [before[(index - shift) % len(before)] for index in range(len(before))]
    return _select(lowering, x, positions)


def _select(lowering: Lowering, x: Node, positions: selections.Positions, fill: float = 0) -> Fields:
    lowering.require_field(example := example_of(x))
    from_windows = x.target in RESHAPES and example_of(x.all_input_nodes[0]).dim() > RANK
    fitting = selections.arrangement_for(tuple(example.shape), positions, lowering.arranged(x), from_windows)
    arrangement = fitting or Arrangement.of_tensor(example.shape)
    return selections.select(
        lowering.builder, Arranged(lowering.field_as(x, arrangement), arrangement), positions, fill
    )
