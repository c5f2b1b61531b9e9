"""How a tensor's axes lie in a field. A permutation, or a reshape of whole axes, changes only this."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, Self

from fuseline.ir.builder import Builder
from fuseline.ir.layout import as_field
from fuseline.ir.operators import DeclinedError, total
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, RANK, Shape, Value

# A matrix with more rows than this is no batch of samples.
MOST_SAMPLES = 64


class Arrangement(NamedTuple):
    shape: Shape
    """The field's."""
    axes: tuple[Shape, ...]
    """For each of the tensor's axes, the field's that it runs through, the slowest first. Unit axes are in none."""

    @classmethod
    def in_order(cls, field: Shape, sizes: Sequence[int]) -> Self:
        """With the numbers in the field's own order."""
        return cls(field, (tuple(axis for axis in range(RANK) if field[axis] > 1),)).reshaped(sizes)

    @classmethod
    def of_tensor(cls, sizes: Sequence[int], rank: int | None = None) -> Self:
        """Each axis is one of the field's, after broadcasting to `rank` axes."""
        padded = (1,) * ((rank or 0) - len(sizes)) + tuple(sizes)
        return cls.in_order(as_field(padded), padded)

    @classmethod
    def of_rows(cls, leading: Sequence[int], channels: int) -> Self:
        """A tensor whose last axis is the channels. Its first is the batch, and those between are voxels."""
        has_batch = len(leading) > 1 or 1 < prod(leading) <= MOST_SAMPLES
        batch, *voxels = leading if has_batch else [1, *leading]
        extent = [1] * (RANK - DEPTH) + [size for size in voxels if size > 1]
        shape = (batch, channels, prod(extent[:-2]), *extent[-2:])
        order = tuple(axis for axis in (BATCH, *range(DEPTH, RANK), CHANNEL) if shape[axis] > 1)
        return cls(shape, (order,)).reshaped([prod(leading), channels])

    @property
    def sizes(self) -> Shape:
        """The tensor's."""
        return tuple(prod(self.shape[axis] for axis in group) for group in self.axes)

    @property
    def is_in_order(self) -> bool:
        order = [axis for group in self.axes for axis in group]
        return order == sorted(order) and all(len(group) < 2 for group in self.axes)

    def has_channels_at(self, axis: int) -> bool:
        return self.axes[axis] == (CHANNEL,) * (self.shape[CHANNEL] > 1)

    def permuted(self, order: Sequence[int]) -> Self:
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, sizes: Sequence[int]) -> Self:
        remaining, groups = [axis for group in self.axes for axis in group], []
        for size in sizes:
            group: list[int] = []
            while remaining and prod(self.shape[axis] for axis in group) < size:
                group.append(remaining.pop(0))
            groups.append(tuple(group))
        if (result := self._replace(axes=tuple(groups))).sizes != tuple(sizes) or remaining:
            raise DeclinedError("it splits an axis")
        return result

    def narrowed(self, sizes: Sequence[int]) -> Self:
        """For a tensor that broadcasts to this one."""
        padded = [1] * (len(self.axes) - len(sizes)) + list(sizes)
        groups = [group if size > 1 else () for group, size in zip(self.axes, padded, strict=True)]
        kept = {axis for group in groups for axis in group}
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(self.shape))
        return self._replace(shape=shape, axes=tuple(groups[len(groups) - len(sizes) :]))

    def with_channels(self, channels: int, axis: int) -> Self:
        """Of a tensor that has its channels at that axis."""
        groups = list(self.axes)
        groups[axis] = (CHANNEL,) * (channels > 1)
        return self._replace(shape=(self.shape[BATCH], channels, *self.shape[DEPTH:]), axes=tuple(groups))

    def strides(self, of_tensor: Sequence[int]) -> Shape:
        """The field's, in the tensor's memory."""
        strides = [0] * RANK
        for group, stride in zip(self.axes, of_tensor, strict=True):
            for index, axis in enumerate(group):
                strides[axis] = stride * prod(self.shape[faster] for faster in group[index + 1 :])
        return tuple(strides)


class Arranged(NamedTuple):
    field: Value
    arrangement: Arrangement

    @classmethod
    def in_order(cls, field: Value, sizes: Sequence[int] | None = None) -> Self:
        """As a tensor of these sizes, or else of the field's own."""
        return cls(field, Arrangement.in_order(field.shape, field.shape if sizes is None else sizes))


def total_along(builder: Builder, source: Arranged, axes: Iterable[int], mean: bool) -> Arranged:
    """The tensor's axes stay, as unit ones."""
    field, arrangement = source
    chosen = {axis % len(arrangement.axes) for axis in axes}
    result = total(builder, field, [axis for each in chosen for axis in arrangement.axes[each]], mean)
    return Arranged(result, arrangement.narrowed([1 if a in chosen else n for a, n in enumerate(arrangement.sizes)]))
