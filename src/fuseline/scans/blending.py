"""Adds up windows' logits in a slab, and turns each finished plane into labels. Whole logits never exist."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from math import inf, prod
from typing import NamedTuple

import numpy

from fuseline.ir import activations, operators
from fuseline.ir.builder import Builder
from fuseline.ir.terms import RANK, AxisMap, Value
from fuseline.perf.machine import Machine
from fuseline.runtime.arrays import Array
from fuseline.scans.resampling import Taps
from fuseline.scans.routines import Routine, as_field
from fuseline.scans.slab import Slab
from fuseline.scans.windows import Box, Windows, replaced


def add_weighted(builder: Builder, sums: Value, weights: Value, logits: Value | float = 1.0) -> list[Value]:
    return [builder.cast(builder.multiply_add(logits, weights, sums), sums.dtype)]


class Sums(NamedTuple):
    """How logits are added up: in so many separate slabs, whose results are averaged, and in which type."""

    slabs: int = 1
    dtype: str = "float32"

    def bytes_for(self, windows: Windows, channels: int) -> int:
        return prod(windows.slab) * (self.slabs * channels + 1) * numpy.dtype(self.dtype).itemsize


class Results(NamedTuple):
    """Where a blend writes to."""

    labels: Array
    taps: Sequence[Taps]
    """From the windows' volume to the labels', with two sources at most."""
    regions: Sequence[int] | None = None
    """A voxel's label is that of its last positive channel. Without regions, it is its largest channel."""
    probabilities: Array | None = None
    """By [channel, depth, height, width]."""
    is_rounded: bool = True
    """Whether logits are rounded to the sums' type after resampling."""


class Blend:
    def __init__(
        self, windows: Windows, weights: Array, channels: int, sums: Sums, results: Results, machine: Machine
    ) -> None:
        self._windows, self._results, self._along = windows, results, results.taps[windows.axis]
        self._weights, self._totals = as_field(weights[..., None]), Slab(windows, 1, sums.dtype)
        self._slabs = [Slab(windows, channels, sums.dtype) for _ in range(sums.slabs)]
        self._label_of = numpy.array(range(channels) if results.regions is None else [0, *results.regions])
        self._numbers = numpy.arange(channels, dtype=numpy.float32).reshape(1, -1, 1, 1, 1)
        decide = partial(
            _decide,
            slabs=sums.slabs,
            maps=(None, *(each.as_map() for axis, each in enumerate(results.taps) if axis != windows.axis)),
            is_rounded=results.is_rounded,
            has_regions=results.regions is not None,
            has_probabilities=results.probabilities is not None,
        )
        self._decide, self._add = Routine(decide, machine), Routine(add_weighted, machine, updates=True)

    def rows(self) -> Iterator[int]:
        """Their starts. The caller adds all windows of a row before it asks for the next."""
        starts, before = self._windows.starts[self._windows.axis], self._windows.inner[self._windows.axis].start
        output = 0
        for start, following in zip(starts, [*starts[1:], inf], strict=True):
            for slab in (*self._slabs, self._totals):
                slab.move_to(start)
            yield start
            while output < len(self._along.sources) and before + self._along.entries(output)[-1][0] < following:
                self._finish(output)
                output += 1

    def add(self, box: Box, logits: Array, member: int = 0) -> None:
        self._add(*self.operands(box, member), logits)

    def operands(self, box: Box, member: int = 0) -> tuple[Array, Array]:
        """For a caller that runs `add_weighted` itself. The members of an ensemble take the slabs in turn."""
        if (slab := member % len(self._slabs)) == 0:
            self._add(as_field(self._totals[box]), self._weights)
        return as_field(self._slabs[slab][box]), self._weights

    def _finish(self, output: int) -> None:
        axis, inner, entries = self._windows.axis, self._windows.inner, self._along.entries(output)
        labels, probabilities = numpy.moveaxis(self._results.labels, axis, 0), self._results.probabilities
        if output and entries == self._along.entries(output - 1) and probabilities is None:
            labels[output] = labels[output - 1]
            return
        operands = []
        for source, share in entries:
            box = replaced(inner, axis, slice(plane := inner[axis].start + source, plane + 1))
            operands.append(numpy.full((1,) * RANK, share, numpy.float32))
            operands += [as_field(numpy.moveaxis(slab[box], axis, 0)) for slab in (self._totals, *self._slabs)]
        choice, *rest = (result[0, :, 0] for result in self._decide(self._numbers, *operands))
        if not numpy.isfinite(choice).all():
            raise ValueError("the network's output holds NaN or infinity; check its weights and the scan's intensities")
        labels[output] = self._label_of[choice[0].astype(numpy.intp)]
        if probabilities is not None:
            numpy.moveaxis(probabilities, axis + 1, 0)[output] = rest[0]


def _decide(
    builder: Builder,
    numbers: Value,
    *operands: Value,
    slabs: int,
    maps: tuple[AxisMap | None, ...],
    is_rounded: bool,
    has_regions: bool,
    has_probabilities: bool,
) -> list[Value]:
    """A position among the labels, which is infinite for a NaN, and perhaps the probabilities.

    The operands are, for each plane that is read, its share, its total of weights and its sums in each slab.
    Logits are rounded to the sums' type wherever nnU-Net stores them.
    """
    rounded, shares = partial(builder.cast, dtype=operands[-1].dtype), []
    for first in range(0, len(operands), 2 + slabs):
        share, totals, *sums = operands[first : first + 2 + slabs]
        means = [rounded(builder.divide(each, totals)) for each in sums]
        total = reduce(lambda left, right: rounded(builder.add(left, right)), means)
        shares.append(builder.multiply(rounded(builder.divide(total, slabs)) if slabs > 1 else total, share))
    logits = builder.resample(reduce(builder.add, shares), maps)
    logits = rounded(logits) if is_rounded else logits
    if has_regions:
        claims = builder.select(builder.less(0.0, logits), builder.add(numbers, 1.0), 0.0)
    else:
        # Negated, so that the first of equal channels wins.
        is_largest = builder.equal(logits, builder.reduce_channels(logits, maximum=True))
        claims = builder.select(is_largest, builder.subtract(0.0, numbers), -inf)
    best = builder.reduce_channels(builder.select(builder.less(logits, inf), claims, inf), maximum=True)
    choice = best if has_regions else builder.subtract(0.0, best)
    if not has_probabilities:
        return [choice]
    return [choice, activations.sigmoid(builder, logits) if has_regions else operators.softmax(builder, logits, False)]
