"""Runs a model's folds on windows, mirrored in every allowed way."""

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy

from fuseline.ir.dtypes import FLOAT32
from fuseline.ir.layout import channels_last
from fuseline.ir.memory import total_bytes
from fuseline.ir.terms import DEPTH, RANK
from fuseline.perf.machine import Machine
from fuseline.plan.constants import packed_bytes, split_off_constants
from fuseline.plan.options import options_for
from fuseline.runtime.arrays import Array
from fuseline.runtime.shelf import Shelf
from fuseline.scans import routines
from fuseline.scans.blending import Blend
from fuseline.scans.nnunet import network
from fuseline.scans.nnunet.folder import Model
from fuseline.scans.routines import Routine, as_field
from fuseline.scans.windows import Box
from fuseline.settings import read_settings

# Beyond the harmless bytes, weights are packed anew for each window while that adds at most this share to all that a
# window moves. With a 128³ patch, that saves about 500 MiB.
REPACKED_SHARE, HARMLESS_BYTES = 1 / 10, 64 << 20


class Ensemble:
    def __init__(self, model: Model, machine: Machine) -> None:
        self._folds, self._machine, architecture = list(model.folds.values()), machine, model.plans.architecture
        self._window = (*model.plans.patch, architecture.outputs)
        axes = [DEPTH + axis for axis in model.mirror_axes]
        self._mirrorings = [subset for size in range(len(axes) + 1) for subset in combinations(axes, size)]
        window, weights = (1, architecture.inputs, *model.plans.patch), self._folds[0].trunk
        layouts = (window, channels_last(window), FLOAT32), *map(routines.layout_of, weights)
        trunk = partial(network.trunk, architecture=architecture)
        program = routines.plan(trunk, layouts, options_for(machine, frozen=True))
        budget, moved = read_settings().packed_bytes, sum(total_bytes(each.arguments) for each in program.launches)
        kept = min(budget, packed_bytes(program) - int(REPACKED_SHARE * moved))
        once, always = split_off_constants(program, program.inputs[1:], max(kept, min(budget, HARMLESS_BYTES)))
        runner = routines.runner_for(program, machine)
        self._once, self._always = runner.for_part(once), runner.for_part(always)
        self._head = partial(network.head, architecture=architecture)
        # Folds come in turn, so of a few that were kept, none would still be there when it comes again.
        self._packed = Shelf[list[Array]](len(self._folds) if len(self._folds) * packed_bytes(once) <= budget else 1)
        self._locks: dict[int, threading.Lock] = {}

    def adder(self, blend: Blend, after_pass: Callable[[], None]) -> Callable[[int, Array, Box], None]:
        """A function that adds a fold's logits for a window to the blend."""
        head, count = Routine(self._head, self._machine, updates=True), len(self._mirrorings)
        mean = as_field(numpy.empty(self._window, numpy.float32)) if count > 1 else None

        def run(fold: int, window: Array, mirrored: tuple[int, ...], sums: Array, weights: Array) -> None:
            # Mirroring is only the order in which the window is cut out, and in which the head reads its input.
            own = self._folds[fold]
            features, *moments = self._always([numpy.flip(as_field(window), mirrored), *own.trunk, *self._pack(fold)])
            head(sums, weights, numpy.flip(features, mirrored), *moments, *own.head)
            after_pass()

        def add(fold: int, window: Array, box: Box) -> None:
            if mean is None:
                run(fold, window, (), *blend.operands(box, fold))
                return
            mean.fill(0)
            for mirrored in self._mirrorings:
                run(fold, window, mirrored, mean, numpy.full((1,) * RANK, 1 / count, numpy.float32))
            blend.add(box, mean, fold)

        return add

    def _pack(self, fold: int) -> list[Array]:
        # A forked child must not wait for a thread of its parent's.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if (packed := self._packed.get(fold)) is not None:
                return packed
            weights = dict(zip(self._always.program.inputs[1:], self._folds[fold].trunk, strict=False))
            once = self._once.program
            return self._packed.add(fold, packed_bytes(once), lambda: self._once([weights[v] for v in once.inputs]))
