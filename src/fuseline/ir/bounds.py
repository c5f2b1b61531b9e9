"""Checks a program, above all that each launch stays within its buffers.

Generated code checks nothing, and a plan may come from the disk.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from fuseline.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT16, INT64, UINT8, DType
from fuseline.ir.kernels import (
    ANCHOR,
    Access,
    Attend,
    Body,
    Correlate,
    CorrelateGradient,
    Load,
    Merge,
    Pack,
    Pool,
    Remap,
    Sweep,
    Unpack,
    weight_gradient_in,
)
from fuseline.ir.layout import ceil_divide, reach
from fuseline.ir.program import Launch, Program
from fuseline.ir.terms import Shape, Value


class InvalidIRError(Exception):
    """A fault in the compiler, never in the model."""


def verify_program(program: Program, lanes: int, field_dtypes: Sequence[DType]) -> None:
    defined = set(program.inputs)
    for index, instruction in enumerate(program.instructions):
        if problem := undefined(instruction.inputs, defined):
            raise InvalidIRError(f"instruction {index} {problem}")
        if any(value.strides is None for value in instruction.outputs):
            raise InvalidIRError(f"instruction {index} writes a value that has no layout")
        if isinstance(instruction, Launch) and (problem := _out_of_bounds(instruction, lanes, field_dtypes)):
            raise InvalidIRError(f"instruction {index} {problem}")
        defined.update(instruction.outputs)
    if problem := undefined(program.outputs, defined):
        raise InvalidIRError(f"the program's result {problem}")


def undefined(values: Iterable[Value | None], defined: set[Value]) -> str | None:
    missing = [value.number for value in values if value is not None and value not in defined]
    return f"reads %{missing[0]}, which is not available there" if missing else None


class _Touch(NamedTuple):
    access: Access
    sizes: Shape
    """Along each of its strides."""
    writes: bool
    dtype: DType | None = None
    """None for a field."""


def _out_of_bounds(launch: Launch, lanes: int, field_dtypes: Sequence[DType]) -> str | None:
    """Says what is wrong, if anything is."""
    kernel = launch.kernel
    if (gradient := weight_gradient_in(kernel)) and gradient.argument >= len(launch.arguments):
        return f"has no argument {gradient.argument}"
    tasks = kernel.tasks(launch.batch) * _shares(launch)
    if launch.batch < 1 or launch.tasks != tasks or getattr(kernel, "lanes", lanes) != lanes:
        return f"has {launch.tasks} tasks for a batch of {launch.batch} on {lanes} lanes, which its kernel does not"
    for matrix in filter(None, kernel.maps if isinstance(kernel, Remap) else ()):
        if not all(0 <= source < matrix.inputs for source in matrix.sources):
            return "resamples from outside its input"
    for access, sizes, writes, dtype in _touches(launch):
        if not 0 <= access.argument < len(launch.arguments):
            return f"has no argument {access.argument}"
        value = launch.arguments[access.argument]
        dtype = FLOAT16 if access.half else dtype
        wanted = [INT16 if lanes > 8 else UINT8] if access.packed else [dtype] if dtype else field_dtypes
        if value.dtype not in wanted or value.strides is None or (writes and min(value.strides, default=0) < 0):
            return f"cannot address %{value.number}, which is {value.dtype} with the strides {value.strides}"
        if writes and value not in launch.outputs:
            return f"writes to %{value.number}, which is not its own"
        spans = [(size - 1) * stride for size, stride in zip(sizes, access.strides, strict=True)]
        # A mirrored operand's first element is not its lowest.
        below = sum((1 - size) * min(stride, 0) for size, stride in zip(value.shape, value.strides, strict=True))
        first = below + access.offset + sum(span for span in spans if span < 0)
        last = below + access.offset + sum(span for span in spans if span > 0)
        length = value.elements and reach(value.shape, value.strides) * (lanes if access.packed else 1)
        if first < 0 or last >= length:
            return f"reaches from {first} to {last} in %{value.number}, which has {length} elements"
    return None


def _shares(launch: Launch) -> int:
    gradient = weight_gradient_in(launch.kernel)
    return launch.arguments[gradient.argument].shape[0] if gradient else 1


def _touches(launch: Launch) -> Iterator[_Touch]:
    batch = launch.batch
    match kernel := launch.kernel:
        case Sweep():
            yield from _body(kernel.body, batch, kernel.extent, kernel.box[0], kernel.boxes_per_sample)
        case Merge():
            parts = ceil_divide(batch, kernel.samples_per_part) * kernel.boxes_per_sample
            yield _dense(0, (parts, kernel.statistic.partials, kernel.channels), False, FLOAT64)
            for argument, strides in enumerate(kernel.result_strides, 1):
                yield _Touch(Access(argument, strides), (1 if kernel.over_batch else batch, kernel.channels), True)
        case Pack() | Unpack():
            filters, weight, packs = kernel.filters, kernel.weight, isinstance(kernel, Pack)
            grouped = Access(weight.argument, (kernel.group_stride, *weight.strides), weight.offset)
            yield _Touch(grouped, filters.weight_shape, not packs)
            if isinstance(kernel, Unpack) and kernel.taps != filters.taps:
                yield _Touch(grouped._replace(offset=0), (*filters.weight_shape[:3], *kernel.taps), True)
            yield _dense(int(packs), (1 if packs else batch, filters.elements), packs, FLOAT32)
        case Attend():
            for index, (access, sizes) in enumerate(shapes := kernel.shapes()):
                yield _Touch(access, sizes, index >= len(shapes) - len(kernel.results))
        case Remap():
            yield from _body(kernel.prologue, batch, kernel.input_extent)
            yield from _body(kernel.epilogue, batch, kernel.extent, 1, kernel.boxes_per_sample)
        case _:
            yield from _windowed(kernel, batch, _shares(launch))


def _windowed(kernel: Correlate | CorrelateGradient | Pool, batch: int, shares: int) -> Iterator[_Touch]:
    axes = kernel.convolution.axes
    inputs, outputs = tuple(axis.inputs for axis in axes), tuple(axis.outputs for axis in axes)
    yield from _body(kernel.prologue, batch, inputs)
    if isinstance(kernel, Pool):
        yield from _body(kernel.winners, batch, inputs if kernel.gradient else outputs)
    else:
        sums = isinstance(kernel, CorrelateGradient)
        yield _dense(kernel.argument, (shares if sums else 1, kernel.filters.elements), sums, FLOAT32)
    if isinstance(kernel, Correlate) and (part := kernel.weight_gradient or kernel.expansion):
        yield from _windowed(part, batch, shares)
    second = kernel.gradient_prologue if isinstance(kernel, CorrelateGradient) else kernel.epilogue
    yield from _body(second, batch, outputs, kernel.schedule.box[0], kernel.boxes_per_sample)


def _body(body: Body, batch: int, extent: Shape, samples_per_box: int = 1, boxes: int = 1) -> Iterator[_Touch]:
    for segment in body:
        sizes = (batch, segment.stop - segment.start, *extent)
        loads = [(step.access, False) for step in segment.steps if isinstance(step, Load)]
        if span := segment.span:
            sizes = (*sizes[: span.axis], min(span.stop, sizes[span.axis]) - span.start, *sizes[span.axis + 1 :])
            if span.signal is not None:
                yield _dense(span.signal, (1,), False, INT64)
        for access, writes in (*loads, *((store.access, True) for store in segment.stores)):
            if access.argument != ANCHOR and min(sizes) > 0:
                skipped = span.start * access.strides[span.axis] if span else 0
                yield _Touch(access._replace(offset=access.offset + skipped), sizes, writes)
        for each in segment.accumulations:
            parts = (batch if each.per_sample else ceil_divide(batch, samples_per_box)) * boxes
            yield _dense(each.argument, (parts, each.statistic.partials, body[-1].stop), True, FLOAT64)


def _dense(argument: int, sizes: Shape, writes: bool, dtype: DType) -> _Touch:
    return _Touch(Access(argument, (1,)), (prod(sizes),), writes, dtype)
