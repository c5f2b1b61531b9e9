"""PyTorch's operators that are linear along each voxel axis, as matrices, and an operator that applies any such."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.frontends.pytorch.interpolation import INTERPOLATE, INTERPOLATE_BACKWARD, UPSAMPLING_NAMES
from fuseline.frontends.pytorch.opaque import opaque
from fuseline.frontends.pytorch.planes import layout_of
from fuseline.ir import maps
from fuseline.ir.operators import DeclinedError, per_axis
from fuseline.ir.terms import AxisMap, Shape

Maps = Callable[..., Sequence[AxisMap | None]]
"""Takes the lengths of the input's and of the output's voxel axes, then the operator's further arguments."""


class Linear(NamedTuple):
    forward: Any
    backward: Any
    """It takes the gradient, the input or its shape, and then what the forward one does."""
    axes: int | None
    """None for all after the channels."""
    describe: Maps


def _average(
    inputs: Shape,
    outputs: Shape,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[AxisMap | None]:
    axes = len(inputs)
    taps, steps, pads = (per_axis(numbers, axes)[-axes:] for numbers in (kernel, stride or kernel, padding))
    # The maps multiply, so a given divisor goes to one axis, and the others only add.
    divisors = [divisor] + [divisor and 1] * (axes - 1)
    return list(map(maps.average, inputs, outputs, taps, steps, pads, divisors, [counts_padding] * axes))


def _adaptive_average(inputs: Shape, outputs: Shape, *_: Any) -> list[AxisMap | None]:
    return list(map(maps.adaptive_average, inputs, outputs))


def _padding(mode: str, inputs: Shape, outputs: Shape, amounts: list[int]) -> list[AxisMap | None]:
    return [maps.padding(*each, mode) for each in zip(inputs, amounts[-2::-2], amounts[::-2], strict=True)]


def interpolation(
    inputs: Shape,
    outputs: Shape,
    size: Any,
    scales: Sequence[float | None] | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool,
) -> list[AxisMap | None]:
    geometry = list(zip(inputs, outputs, [None] * len(inputs) if recompute or not scales else scales, strict=True))
    if not mode.startswith("nearest"):
        return [maps.linear(*each, bool(align_corners)) for each in geometry]
    found = [maps.nearest(*each, centred=mode == "nearest-exact") for each in geometry]
    for matrix, (before, after, scale) in zip(found, geometry, strict=True):
        # Some of PyTorch's kernels take these two cases by their lengths alone, and some by the scale.
        if after in (before, 2 * before) and matrix != maps.nearest(before, after, None, centred=False):
            raise DeclinedError(f"PyTorch's kernels disagree on scaling {before} numbers by {scale}")
    return found


def _both_ways(name: str) -> tuple[Any, Any]:
    return getattr(torch.ops.aten, name).default, getattr(torch.ops.aten, f"{name}_backward").default


_FAMILIES: dict[str, tuple[Shape, Maps]] = {
    "avg_pool": ((2, 3), _average),
    "_adaptive_avg_pool": ((2, 3), _adaptive_average),
    "reflection_pad": ((1, 2, 3), partial(_padding, "reflect")),
    "replication_pad": ((1, 2, 3), partial(_padding, "replicate")),
}
LINEAR = [
    Linear(INTERPOLATE, INTERPOLATE_BACKWARD, None, interpolation),
    *(
        Linear(*_both_ways(f"{name}{axes}d"), axes, describe)
        for name, (ranks, describe) in _FAMILIES.items()
        for axes in ranks
    ),
]


def _upsampling(mode: str, inputs: Shape, outputs: Shape, size: Any, *others: Any) -> list[AxisMap | None]:
    align_corners, *scales = (None, *others) if mode.startswith("nearest") else others
    return interpolation(inputs, outputs, size, [*scales, None, None, None][: len(inputs)], mode, align_corners, False)


UPSAMPLINGS = [Linear(*_both_ways(name), axes, partial(_upsampling, mode)) for name, axes, mode in UPSAMPLING_NAMES]
"""PyTorch's own, which no trace holds."""


def encode(matrices: Sequence[AxisMap | None]) -> str:
    """An operator's arguments must be plain values."""
    return json.dumps([each and (each.inputs, each.starts, each.sources, each.weights) for each in matrices])


def decode(matrices: str) -> list[AxisMap | None]:
    return [each and AxisMap(each[0], *map(tuple, each[1:])) for each in json.loads(matrices)]


def _resampled(x: Tensor, matrices: str) -> Tensor:
    found = decode(matrices)
    lengths = [each.outputs if each else size for each, size in zip(found, x.shape[-len(found) :], strict=True)]
    return torch.empty((*x.shape[: -len(found)], *lengths), dtype=x.dtype, device=x.device, memory_format=layout_of(x))


@opaque(_resampled)
def resample(x: Tensor, matrices: str) -> Tensor:
    """With an encoded matrix for each of the last axes."""
    found = decode(matrices)
    steps = [(axis, matrix) for axis, matrix in enumerate(found, x.dim() - len(found)) if matrix]
    result = x
    for axis, matrix in sorted(steps, key=lambda step: step[1].outputs / (step[1].inputs or 1)):
        result = _along(result, axis, matrix)
    return result.to(x.dtype, copy=not steps).contiguous(memory_format=layout_of(x))


def _along(x: Tensor, axis: int, matrix: AxisMap) -> Tensor:
    sources, counts = torch.tensor(matrix.sources, dtype=torch.int64), [b - a for a, b in pairwise(matrix.starts)]
    terms = x.index_select(axis, sources.to(x.device))
    if set(counts) == set(matrix.weights) == {1}:
        return terms
    terms = terms.to(torch.promote_types(x.dtype, torch.float32))
    terms *= terms.new_tensor(matrix.weights).view(-1, *[1] * (x.dim() - axis - 1))
    result = terms.new_zeros(*x.shape[:axis], matrix.outputs, *x.shape[axis + 1 :])
    return result.index_add_(axis, torch.repeat_interleave(sources.new_tensor(counts)).to(x.device), terms)
