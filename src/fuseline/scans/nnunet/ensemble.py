"""Runs a model's folds on windows, mirrored in every allowed way."""

import os
import threading
from functools import partial
from itertools import combinations

import numpy

from fuseline.ir.layout import channels_last
from fuseline.ir.memory import peak_bytes
from fuseline.ir.terms import DEPTH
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


class Ensemble:
    def __init__(self, model: Model, machine: Machine) -> None:
        self._folds, self._machine, architecture = model.folds, machine, model.plans.architecture
        axes = [DEPTH + axis for axis in model.mirror_axes]
        self.mirrorings = [subset for size in range(len(axes) + 1) for subset in combinations(axes, size)]
        window, weights = (1, architecture.inputs, *model.plans.patch), next(iter(model.folds.values())).trunk
        layouts = (window, channels_last(window)), *map(routines.layout_of, weights)
        trunk = partial(network.trunk, architecture=architecture)
        program = routines.plan(trunk, layouts, options_for(machine, frozen=True))
        once, always = split_off_constants(program, program.inputs[1:], read_settings().packed_bytes)
        runner = routines.runner_for(program, machine)
        self._once, self._always = runner.for_part(once), runner.for_part(always)
        self._head = partial(network.head, architecture=architecture)
        self._packed = Shelf[list[Array]](len(model.folds))
        self._locks: dict[int, threading.Lock] = {}
        self.peak_bytes = packed_bytes(once) + peak_bytes(always.instructions)

    def head(self) -> Routine:
        """For one scan, whose slab its code is made for."""
        return Routine(self._head, self._machine, updates=True)

    def add(self, fold: str, window: Array, mirrored: tuple[int, ...], head: Routine, blend: Blend, box: Box) -> None:
        """Mirroring is only the order in which the window is cut out, and in which the head reads its input."""
        weights = self._folds[fold]
        features, *moments = self._always([numpy.flip(as_field(window), mirrored), *weights.trunk, *self._pack(fold)])
        head(*blend.operands(box), numpy.flip(features, mirrored), *moments, *weights.head)

    def _pack(self, fold: str) -> list[Array]:
        # A forked child must not wait for a thread of its parent's.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if (packed := self._packed.get(fold)) is not None:
                return packed
            weights = dict(zip(self._always.program.inputs[1:], self._folds[fold].trunk, strict=False))
            once = self._once.program
            return self._packed.add(fold, packed_bytes(once), lambda: self._once([weights[v] for v in once.inputs]))
