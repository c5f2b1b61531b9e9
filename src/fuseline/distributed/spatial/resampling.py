"""Average pooling, interpolation, padding and their gradients: all that is a matrix along each axis."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.distributed.batches import Batch
from fuseline.distributed.cuts import overlap
from fuseline.distributed.spatial.convolution import on_meta
from fuseline.distributed.spatial.gathering import CannotStaySplitError
from fuseline.frontends.pytorch.resampling import LINEAR, UPSAMPLINGS, Linear, encode, resample
from fuseline.ir import maps
from fuseline.ir.operators import DeclinedError


def _forward(kind: Linear, operator: Any, x: Any, *arguments: Any) -> Any:
    if not (batch := Batch.of(x)).cut:
        return NotImplemented
    shape = operator(on_meta(x), *arguments).shape
    return _apply(batch, x, shape, _describe(kind, x.shape, shape, arguments))


def _backward(kind: Linear, operator: Any, gradient: Any, *arguments: Any) -> Any:
    # PyTorch's own upsampling has the result's size before the input's.
    source, arguments = (
        (arguments[1], (arguments[0], *arguments[2:])) if kind in UPSAMPLINGS else (arguments[0], arguments[1:])
    )
    batch = Batch.of(gradient, source) if isinstance(source, torch.Tensor) else Batch.of(gradient)
    if not batch.cut:
        return NotImplemented
    shape = source.shape if isinstance(source, torch.Tensor) else source
    return _apply(batch, gradient, shape, list(map(maps.transposed, _describe(kind, shape, gradient.shape, arguments))))


def _describe(kind: Linear, source: Sequence[int], result: Sequence[int], arguments: Sequence[Any]) -> list[Any]:
    axes = kind.axes or len(source) - 2
    try:
        found = kind.describe(tuple(source[-axes:]), tuple(result[-axes:]), *arguments)
    except DeclinedError as declined:
        raise CannotStaySplitError(str(declined)) from None
    return list(found)


def _apply(batch: Batch, x: Any, shape: Sequence[int], found: list[Any]) -> Any:
    """Either the sources travel to the rank of their outputs or the terms do, whichever is less."""
    cut = batch.cut
    assert cut is not None
    piece, matrix, planes = batch.own_samples(x), found[cut.axis], shape[cut.axis]
    inputs, outputs = cut.planes(x.shape[cut.axis]), cut.planes(planes)
    sources = [maps.sources_of(matrix, each) for each in outputs]
    transposed = maps.transposed(matrix)
    targets = [maps.sources_of(transposed, each) for each in inputs]
    of_sources, of_terms = (
        _travelling(held, wanted) * torch.Size(each[2:]).numel() / each[cut.axis]
        for held, wanted, each in ((inputs, sources, x.shape), (outputs, targets, shape))
    )
    # Terms take further passes to add up.
    if 4 * of_terms < of_sources:
        found[cut.axis] = maps.block(matrix, targets[cut.me], inputs[cut.me])
        return batch.from_samples(cut.fold(resample(piece, encode(found)), targets, outputs), planes)
    found[cut.axis] = maps.block(matrix, outputs[cut.me], sources[cut.me])
    return batch.from_samples(resample(cut.window(piece, inputs, sources), encode(found)), planes)


def _travelling(held: Sequence[range], wanted: Sequence[range]) -> int:
    return sum(len(needed) - len(overlap(own, needed)) for own, needed in zip(held, wanted, strict=True))


RULES: dict[str, Any] = {str(kind.forward): partial(_forward, kind) for kind in (*LINEAR, *UPSAMPLINGS)}
RULES |= {str(kind.backward): partial(_backward, kind) for kind in (*LINEAR, *UPSAMPLINGS)}
