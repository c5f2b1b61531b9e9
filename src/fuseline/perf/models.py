"""The performance model as users ask it: from two shapes to seconds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import index
from typing import Any, Literal, NamedTuple, SupportsIndex

import numpy

from fuseline.ir.layout import as_field, ceil_divide
from fuseline.ir.terms import DEPTH, Shape, Window
from fuseline.ir.tiling import describe_convolution
from fuseline.perf.built_in import FAMILIES
from fuseline.perf.cost import seconds
from fuseline.perf.demands import ACCUMULATION_INSTRUCTIONS, library_demand, sweep_demand
from fuseline.perf.machine import Machine, current_machine
from fuseline.perf.schedule import filling_vectors, rank_schedules
from fuseline.perf.work import FLOAT_BYTES, Work
from fuseline.settings import read_settings

TimeFunction = Callable[[Sequence[SupportsIndex], Sequence[SupportsIndex]], float]
PerAxis = SupportsIndex | Sequence[SupportsIndex]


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


class _Geometry(NamedTuple):
    """A convolution's options, each with one number for all axes or one for each."""

    stride: Shape
    padding: Shape | Literal["same"]
    dilation: Shape
    groups: int


def model_of(
    family: str,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | Literal["same", "valid"] = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
    threads: SupportsIndex | None = None,
) -> PerformanceModel:
    """The model of "convolution", "weight_gradient", "matrix_product", "norm" or "pointwise". Nothing is compiled.

    `stride`, `padding`, `dilation` and `groups` are a convolution's, as PyTorch takes them. `threads` defaults to
    PyTorch's number, or else to the cores'.
    """
    if family not in FAMILIES:
        raise ValueError(f"model_of: there is no family {family!r}; choose from {', '.join(FAMILIES)}")
    machine = current_machine(None if threads is None else _count("threads", threads))
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise ValueError(f'model_of: padding is {padding!r}; give whole numbers, "same" or "valid"')
    geometry = _Geometry(
        _per_axis("stride", stride, 1),
        ("same" if padding == "same" else (0,)) if isinstance(padding, str) else _per_axis("padding", padding, 0),
        _per_axis("dilation", dilation, 1),
        _count("groups", groups),
    )
    function: Callable[[Machine, Shape, Shape], float]
    if family in ("convolution", "weight_gradient"):
        function = partial(_convolution, family == "weight_gradient", geometry)
    elif geometry != ((1,), (0,), (1,), 1):
        raise ValueError(f"model_of: {family} has no stride, padding, dilation or groups; leave them out")
    else:
        function = {"matrix_product": _matrix_product, "norm": _norm, "pointwise": _pointwise}[family]

    def shape_of(sizes: Sequence[SupportsIndex]) -> Shape:
        if (shape := _integers(sizes, 1)) is None:
            raise ValueError(f"{family}: {sizes!r} is not a shape; sizes are positive integers")
        return shape

    def execution_time(input_shape: Sequence[SupportsIndex], other_shape: Sequence[SupportsIndex]) -> float:
        return function(machine, shape_of(input_shape), shape_of(other_shape))

    return PerformanceModel(execution_time, *machine.profile.scores[FAMILIES.index(family)])


def _integers(numbers: Iterable[Any], least: int) -> Shape | None:
    """As Python's, since NumPy's would overflow in the products of sizes. None if they are not all such."""
    try:
        integers = tuple(map(index, numbers))
    except TypeError:
        return None
    return integers if all(number >= least for number in integers) else None


def _count(name: str, number: SupportsIndex) -> int:
    if not (integers := _integers([number], 1)):
        raise ValueError(f"model_of: {name} is {number!r}; give a whole number from 1 up")
    return integers[0]


def _per_axis(name: str, numbers: Any, least: int) -> Shape:
    if not (integers := _integers([numbers], least) or _integers(numbers, least)):
        raise ValueError(f"model_of: {name} is {numbers!r}; give a whole number from {least} up, or one for each axis")
    return integers


def _convolution(gradient: bool, geometry: _Geometry, machine: Machine, x: Shape, weight: Shape) -> float:
    def spread(name: str, numbers: Shape, neutral: int) -> Shape:
        if len(numbers) not in (1, axes := len(x) - 2):
            raise ValueError(f"convolution: the {name} {numbers} needs {axes} numbers, or one for all axes")
        return as_field((neutral, neutral, *numbers * (axes // len(numbers))), neutral)[DEPTH:]

    groups = geometry.groups
    if not 3 <= len(x) == len(weight) <= 5 or x[1] != weight[1] * groups or weight[0] % groups:
        raise ValueError(
            f"convolution: an input {x} and a weight {weight} do not fit with groups={groups}; "
            "give (N, C, ...) and (O, C / groups, ...), where groups divides O"
        )
    kernel, extent = as_field(weight)[DEPTH:], as_field(x)[DEPTH:]
    stride, dilation = spread("stride", geometry.stride, 1), spread("dilation", geometry.dilation, 1)
    if geometry.padding == "same":
        # PyTorch allows it only without a stride. With one, it is ONNX's and TensorFlow's rule.
        outputs = tuple(map(ceil_divide, extent, stride))
        axes = zip(extent, outputs, kernel, stride, dilation, strict=True)
        # An odd one out goes to the end, where kernels read zeros anyway.
        padding = tuple(max(0, (n - 1) * step + (taps - 1) * gap + 1 - size) // 2 for size, n, taps, step, gap in axes)
        window = Window(kernel, stride, padding, dilation, groups)
    else:
        window = Window(kernel, stride, spread("padding", geometry.padding, 0), dilation, groups)
        outputs = window.outputs(extent)
    if min(outputs) < 1:
        raise ValueError(f"convolution: the weight {weight}, with its dilation, is larger than the padded input {x}")
    convolution, _ = describe_convolution(as_field(x), (x[0], weight[0], *outputs), window, transposed=False)
    problem = x[0], gradient, machine
    return rank_schedules(filling_vectors(convolution, *problem), *problem, not read_settings().direct)[0].seconds


def _matrix_product(machine: Machine, left: Shape, right: Shape) -> float:
    """As in `matmul`, leading axes broadcast, and a vector is one row on the left or one column on the right."""
    rows, columns = left if len(left) != 1 else (1, *left), right if len(right) != 1 else (*right, 1)
    batch = _broadcast(rows[:-2], columns[:-2])
    if not left or not right or rows[-1] != columns[-2] or batch is None:
        raise ValueError(
            f"matrix_product: {left} and {right} do not fit; give (..., M, K) and (..., K, N), "
            "with leading axes that broadcast"
        )
    results = prod(batch) * rows[-2] * columns[-1]
    read, written = FLOAT_BYTES * (prod(left) + prod(right)), FLOAT_BYTES * results
    return seconds(library_demand(2 * results * rows[-1], read, written, is_convolution=False).work, machine)


def _broadcast(left: Shape, right: Shape) -> Shape | None:
    try:
        return numpy.broadcast_shapes(left, right)
    except ValueError:
        return None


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
    if (shape := _broadcast(left, right)) is None:
        raise ValueError(f"pointwise: {left} and {right} do not broadcast together")
    elements = prod(shape)
    moved = FLOAT_BYTES * (prod(left) + prod(right) + elements)
    return seconds(sweep_demand(4 * elements / machine.target.lanes, moved, machine).work, machine)
