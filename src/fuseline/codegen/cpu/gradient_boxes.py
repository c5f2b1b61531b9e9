"""The way of a weight gradient's task through its share of the boxes, dense or depthwise."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from fuseline.codegen.cpu.code import Index, Register
from fuseline.codegen.cpu.flat_outputs import equal_where_flat
from fuseline.codegen.cpu.lookahead import Lookahead
from fuseline.codegen.cpu.staging import (
    Channels,
    Place,
    Side,
    each_box_of_share,
    locate_box,
    next_box_of_share,
    parts_of,
)
from fuseline.codegen.cpu.winograd import gradient_matrices, input_matrices
from fuseline.ir.kernels import Correlate, CorrelateGradient


class StagedBox(NamedTuple):
    place: Place
    sums: Register
    """Those of the task's share."""
    has_sums: Register
    """Whether an earlier box has written them."""
    lookahead: Lookahead


def stage_each_box(
    kernel: CorrelateGradient,
    whole: Correlate | None,
    share: Index,
    sides: tuple[tuple[Side, Channels], tuple[Side, Channels]],
    turns: int,
    multiply: Callable[[StagedBox], None],
    run: int = 1,
) -> None:
    """`whole` is the correlation that the kernel is a part of, if any, and `multiply` emits the products of both.

    They give the lookahead `turns`. Whole runs of cells are staged, with zeros for what lies beyond the field.
    """
    (inputs, sources), (outputs, results) = sides
    task = inputs.task
    sums = task.offset(task.argument(kernel.argument), share * kernel.filters.elements)
    with each_box_of_share(task, kernel, share) as (number, has_sums):
        place = locate_box(task, kernel, number)
        if run > 1:
            place = replace(place, cells=[*place.cells[:-1], (place.cells[-1] + (run - 1)) // run * run])
        inputs.load(kernel.prologue, place, sources)
        with equal_where_flat(whole, inputs, outputs, place, results) if whole else nullcontext():
            inputs.transform(input_matrices(kernel), place, sources, to_slots=True)
            outputs.load(kernel.gradient_prologue, place, results)
            outputs.transform(gradient_matrices(kernel), place, results, to_slots=True)
            upcoming = [outputs.upcoming(whole.epilogue, place, results)] if whole else []
            upcoming += next_box_of_share(task, kernel, number, *sides)
            multiply(StagedBox(place, sums, has_sums, Lookahead(task, kernel, upcoming, turns)))
        if whole:
            outputs.run(whole.epilogue, place, results, parts_of(whole, place))
