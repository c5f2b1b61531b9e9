"""Works out in PyTorch what each kernel should have written, from its description and its actual operands."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv3d_weight

from fuseline.frontends.pytorch.attention_operator import ATTENTION, ATTENTION_BACKWARD
from fuseline.ir.kernels import (
    ANCHOR,
    Access,
    Apply,
    Attend,
    Body,
    Correlate,
    CorrelateGradient,
    Merge,
    Pack,
    Pool,
    Remap,
    Sweep,
    Unpack,
    weight_gradient_in,
)
from fuseline.ir.layout import reach
from fuseline.ir.program import Launch
from fuseline.ir.terms import Constant, Function, ReduceChannels, Shape, Statistic, Value
from fuseline.ir.tiling import Convolution

# Pointwise steps round as the kernels' do, so that a recomputed ReLU falls on the same side.
_FUNCTIONS: dict[Function, Any] = {
    Function.NEGATE: torch.neg,
    Function.RSQRT: lambda x: 1 / x.sqrt(),
    Function.SQRT: torch.sqrt,
    Function.EXP: torch.exp,
    Function.LOG: torch.log,
    Function.EQUAL: torch.eq,
    Function.ROUND_TO_FLOAT16: lambda x: x.half().float(),
    Function.ROUND_TO_BFLOAT16: lambda x: x.bfloat16().float(),
    Function.ADD: torch.add,
    Function.SUBTRACT: torch.sub,
    Function.MULTIPLY: torch.mul,
    Function.DIVIDE: torch.div,
    Function.LESS: torch.lt,
    Function.LESS_EQUAL: torch.le,
    Function.MULTIPLY_ADD: lambda a, b, c: (a.double() * b + c).float(),
    Function.SELECT: torch.where,
}

Pair = tuple[Tensor, Tensor]
"""What a kernel wrote, and what it should have."""


class Replay:
    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._plain: dict[Value, Tensor] = {}
        """What each buffer of packed weights, or of their gradient's shares, stands for."""

    def pairs(self, launch: Launch, tensors: Mapping[Value, Tensor]) -> Iterator[Pair]:
        """Call it after each launch in turn."""
        kernel, memory = launch.kernel, [_flat(tensors[value]) for value in launch.arguments]
        if part := weight_gradient_in(kernel):
            self._plain[launch.arguments[part.argument]] = self._weight_gradient(part, memory, launch.batch)
        match kernel:
            case Sweep():
                yield from self._results(kernel.body, memory, launch.batch, kernel.extent, None)
            case Merge():
                yield from _merged(kernel, memory, launch.batch)
            case Pack():
                self._plain[launch.arguments[1]] = _weight(kernel, memory)
            case Unpack():
                yield _weight(kernel, memory), self._plain[launch.arguments[0]]
            case Correlate():
                result = self._correlated(kernel, launch, memory)
                yield from self._results(kernel.epilogue, memory, launch.batch, result.shape[2:], result)
            case Attend():
                yield from _attended(kernel, memory)
            case Pool():
                yield from self._pooled(kernel, memory, launch.batch)
            case Remap():
                x = self._operand(kernel.prologue, memory, launch.batch, list(kernel.input_extent))
                result = _remapped(kernel, x).float()
                yield from self._results(kernel.epilogue, memory, launch.batch, kernel.extent, result)

    def _correlated(self, kernel: Correlate, launch: Launch, memory: list[Tensor]) -> Tensor:
        wide = self._correlated(kernel.expansion, launch, memory) if kernel.expansion else None
        x = self._operand(
            kernel.prologue, memory, launch.batch, [axis.inputs for axis in kernel.convolution.axes], wide
        )
        return _correlate(x, self._plain[launch.arguments[kernel.argument]].double(), kernel.convolution).float()

    def _weight_gradient(self, kernel: CorrelateGradient, memory: list[Tensor], batch: int) -> Tensor:
        convolution, axes = kernel.convolution, kernel.convolution.axes
        x = self._operand(kernel.prologue, memory, batch, [axis.inputs for axis in axes])
        gradient = self._operand(kernel.gradient_prologue, memory, batch, [axis.outputs for axis in axes])
        shape = (convolution.output_channels, *kernel.filters.weight_shape[2:])
        return conv3d_weight(_padded(x, convolution), shape, gradient, **_geometry(convolution))  # type: ignore[no-any-return]

    def _pooled(self, kernel: Pool, memory: list[Tensor], batch: int) -> Iterator[Pair]:
        convolution, extent = kernel.convolution, [axis.inputs for axis in kernel.convolution.axes]
        x = self._operand(kernel.prologue, memory, batch, extent)
        if kernel.gradient:
            winners = _windows(self._operand(kernel.winners, memory, batch, extent), convolution, 0)
            taps = torch.arange(winners.shape[-1]).flip(0)
            result = torch.where(winners == taps, _windows(x, convolution, 0), 0).sum(-1).float()
        else:
            windows = _windows(x, convolution, -torch.inf)
            result = windows.amax(-1).float()
            for written, _ in self._results(kernel.winners, memory, batch, result.shape[2:], result):
                yield windows.gather(-1, written.long().clamp(0, windows.shape[-1] - 1)[..., None])[..., 0], result
        yield from self._results(kernel.epilogue, memory, batch, result.shape[2:], result)

    def _operand(
        self, body: Body, memory: list[Tensor], batch: int, extent: list[int], anchor: Tensor | None = None
    ) -> Tensor:
        segments = zip(body, self._evaluate(body, memory, batch, tuple(extent), anchor), strict=True)
        return torch.cat([values[segment.stores[0].step] for segment, values in segments], dim=1).double()

    def _results(
        self, body: Body, memory: list[Tensor], batch: int, extent: Shape, anchor: Tensor | None
    ) -> Iterator[Pair]:
        for segment, values in zip(body, self._evaluate(body, memory, batch, extent, anchor), strict=True):
            for store in segment.stores:
                wanted = values[store.step]
                # Masks of an anchor differ wherever it is zero to within rounding.
                if not (store.access.packed and anchor is not None):
                    yield self._read(store.access, memory, wanted.shape), wanted
            for accumulation in segment.accumulations:
                x, numbers = values[accumulation.step].double(), accumulation.statistic.partials
                parts = memory[accumulation.argument].view(-1, numbers, body[-1].stop)[
                    ..., segment.start : segment.stop
                ]
                # Beside the terms' own size, since a sum may cancel to nothing.
                size = x.square().sum([0, 2, 3, 4])
                if accumulation.statistic is Statistic.TOTAL:
                    yield torch.cat([parts.sum(0)[0], size.sqrt()]), torch.cat([x.sum([0, 2, 3, 4]), size.sqrt()])
                else:
                    count, mean, squares = parts.unbind(1)
                    yield (squares + count * mean * mean).sum(0), size

    def _evaluate(
        self, body: Body, memory: list[Tensor], batch: int, extent: Shape, anchor: Tensor | None
    ) -> Iterator[list[Tensor]]:
        for segment in body:
            shape, values = (batch, segment.stop - segment.start, *extent), list[Tensor]()
            for step in segment.steps:
                if isinstance(step, Apply):
                    values.append(_FUNCTIONS[step.function](*(values[operand] for operand in step.operands)))
                elif isinstance(step, Constant):
                    values.append(memory[0].new_tensor(step.value, dtype=torch.float32).expand(shape))
                elif anchor is not None and step.access.argument == ANCHOR:
                    values.append(anchor[:, segment.start : segment.stop])
                else:
                    values.append(self._read(step.access, memory, shape))
            yield values

    def _read(self, access: Access, memory: list[Tensor], shape: Shape) -> Tensor:
        flat = memory[access.argument]
        if access.packed:
            flat = (flat[:, None] >> torch.arange(self._lanes).to(flat) & 1).bool().flatten()
        field = flat[access.offset :].as_strided(shape, access.strides)
        return field if access.packed else field.float()


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((reach(tensor.shape, tensor.stride()),), (1,))


def _attended(kernel: Attend, memory: list[Tensor]) -> Iterator[Pair]:
    tensors = [memory[access.argument].as_strided(shape, access.strides) for access, shape in kernel.shapes()]
    read, written = [each.double() for each in tensors[: -len(kernel.results)]], tensors[-len(kernel.results) :]
    queries, keys, values, *addends = read[-len(kernel.operands) :]
    if kernel.incoming is None:
        yield written[0], ATTENTION(queries, keys, values, addends, kernel.scale)
        return
    expected = ATTENTION_BACKWARD(read[0], queries, keys, values, addends, kernel.scale, len(written) - 4)
    yield from zip([written[0], written[1].sum(0), written[2].sum(0)], expected, strict=False)
    if written[3:]:
        yield written[3].sum((0, 1, 2)), expected[3].sum((0, 1, 2))


def _weight(kernel: Pack | Unpack, memory: list[Tensor]) -> Tensor:
    filters, access = kernel.filters, kernel.weight
    shape, strides = filters.weight_shape, (kernel.group_stride, *access.strides)
    flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
    lowest = access.offset + sum((shape[axis] - 1) * strides[axis] for axis in flipped)
    return memory[access.argument][lowest:].as_strided(shape, tuple(map(abs, strides))).flip(flipped).flatten(0, 1)


def _padded(x: Tensor, convolution: Convolution, fill: float = 0) -> Tensor:
    """Spread and padded, so that a plain convolution of it has exactly the wanted outputs."""
    axes = convolution.axes
    spread = x.new_zeros(*x.shape[:2], *((axis.inputs - 1) * axis.spread + 1 for axis in axes))
    spread[..., :: axes[0].spread, :: axes[1].spread, :: axes[2].spread] = x
    amounts = []
    for axis, size in zip(axes[::-1], spread.shape[:1:-1], strict=True):
        amounts += [axis.padding, (axis.outputs - 1) * axis.stride + axis.reach - axis.padding - size]
    return functional.pad(spread, amounts, value=fill)


def _geometry(convolution: Convolution) -> dict[str, Any]:
    return {
        "stride": [axis.stride for axis in convolution.axes],
        "dilation": [axis.dilation for axis in convolution.axes],
        "groups": convolution.input_channels if convolution.channelwise else convolution.groups * convolution.merged,
    }


def _correlate(x: Tensor, weight: Tensor, convolution: Convolution) -> Tensor:
    return functional.conv3d(_padded(x, convolution), weight, **_geometry(convolution))


def _windows(x: Tensor, convolution: Convolution, fill: float) -> Tensor:
    """The numbers that each output meets, along a new last axis."""
    x = _padded(x, convolution, fill)
    for index, axis in enumerate(convolution.axes, 2):
        x = x.unfold(index, axis.reach, axis.stride)[..., :: axis.dilation]
    return x.flatten(-3)


def _remapped(kernel: Remap, x: Tensor) -> Tensor:
    if isinstance(kernel.operation, ReduceChannels):
        return x.amax(1, keepdim=True) if kernel.operation.maximum else x.sum(1, keepdim=True)
    has_sources = torch.tensor(True)
    for matrix in kernel.maps:
        # Each axis in turn moves to the end.
        x, counts = x.movedim(2, -1), torch.tensor(matrix.starts if matrix else [0, 1]).diff()
        has_sources = has_sources[..., None] & (counts > 0)
        if matrix:
            terms = x[..., list(matrix.sources)] * x.new_tensor(matrix.weights)
            x = x.new_zeros(*x.shape[:-1], matrix.outputs).index_add(-1, torch.repeat_interleave(counts), terms)
    return torch.where(has_sources, x, kernel.operation.fill)


def _merged(kernel: Merge, memory: list[Tensor], batch: int) -> Iterator[Pair]:
    rows = 1 if kernel.over_batch else batch
    parts = memory[0].view(rows, -1, kernel.statistic.partials, kernel.channels // kernel.group, kernel.group).unbind(2)
    count = prod((batch // rows, kernel.voxels, kernel.group))

    def total(terms: Tensor) -> Tensor:
        return terms.sum([1, 3], keepdim=True)

    if kernel.statistic is Statistic.TOTAL:
        results = [total(parts[0]), total(parts[0]) / count]
    else:
        mean = total(parts[0] * parts[1]) / count
        squares = total(parts[2] + parts[0] * (parts[1] - mean).square())
        results = [mean, squares / count, squares / (count - 1)]
    for flat, strides, result in zip(memory[1:], kernel.result_strides, results, strict=True):
        yield flat.as_strided((rows, kernel.channels), strides), result.expand(-1, -1, -1, kernel.group).flatten(1)
