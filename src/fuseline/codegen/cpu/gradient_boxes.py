"""The way of a weight gradient's task through its share of the boxes, dense or depthwise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from fuseline.codegen.cpu.boxes import Channels, Place, locate_box, parts_of
from fuseline.codegen.cpu.code import INDEX, Index, Register
from fuseline.codegen.cpu.flat_outputs import equal_where_flat
from fuseline.codegen.cpu.lookahead import Lookahead, Upcoming
from fuseline.codegen.cpu.staging import Side
from fuseline.codegen.cpu.task import Task
from fuseline.codegen.cpu.winograd import gradient_matrices, input_matrices
from fuseline.ir.kernels import Correlate, CorrelateGradient, Tiled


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
    with _each_box_of_share(task, kernel, share) as (number, has_sums):
        place = locate_box(task, kernel, number)
        if run > 1:
            place = replace(place, cells=[*place.cells[:-1], (place.cells[-1] + (run - 1)) // run * run])
        inputs.load(kernel.prologue, place, sources)
        with equal_where_flat(whole, inputs, outputs, place, results) if whole else nullcontext():
            inputs.transform(input_matrices(kernel), place, sources, to_slots=True)
            outputs.load(kernel.gradient_prologue, place, results)
            outputs.transform(gradient_matrices(kernel), place, results, to_slots=True)
            upcoming = [outputs.upcoming(whole.epilogue, place, results)] if whole else []
            upcoming += _next_box_of_share(task, kernel, number, *sides)
            multiply(StagedBox(place, sums, has_sums, Lookahead(task, kernel, upcoming, turns)))
        if whole:
            outputs.run(whole.epilogue, place, results, parts_of(whole, place))


@contextmanager
def _each_box_of_share(task: Task, kernel: Tiled, share: Index) -> Iterator[tuple[Index, Register]]:
    """The boxes that one share of a weight gradient sums, and whether one has gone before."""
    shares = task.tasks // (kernel.input_blocks * kernel.output_blocks)
    boxes = (task.batch + (kernel.schedule.box[0] - 1)) // kernel.schedule.box[0] * kernel.boxes_per_sample
    first = boxes * share // shares
    with task.loop(first, boxes * (share + 1) // shares) as number:
        yield number, task.coerce(INDEX, number) > first


def _next_box_of_share(
    task: Task, kernel: CorrelateGradient, number: Index, *sides: tuple[Side, Channels]
) -> list[Upcoming]:
    """What the two prologues, of the inputs and then of the outputs, will read after this box."""
    place, bodies = locate_box(task, kernel, number + 1), (kernel.prologue, kernel.gradient_prologue)
    return [side.upcoming(body, place, channels) for body, (side, channels) in zip(bodies, sides, strict=True)]


def add_to_share(task: Task, sums: Sequence[tuple[Register, Register]], has_sums: Register) -> None:
    """A box is summed from zero and added once, which keeps rounding errors from growing with the volume."""
    with task.when(has_sums):
        for value, address in sums:
            task.store(value + task.load(task.vector, address), address)
    with task.when(~has_sums):
        for value, address in sums:
            task.store(value, address)
