"""The operators that stand for attention that was spelled out."""

from functools import partial

from torch import Tensor
from torch.fx import Node

from fuseline.frontends.pytorch.attention_operator import ATTENTION, ATTENTION_BACKWARD
from fuseline.frontends.pytorch.fallbacks import Call, Named, Operand
from fuseline.frontends.pytorch.lowering import Fields, Lowering
from fuseline.frontends.pytorch.rules.registry import lowers, require_cpu
from fuseline.ir import attention
from fuseline.ir.arrangements import Arranged
from fuseline.ir.terms import External, Value


def _operands(lowering: Lowering, matrices: list[Node], addends: list[Node]) -> list[Value]:
    require_cpu(lowering, "attention stays with PyTorch")
    wanted = [(node, False) for node in matrices] + [(node, True) for node in addends]
    for node, is_addend in wanted:
        if (node, is_addend) not in lowering.attention_operands:
            if not (source := lowering.computed(node)):
                source = Arranged.in_order(lowering.field(node))
            lowering.attention_operands[node, is_addend] = attention.as_operand(lowering.builder, source, is_addend)
    return [lowering.attention_operands[each] for each in wanted]


@lowers(ATTENTION)
def attend(lowering: Lowering, queries: Node, keys: Node, values: Node, addends: list[Node], scale: float) -> Fields:
    result = attention.attend(
        lowering.builder, _operands(lowering, [queries, keys, values], addends), scale, lowering.result_shape
    )
    return lambda _: result


@lowers(ATTENTION_BACKWARD)
def attend_backward(
    lowering: Lowering,
    gradient: Node,
    queries: Node,
    keys: Node,
    values: Node,
    addends: list[Node],
    scale: float,
    learning: int,
) -> Fields:
    incoming, *operands = _operands(lowering, [gradient, queries, keys, values], addends)
    position, threads = 3 + learning if learning >= 0 else None, lowering.options.machine.threads
    shares = attention.gradient_shares(lowering.builder, incoming, operands, scale, position, threads)
    return [partial(_summed, lowering, each) for each in shares]


def _summed(lowering: Lowering, shares: Value, example: Tensor) -> Value:
    builder, shape = lowering.builder, tuple(example.shape)
    if shares.elements == example.numel() and shares.strides and shares.strides[-1] == 1:
        return builder.alias(shares, shape, example.stride())
    result, call = builder.tensor(shape, example.stride()), Call(Named("sum_shares"), (Operand(0), shape), {})
    builder.external(External("sum_shares", "it adds up the threads' shares", call), [shares], [result])
    return result
