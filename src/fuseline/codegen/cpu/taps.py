"""Loops over a window's taps, and over the cells that meet them, less those that meet only padding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from math import gcd

from fuseline.codegen.cpu.boxes import Place
from fuseline.codegen.cpu.code import INDEX, Index
from fuseline.codegen.cpu.task import Task
from fuseline.ir.dead_taps import gradient_cells, live_tap_ranges
from fuseline.ir.kernels import Tiled
from fuseline.ir.tiling import IS_WIDTH, Cut


@contextmanager
def each_tap(
    task: Task, cuts: Sequence[Cut], phases: Sequence[Index], tile: Sequence[tuple[Index, int]] | None
) -> Iterator[tuple[list[Index], list[Index]]]:
    """Loops over the taps that these output phases use. It yields them, and the staged inputs that they meet.

    With the register tile's first cell and its cells along each axis, it skips those that meet only padding there.
    """
    with ExitStack() as loops:
        taps, inputs = [], []
        for number, (axis, phase) in enumerate(zip(cuts, phases, strict=True)):
            used = [axis.phase_taps(each) for each in range(axis.phases)]
            columns = zip(*((len(pairs), *(pairs or [(0, 0)])[0]) for pairs in used), strict=True)
            count, tap, first = (task.pick(column, phase) for column in columns)
            bounds: list[Index] = [0, count]
            if tile and (ranges := live_tap_ranges(axis, rows := tile[number][1])):
                ends = zip(*((each.start, each.stop) for each in ranges), strict=True)
                bounds = [task.pick(end, tile[number][0] // rows) for end in ends]
            index, common = (
                loops.enter_context(task.loop(bounds[0], bounds[1])),
                gcd(axis.axis.spread, axis.axis.dilation),
            )
            taps.append(tap + index * (axis.axis.spread // common))
            inputs.append(first + index * (axis.axis.dilation // common))
        yield taps, inputs


@contextmanager
def each_live_row(
    task: Task, kernel: Tiled, place: Place, taps: Sequence[Index], together: Sequence[int]
) -> Iterator[tuple[list[Index], Index, Index]]:
    """The rows of a box's cells that add to the weight gradient of these taps, and from where to where they do."""
    *outer, along = map(gradient_cells, kernel.cuts, together, IS_WIDTH)
    with ExitStack() as loops:
        cell = [loops.enter_context(task.loop(0, place.cells[0]))]
        for axis, live in enumerate(outer):
            cell.append(loops.enter_context(task.loop(0, place.cells[axis + 1])))
            if live:
                entry = taps[axis] * len(live[0]) + place.first_cells[axis + 1] + cell[-1]
                loops.enter_context(task.when(task.table(INDEX, list(chain(*live)))(entry) > 0))
        start: Index = 0
        stop, origin = place.cells[-1], place.first_cells[-1]
        if along:
            firsts = [each.index(True) if any(each) else 0 for each in along]
            ends = [first + sum(each) for first, each in zip(firsts, along, strict=True)]
            start = task.maximum(task.pick(firsts, taps[-1]) - origin, 0)
            stop = task.minimum(task.pick(ends, taps[-1]) - origin, stop)
        yield cell, start, stop
