"""One trained configuration's way from a scan to its labels. A cascade has several stages."""

from collections.abc import Callable, Sequence
from math import prod

import numpy

from fuseline import process
from fuseline.perf.machine import Machine, current_machine
from fuseline.runtime.arrays import Array
from fuseline.scans.blending import Blend
from fuseline.scans.nnunet.ensemble import Ensemble
from fuseline.scans.nnunet.folder import Model
from fuseline.scans.nnunet.preparing import Grid, Prepared
from fuseline.scans.slab import Slab, replaced, slab_bytes
from fuseline.scans.windows import nnunet_weights, spread_evenly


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
        self._windows = spread_evenly(grid.resampled, plans.patch, stage.step)
        self.passes = len(self._windows) * len(stage.model.folds) << len(stage.model.mirror_axes)
        inputs, outputs = plans.architecture.inputs, plans.architecture.outputs
        needed = sum(channel.nbytes for channel in channels) + prod(self._shape) * (2 + 4 * outputs * probabilities)
        advice = f"do without probabilities, or {grid.ADVICE}" if probabilities else grid.ADVICE
        process.require_memory(needed + slab_bytes(self._windows, inputs + outputs + 1), str(grid), advice)

    def run(self, earlier: Array | None, after_pass: Callable[[], None]) -> tuple[Array, Array | None]:
        """The labels, and the probabilities if they are wanted. `earlier` are the previous stage's labels."""
        plans, windows, grid = self._stage.model.plans, self._windows, self._grid
        prepared = Prepared(
            self._channels, None if earlier is None else earlier.transpose(plans.transpose), grid, plans
        )
        ensemble, outputs = self._stage.ensemble(), plans.architecture.outputs
        labels = numpy.zeros(
            self._shape, numpy.uint8 if max([*plans.foreground, *(plans.regions or ())]) < 255 else numpy.uint16
        )
        probabilities = cropped = None
        if self._has_probabilities:
            probabilities = numpy.zeros((outputs, *self._shape), numpy.float32)
            probabilities[0] = plans.regions is None
            cropped = probabilities.transpose(0, *(1 + axis for axis in plans.transpose))[:, *grid.crop]
        blend = Blend(
            windows,
            nnunet_weights(plans.patch),
            outputs,
            grid.taps_back(plans.for_logits),
            self._stage.machine(),
            labels.transpose(plans.transpose)[grid.crop],
            regions=plans.regions,
            probabilities=cropped,
        )
        scan, head, along = Slab(windows, plans.architecture.inputs), ensemble.head(), windows.inner[windows.axis]
        filled = along.start
        for start in blend.rows():
            scan.move_to(start)
            new = slice(filled, filled := min(start + plans.patch[windows.axis], along.stop))
            prepared.fill(scan[replaced(windows.inner, windows.axis, new)], windows.axis, new.start - along.start)
            # Fold by fold, so that weights which the budget cannot keep are packed once for a whole row.
            for fold in self._stage.model.folds:
                for box in windows.row(start):
                    for mirrored in ensemble.mirrorings:
                        ensemble.add(fold, scan[box], mirrored, head, blend, box)
                        after_pass()
        return labels, probabilities
