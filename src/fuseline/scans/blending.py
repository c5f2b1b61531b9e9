"""Adds up windows' logits in a slab, and turns each finished plane into labels. Whole logits never exist."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf

import numpy

from fuseline.ir import activations, operators
from fuseline.ir.builder import Builder
from fuseline.ir.terms import AxisMap, Value
from fuseline.perf.machine import Machine
from fuseline.runtime.arrays import Array
from fuseline.scans.resampling import Taps
from fuseline.scans.routines import Routine, as_field
from fuseline.scans.slab import Slab, replaced
from fuseline.scans.windows import Box, Windows


def add_weighted(builder: Builder, sums: Value, weights: Value, logits: Value) -> list[Value]:
    return [builder.multiply_add(logits, weights, sums)]


class Blend:
    """`taps` lead from the windows' volume to that of `labels`, and have two sources at most.

    Without `regions`, a voxel's label is its largest channel. With them, it is that of its last positive channel.
    `probabilities` are by [channel, depth, height, width].
    """

    def __init__(
        self,
        windows: Windows,
        weights: Array,
        channels: int,
        taps: Sequence[Taps],
        machine: Machine,
        labels: Array,
        *,
        regions: Sequence[int] | None = None,
        probabilities: Array | None = None,
    ) -> None:
        self._windows, self._along, self._labels, self._probabilities = (
            windows,
            taps[windows.axis],
            labels,
            probabilities,
        )
        self._weights = weights[..., None]
        self._sums, self._totals = Slab(windows, channels), Slab(windows, 1)
        self._label_of = numpy.array(range(channels) if regions is None else [0, *regions], labels.dtype)
        self._numbers = numpy.arange(channels, dtype=numpy.float32).reshape(1, -1, 1, 1, 1)
        in_plane = (None, *(each.as_map() for axis, each in enumerate(taps) if axis != windows.axis))
        decide = partial(
            _decide, maps=in_plane, has_regions=regions is not None, has_probabilities=probabilities is not None
        )
        self._decide = Routine(decide, machine)
        self._done = 0

    def rows(self) -> Iterator[int]:
        """Their starts. The caller adds all windows of a row before it asks for the next."""
        starts, before = self._windows.starts[self._windows.axis], self._windows.inner[self._windows.axis].start
        for start, following in zip(starts, [*starts[1:], inf], strict=True):
            self._sums.move_to(start)
            self._totals.move_to(start)
            yield start
            while self._done < len(self._along.sources):
                entries = self._along.entries(self._done)
                if before + entries[-1][0] >= following:
                    break
                self._finish(self._done, entries)
                self._done += 1

    def operands(self, box: Box) -> tuple[Array, Array]:
        """The sums and weights for one `add_weighted`, which this counts."""
        self._totals[box][...] += self._weights
        return as_field(self._sums[box]), as_field(self._weights)

    def _finish(self, output: int, entries: list[tuple[int, float]]) -> None:
        axis, inner = self._windows.axis, self._windows.inner
        labels = numpy.moveaxis(self._labels, axis, 0)
        probabilities = None if self._probabilities is None else numpy.moveaxis(self._probabilities, axis + 1, 0)
        if output and entries == self._along.entries(output - 1) and probabilities is None:
            labels[output] = labels[output - 1]
            return
        operands = []
        for source, share in entries:
            box = replaced(inner, axis, slice(plane := inner[axis].start + source, plane + 1))
            sums, totals = (as_field(numpy.moveaxis(slab[box], axis, 0)) for slab in (self._sums, self._totals))
            operands += [sums, numpy.divide(share, totals, order="C")]
        choice, *rest = (result[0, :, 0] for result in self._decide(self._numbers, *operands))
        if not numpy.isfinite(choice).all():
            raise ValueError("the network's output holds NaN or infinity; check its weights and the scan's intensities")
        labels[output] = self._label_of[choice[0].astype(numpy.intp)]
        if probabilities is not None:
            probabilities[output] = rest[0]


def _decide(
    builder: Builder,
    numbers: Value,
    *operands: Value,
    maps: tuple[AxisMap | None, ...],
    has_regions: bool,
    has_probabilities: bool,
) -> list[Value]:
    """From planes of sums, each with its factor, to a position among the labels. That is infinite for a NaN."""
    logits = builder.multiply(*operands[:2])
    if operands[2:]:
        logits = builder.multiply_add(operands[2], operands[3], logits)
    if any(maps):
        logits = builder.resample(logits, maps)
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
