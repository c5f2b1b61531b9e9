"""The performance model as users ask it: from two shapes to seconds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy

from fuseline.ir.layout import as_field
from fuseline.ir.terms import DEPTH, Shape, Window
from fuseline.ir.tiling import describe_convolution
from fuseline.perf.built_in import FAMILIES
from fuseline.perf.cost import seconds
from fuseline.perf.demands import ACCUMULATION_INSTRUCTIONS, library_demand, sweep_demand
from fuseline.perf.machine import Machine, current_machine
from fuseline.perf.schedule import rank_schedules
from fuseline.perf.work import FLOAT_BYTES, Work
from fuseline.settings import read_settings

TimeFunction = Callable[[Sequence[int], Sequence[int]], float]


@dataclass(frozen=True)
class PerformanceModel:
    """What one family of kernels costs. `model_of` makes them.

    The last three fields are medians over the shapes that `fuseline calibrate` timed on this machine. Without
    calibration they are those of the machine that the built-in profile comes from.
    """

    execution_time_fn: TimeFunction
    """(input shape, the weight's or the other operand's shape) -> seconds, in float32."""
    bandwidth_utilization: float
    """Bytes of operands and results a second, over the machine's bandwidth in a copy."""
    compute_utilization: float
    """Arithmetic really done a second, over the machine's rate in a large matrix product."""
    model_accuracy: float
    """One minus the median relative error of the time, on shapes held out of the fit."""


def model_of(
    family: str,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    threads: int | None = None,
) -> PerformanceModel:
    """The model of "convolution", "weight_gradient", "matrix_product", "norm" or "pointwise". Nothing is compiled.

    `stride` and `padding` are a convolution's. `threads` defaults to PyTorch's number, or else to the cores'.
    """
    if family not in FAMILIES:
        raise ValueError(f"model_of: there is no family {family!r}; choose from {', '.join(FAMILIES)}")
    machine = current_machine(threads)
    function: Callable[[Machine, Shape, Shape], float]
    if family in ("convolution", "weight_gradient"):
        function = partial(_convolution, family == "weight_gradient", stride, padding)
    elif stride != 1 or padding != 0:
        raise ValueError(f"model_of: {family} has no stride or padding; leave them out")
    else:
        function = {"matrix_product": _matrix_product, "norm": _norm, "pointwise": _pointwise}[family]

    def execution_time(input_shape: Sequence[int], other_shape: Sequence[int]) -> float:
        for shape in (input_shape, other_shape):
            if not all(isinstance(size, int) and size > 0 for size in shape):
                raise ValueError(f"{family}: {tuple(shape)} is not a shape; sizes are positive integers")
        return function(machine, tuple(input_shape), tuple(other_shape))

    return PerformanceModel(execution_time, *machine.profile.scores[FAMILIES.index(family)])


def _convolution(
    gradient: bool, stride: int | Sequence[int], padding: int | Sequence[int], machine: Machine, x: Shape, weight: Shape
) -> float:
    def per_axis(numbers: int | Sequence[int], least: int, name: str) -> Shape:
        spread = (numbers,) * (len(x) - 2) if isinstance(numbers, int) else tuple(numbers)
        if len(spread) != len(x) - 2 or min(spread) < least:
            raise ValueError(f"convolution: the {name} {numbers} needs {len(x) - 2} numbers of {least} or more")
        return as_field((least, least, *spread), least)[DEPTH:]

    if not 3 <= len(x) == len(weight) <= 5 or x[1] != weight[1]:
        raise ValueError(
            f"convolution: an input {x} and a weight {weight} do not fit; give (N, C, ...) and (O, C, ...)"
        )
    window = Window(as_field(weight)[DEPTH:], per_axis(stride, 1, "stride"), per_axis(padding, 0, "padding"))
    result = (x[0], weight[0], *window.outputs(as_field(x)[DEPTH:]))
    if min(result) < 1:
        raise ValueError(f"convolution: the weight {weight} is larger than the padded input {x}")
    convolution, _ = describe_convolution(as_field(x), result, window, transposed=False)
    return rank_schedules(convolution, x[0], gradient, machine, not read_settings().direct)[0].seconds


def _matrix_product(machine: Machine, left: Shape, right: Shape) -> float:
    if not left or len(right) != 2 or left[-1] != right[0]:
        raise ValueError(f"matrix_product: {left} and {right} do not fit; give (..., K) and (K, N)")
    read, written = FLOAT_BYTES * (prod(left) + prod(right)), FLOAT_BYTES * prod(left[:-1]) * right[1]
    return seconds(library_demand(2 * prod(left) * right[1], read, written, is_convolution=False).work, machine)


def _norm(machine: Machine, x: Shape, weight: Shape) -> float:
    """On its own: a pass for the moments, their merge, and a pass that normalises."""
    if len(x) < 2 or weight != x[1:2]:
        raise ValueError(f"norm: an input {x} and a weight {weight} do not fit; give (N, C, ...) and (C,)")
    vectors, size = prod(x) / machine.target.lanes, FLOAT_BYTES * prod(x)
    passes = (
        sweep_demand(vectors * (1 + ACCUMULATION_INSTRUCTIONS), size, machine),
        sweep_demand(vectors * 4, 2 * size, machine),
    )
    return sum(seconds(work, machine) for work in (passes[0].work, Work(launches=1), passes[1].work))


def _pointwise(machine: Machine, left: Shape, right: Shape) -> float:
    try:
        elements = prod(numpy.broadcast_shapes(left, right))
    except ValueError:
        raise ValueError(f"pointwise: {left} and {right} do not broadcast together") from None
    moved = FLOAT_BYTES * (prod(left) + prod(right) + elements)
    return seconds(sweep_demand(4 * elements / machine.target.lanes, moved, machine).work, machine)
