"""The fused layer outside a compiled model: the compiler's own path on a small graph, with no tracing."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.driver import (
    CompiledGraph,
    NoKernelsError,
    current_options,
    start_plan,
    why_no_kernels,
)
from fuseline.frontends.pytorch.fallbacks import Call, Named, Operand
from fuseline.frontends.pytorch.tensors import our_dtype, torch_dtype
from fuseline.ir import activations, normalization
from fuseline.ir.builder import Builder
from fuseline.ir.layout import as_field, dense_strides, is_channels_last
from fuseline.ir.terms import CHANNEL, NEEDS_RANKS, External, Shape, Statistic, Value
from fuseline.perf.delegation import is_bound_by_launches
from fuseline.perf.machine import Machine
from fuseline.plan.options import Options
from fuseline.plan.planner import plan_graph


class _Described(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    needs_gradient: bool


class AcrossRanks(NamedTuple):
    """How the statistics of this rank's samples become those of the whole batch."""

    merge_moments: str
    merge_sums: str
    """Operators, by their names in `torch.ops`."""
    ranks: str
    numbers: int
    """In each channel, on all ranks."""


def fused_batch_norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    epsilon: float,
    across: AcrossRanks | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """Without `mean` and `variance` it uses the batch's, and also returns that mean and the unbiased variance.

    It returns None where something needs to see plain operators, or where no kernel suits such tensors.
    """
    if torch_internals.needs_plain_operators() or x.numel() == 0 or why_no_kernels(x.device):
        return None
    options, learning = current_options(device=x.device), torch.is_grad_enabled()
    tensors = (x, addend, weight, bias, mean, variance)
    given = [tensor for tensor in tensors if tensor is not None]
    if not all(_fits(tensor, x.shape, options.machine) for tensor in given):
        return None
    operands = tuple(
        None if t is None else _Described(tuple(t.shape), t.stride(), t.dtype, learning and t.requires_grad)
        for t in tensors
    )
    if (compiled := _compile(operands, epsilon, across, options)) is None:
        return None
    result, *moments = _Call.apply(compiled, *given)  # type: ignore[no-untyped-call]
    return result, tuple(moments)


def _fits(tensor: Tensor, shape: torch.Size, machine: Machine) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and our_dtype(tensor.dtype) in machine.target.dtypes
        and str(tensor.device) == machine.device
        and tensor.layout == torch.strided
        and tensor.shape in (shape, shape[1:2])
    )


@lru_cache(maxsize=256)
def _compile(
    operands: tuple[_Described | None, ...], epsilon: float, across: AcrossRanks | None, options: Options
) -> CompiledGraph | None:
    builder = Builder()
    inputs = [builder.input(o.shape, o.strides, our_dtype(o.dtype)) if o else None for o in operands]
    x, addend, weight, bias, mean, variance = (builder.field(tensor) if tensor else None for tensor in inputs)
    assert x is not None and inputs[0] is not None

    if mean and variance:
        statistics, moments = normalization.from_moments(builder, mean, variance, epsilon), []
    else:
        measured: Sequence[Value] = builder.reduce(Statistic.MOMENTS, x, over_batch=True)
        if across:
            count = x.elements // x.shape[CHANNEL]
            measured = _collective(builder, across.merge_moments, measured[:2], 3, count, across.ranks)
        mean, variance, unbiased = measured
        statistics = normalization.from_moments(builder, mean, variance, epsilon, normalization.BATCH_SCOPE)
        moments = [builder.export(moment, x.shape[1:2], (1,)) for moment in (mean, unbiased)]
    normalized = normalization.normalize(builder, x, statistics, weight, bias)
    dtype = our_dtype(torch.promote_types(torch_dtype(x.dtype), torch_dtype((addend or x).dtype)))
    activated = builder.cast(
        activations.relu(builder, builder.add(normalized, addend) if addend else normalized), dtype
    )
    result = builder.export(activated, inputs[0].shape, strides := _result_strides(inputs[0]))

    builder.backward = True
    incoming = builder.tensor(result.shape, strides, dtype)
    opened = activations.relu_gradient(builder, builder.field(incoming), activated)
    if across:
        _, *sums = normalization.gradients(builder, opened, x, statistics, weight)
        weight_gradient, bias_gradient = merged = _collective(builder, across.merge_sums, sums, 2, across.ranks)
        x_gradient = normalization.input_gradient(builder, opened, x, statistics, weight, merged, across.numbers)
    else:
        x_gradient, weight_gradient, bias_gradient = normalization.gradients(builder, opened, x, statistics, weight)
    fields = (x_gradient, opened, weight_gradient, bias_gradient, None, None)
    gradients = tuple(
        builder.export(builder.cast(field, tensor.dtype), tensor.shape, _dense_like(tensor))
        if field and operand.needs_gradient
        else None
        for field, operand, tensor in zip(fields, operands, inputs, strict=True)
        if operand and tensor
    )
    graph = builder.graph((result, *moments), (incoming,), gradients, filter(None, (inputs[1], inputs[3], result)))
    plan = plan_graph(graph, options)
    # Ranks must all choose alike, whatever their share of the batch.
    may_decline = options.machine.target.is_gpu and not options.force and not across
    if may_decline and is_bound_by_launches([plan.forward, plan.backward][: 1 + any(gradients)], options.machine):
        return None
    try:
        return start_plan(plan, options.machine)
    except NoKernelsError:
        return None


def _collective(builder: Builder, merge: str, vectors: Sequence[Value], results: int, *constants: Any) -> list[Value]:
    shape = vectors[0].shape[1:2]
    merged = [builder.tensor(shape, (1,)) for _ in range(results)]
    call = Call(Named(merge), (*map(Operand, range(len(vectors))), *constants), {}, (True,) * results)
    operation = External("collective", NEEDS_RANKS, call)
    builder.external(operation, [builder.export(vector, shape, (1,)) for vector in vectors], merged)
    return [builder.field(vector) for vector in merged]


def _result_strides(x: Value) -> Shape:
    """As BatchNorm's: channels-last if the input is, and otherwise contiguous."""
    strides = _dense_like(x)
    keeps = len(x.shape) > 3 and is_channels_last(as_field(x.shape), as_field(strides, 0))
    return strides if keeps else dense_strides(x.shape)


def _dense_like(tensor: Value) -> Shape:
    """The tensor's own strides if it is dense, as with `torch.empty_like`."""
    strides = tensor.strides or dense_strides(tensor.shape)
    return torch.empty_like(torch.empty_strided(tensor.shape, strides, device="meta")).stride()


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compiled: CompiledGraph, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = compiled.forward(list(tensors))
        outputs = len(results) - len(compiled.plan.saved)
        context.compiled = compiled
        context.save_for_backward(*results[outputs:])
        context.mark_non_differentiable(*results[1:outputs])
        context.set_materialize_grads(False)
        return tuple(results[:outputs])

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(context.needs_input_grad)
        if torch.is_grad_enabled():
            raise RuntimeError(
                "FusedBatchNorm has no double backward, which create_graph=True asks for; "
                "use torch.nn.BatchNorm and torch.relu for this layer"
            )
        return (None, *context.compiled.backward([*context.saved_tensors, gradient]))
