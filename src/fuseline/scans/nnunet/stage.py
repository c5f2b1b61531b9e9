"""One trained configuration's way from a scan to its labels. A cascade has several stages."""

from collections.abc import Callable, Sequence
from math import prod

import numpy

from fuseline import process
from fuseline.perf.machine import Machine, current_machine
from fuseline.runtime.arrays import Array
from fuseline.scans.blending import Blend, Results, Sums
from fuseline.scans.nnunet.ensemble import Ensemble
from fuseline.scans.nnunet.folder import Model
from fuseline.scans.nnunet.preparing import Grid, Prepared
from fuseline.scans.slab import Slab
from fuseline.scans.windows import Windows, nnunet_weights, replaced, spread_evenly

SPARE_BYTES = 512 << 20
# Of one channel of a slab, while it is resampled.
WORKING_COPIES = 2


class Stage:
    def __init__(self, model: Model, step: float, threads: int | None) -> None:
        self.model, self.step, self._threads = model, step, threads
        self._ensemble: Ensemble | None = None

    def machine(self) -> Machine:
        return current_machine(self._threads)

    def ensemble(self) -> Ensemble:
        """Compiled when it is first needed, so that a bad scan is refused before."""
        self._ensemble = self._ensemble or Ensemble(self.model, self.machine())
        return self._ensemble


class Job:
    """A stage's work on one scan, whose channels and spacing are in the reader's order of axes."""

    def __init__(self, stage: Stage, channels: Sequence[Array], spacing: Sequence[float], probabilities: bool) -> None:
        self._stage, self._has_probabilities, plans = stage, probabilities, stage.model.plans
        self._shape, self._channels = channels[0].shape, [channel.transpose(plans.transpose) for channel in channels]
        self._grid = grid = Grid(self._channels, [spacing[axis] for axis in plans.transpose], plans)
        folds, inputs, outputs = len(stage.model.folds), plans.architecture.inputs, plans.architecture.outputs
        windows = spread_evenly(grid.resampled, plans.patch, stage.step)
        self._windows, self._sums = _choose_sums(windows, folds, outputs, stage.machine())
        self.passes = len(windows) * folds << len(stage.model.mirror_axes)
        whole = sum(channel.nbytes for channel in channels) + prod(self._shape) * (2 + 4 * outputs * probabilities)
        slabs = Sums().bytes_for(self._windows, inputs + WORKING_COPIES) + self._sums.bytes_for(self._windows, outputs)
        advice = f"do without probabilities, or {grid.ADVICE}" if probabilities else grid.ADVICE
        process.require_memory(whole + slabs, str(grid), advice)

    def run(self, earlier: Array | None, after_pass: Callable[[], None]) -> tuple[Array, Array | None]:
        """The labels, and the probabilities if they are wanted. `earlier` are the previous stage's labels."""
        plans, windows = self._stage.model.plans, self._windows
        earlier = None if earlier is None else earlier.transpose(plans.transpose)
        prepared, (labels, probabilities) = Prepared(self._channels, earlier, self._grid, plans), self._empty_results()
        blend = self._blend(labels, probabilities)
        add, scan = self._stage.ensemble().adder(blend, after_pass), Slab(windows, plans.architecture.inputs)
        along = windows.inner[windows.axis]
        filled = along.start
        for start in blend.rows():
            scan.move_to(start)
            new = slice(filled, filled := min(start + plans.patch[windows.axis], along.stop))
            prepared.fill(scan[replaced(windows.inner, windows.axis, new)], windows.axis, new.start - along.start)
            # Fold by fold, so that weights which the budget cannot keep are packed once for a whole row.
            for fold in range(len(self._stage.model.folds)):
                for box in windows.row(start):
                    add(fold, scan[box], box)
        return labels, probabilities

    def _empty_results(self) -> tuple[Array, Array | None]:
        """What is cropped away stays background."""
        plans = self._stage.model.plans
        is_narrow = max([*plans.foreground, *(plans.regions or ())]) < numpy.iinfo(numpy.uint8).max
        labels = numpy.zeros(self._shape, numpy.uint8 if is_narrow else numpy.uint16)
        if not self._has_probabilities:
            return labels, None
        probabilities = numpy.zeros((plans.architecture.outputs, *self._shape), numpy.float32)
        probabilities[0] = plans.regions is None
        return labels, probabilities

    def _blend(self, labels: Array, probabilities: Array | None) -> Blend:
        plans, crop = self._stage.model.plans, self._grid.crop
        if probabilities is not None:
            probabilities = probabilities.transpose(0, *(1 + axis for axis in plans.transpose))[(slice(None), *crop)]
        taps, is_rounded = self._grid.taps_back(plans.for_logits), not plans.for_logits.is_pytorch
        results = Results(labels.transpose(plans.transpose)[crop], taps, plans.regions, probabilities, is_rounded)
        weights, outputs = nnunet_weights(plans.patch), plans.architecture.outputs
        return Blend(self._windows, weights, outputs, self._sums, results, self._stage.machine())


def _choose_sums(windows: Windows, folds: int, channels: int, machine: Machine) -> tuple[Windows, Sums]:
    """nnU-Net's own way, in float16 for each fold and in its order of windows, unless that costs too much memory.

    Its rounding decides near ties, which can be more than a thousandth of the voxels.
    """
    same, least = (windows.in_order(), Sums(folds, "float16")), (windows.with_smallest_rows(), Sums())
    same_bytes, least_bytes = (sums.bytes_for(walk, channels) for walk, sums in (same, least))
    return same if machine.target.stores_float16 and same_bytes <= least_bytes + SPARE_BYTES else least
