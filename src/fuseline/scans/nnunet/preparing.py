"""From a scan to what its network sees: cropped, normalised and resampled, a few planes at a time."""

from collections.abc import Iterator, Sequence
from math import inf, prod, sqrt

import numpy

from fuseline.ir.terms import Shape
from fuseline.runtime.arrays import Array
from fuseline.scans.nnunet.plans import Normalization, Plans
from fuseline.scans.resampling import Resampler, Taps
from fuseline.scans.windows import Box, replaced

# No scanner is this much coarser or finer than another, and metres are a thousand times off.
FARTHEST_SPACING = 200
# Ten whole bodies at half a millimetre. A thin slab of more might still fit, and would then run for weeks.
MOST_VOXELS = 40 * 10**9
SMALLEST_DIVISOR = 1e-8
# Enough for the 28 planes that a spline reads around them not to dominate.
PLANES_AT_ONCE = 32

_WHOLE = (slice(None),) * 3


class Grid:
    """Where a scan's voxels lie, and where the network's do. It is quick, so that a bad scan is refused early."""

    def __init__(self, channels: Sequence[Array], spacing: Sequence[float], plans: Plans) -> None:
        self.crop = _nonzero_box(channels)
        self.cropped: Shape = channels[0][self.crop].shape
        self.source, self.target = spacing, (*spacing[: 3 - len(plans.spacing)], *plans.spacing)
        ratios = [old / new for old, new in zip(spacing, self.target, strict=True)]
        self.resampled = tuple(round(ratio * size) for ratio, size in zip(ratios, self.cropped, strict=True))
        is_near = 1 / FARTHEST_SPACING < min(ratios) <= max(ratios) < FARTHEST_SPACING
        if not is_near or not 0 < prod(self.resampled) <= MOST_VOXELS:
            beyond = ", more than memory can hold" * (prod(self.resampled) > MOST_VOXELS)
            raise ValueError(f"{self} comes to {_by(self.resampled)} voxels{beyond}; {self.ADVICE}")

    ADVICE = "check that its spacing is in millimetres, and not in metres or micrometres"

    def __str__(self) -> str:
        return (
            f"a scan of {_by(self.cropped)} voxels with the spacing {_by(self.source)}, "
            f"resampled to the model's {_by(self.target)},"
        )

    def taps_back(self, resampler: Resampler) -> list[Taps]:
        return resampler.taps(self.resampled, self.cropped, resampler.separate_axis(self.target, self.source))


class Prepared:
    """`earlier` are the labels of a cascade's previous stage, which add a channel each."""

    def __init__(self, channels: Sequence[Array], earlier: Array | None, grid: Grid, plans: Plans) -> None:
        self._channels, self._grid, self._plans = [channel[grid.crop] for channel in channels], grid, plans
        self._earlier = None if earlier is None else earlier[grid.crop]
        needs_mask = earlier is not None or any(each.is_masked for each in plans.normalizations)
        self._mask = _filled_mask(self._channels) if needs_mask else None
        if self._mask is not None and self._earlier is not None:
            self._mask |= self._earlier > 0
        self._normalizations = list(map(self._measured, self._channels, plans.normalizations))
        resampler = plans.for_scans
        self._separate = resampler.separate_axis(grid.source, grid.target)
        self._taps = resampler.taps(grid.cropped, grid.resampled, self._separate)
        # Only a spline overshoots.
        overshoots = resampler.order > 1 and grid.cropped != grid.resampled
        self._ranges = [self._range(channel) if overshoots else None for channel in range(len(channels))]

    def fill(self, destination: Array, axis: int, first: int) -> None:
        """Writes the planes from `first` on, as [depth, height, width, channel]."""
        count = destination.shape[axis]
        for start in range(0, count, PLANES_AT_ONCE):
            stop = min(start + PLANES_AT_ONCE, count)
            part, planes = destination[replaced(_WHOLE, axis, slice(start, stop))], slice(first + start, first + stop)
            for channel in range(len(self._channels)):
                part[..., channel] = self._resampled(channel, axis, planes)
            if self._earlier is not None:
                part[..., len(self._channels) :] = self._labels(axis, planes)[..., None] == self._plans.foreground

    def _measured(self, channel: Array, normalization: Normalization) -> Normalization:
        if normalization.scheme == "ZScoreNormalization":
            mask = self._mask if normalization.is_masked else None

            def counted() -> Iterator[Array]:
                for index, plane in enumerate(channel):
                    yield (plane if mask is None else plane[mask[index]]).astype(numpy.float64)

            count = max(channel.size if mask is None else int(numpy.count_nonzero(mask)), 1)
            mean = float(sum(plane.sum() for plane in counted())) / count
            variance = sum(numpy.square(plane - mean).sum() for plane in counted()) / count
            return normalization._replace(mean=mean, deviation=sqrt(variance))
        if normalization.scheme in ("RescaleTo01Normalization", "RGBTo01Normalization"):
            low, high = float(channel.min()), float(channel.max())
            if normalization.scheme == "RescaleTo01Normalization":
                return normalization._replace(mean=low, deviation=high - low)
            if low < 0 or high > 255:
                raise ValueError(f"the model takes colours from 0 to 255, and the scan runs from {low:g} to {high:g}")
            return normalization._replace(deviation=255)
        return normalization

    def _normalized(self, channel: int, box: Box) -> Array:
        normalization, part = self._normalizations[channel], self._channels[channel][box].astype(numpy.float32)
        if normalization.low > -inf:
            part.clip(normalization.low, normalization.high, out=part)
        part -= normalization.mean
        part /= max(normalization.deviation, SMALLEST_DIVISOR)
        if normalization.is_masked and self._mask is not None:
            part *= self._mask[box]
        return part

    def _range(self, channel: int) -> tuple[Array, Array]:
        """Of each separate slice or else of the whole, as volumes with unit axes."""
        axis = self._separate or 0
        others, lows, highs = tuple({0, 1, 2} - {axis}), [], []
        for start in range(0, self._grid.cropped[axis], PLANES_AT_ONCE):
            part = self._normalized(channel, replaced(_WHOLE, axis, slice(start, start + PLANES_AT_ONCE)))
            lows.append(part.min(others, keepdims=True))
            highs.append(part.max(others, keepdims=True))
        low, high = numpy.concatenate(lows, axis), numpy.concatenate(highs, axis)
        return (low.min(keepdims=True), high.max(keepdims=True)) if self._separate is None else (low, high)

    def _resampled(self, channel: int, axis: int, planes: slice) -> Array:
        box, taps = _part(self._taps, axis, planes)
        part = self._normalized(channel, box)
        # The walked axis goes first, so that the planes around the wanted ones drop out at once.
        for each in sorted({0, 1, 2} - {self._separate}, key=lambda each: each != axis):
            part = taps[each].apply(part, each)
        if limits := self._ranges[channel]:
            part = part.clip(*(limit[box if self._separate == axis else _WHOLE] for limit in limits))
        return part if self._separate is None else taps[self._separate].apply(part, self._separate)

    def _labels(self, axis: int, planes: slice) -> Array:
        """The label whose indicator interpolates highest wins. Among equals, the nearest voxel's does.

        The PyTorch variant compares thousandths in float16, and takes the lowest of equals.
        """
        assert self._earlier is not None and self._mask is not None
        grid, resampler = self._grid, self._plans.for_labels
        separate = resampler.separate_axis(grid.source, grid.target)
        box, taps = _part(resampler.taps(grid.cropped, grid.resampled, separate), axis, planes)
        # What lies outside the scan competes as a label of its own.
        places = box, numpy.ix_(*_nearest(grid, axis, planes))
        labels, nearest = (self._earlier[place].astype(numpy.int32) - ~self._mask[place] for place in places)
        winners, best = nearest.copy(), numpy.zeros(nearest.shape)
        for label in numpy.unique(labels):
            score = (labels == label).astype(numpy.float64)
            for each in sorted(range(3), key=lambda each: each != axis):
                score = taps[each].apply(score, each)
            score = (1000 * score).astype(numpy.float16) if resampler.is_pytorch else score + 1e-12 * (nearest == label)
            winners[score > best] = label
            numpy.maximum(best, score, out=best)
        return winners


def _part(taps: Sequence[Taps], axis: int, planes: slice) -> tuple[Box, list[Taps]]:
    read, along = taps[axis].part(planes)
    return replaced(_WHOLE, axis, read), [along if each == axis else taps[each] for each in range(3)]


def _nearest(grid: Grid, axis: int, planes: slice) -> list[Array]:
    taps = Resampler(0).taps(grid.cropped, grid.resampled, None)
    return [each.sources[part, 0] for each, part in zip(taps, replaced(_WHOLE, axis, planes), strict=True)]


def _by(numbers: Sequence[float]) -> str:
    return " × ".join(f"{number:,}" if isinstance(number, int) else f"{number:g}" for number in numbers)


def _nonzero_box(channels: Sequence[Array]) -> Box:
    planes = numpy.any([channel.any((1, 2)) for channel in channels], 0)
    lines = numpy.any([channel.any(0) for channel in channels], 0)
    found = [numpy.flatnonzero(each) for each in (planes, lines.any(1), lines.any(0))]
    return tuple(slice(each[0], each[-1] + 1) for each in found) if planes.any() else _WHOLE


def _filled_mask(channels: Sequence[Array]) -> Array:
    from fuseline.scans.components import fill_holes

    mask = numpy.zeros(channels[0].shape, bool)
    for channel in channels:
        numpy.logical_or(mask, channel, out=mask)
    return mask if mask.all() else fill_holes(mask)
