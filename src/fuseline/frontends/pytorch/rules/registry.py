"""The table of rules, and what they have in common."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fuseline.frontends.pytorch.lowering import ChoiceError, Fields, Lowering, Rule, example_of
from fuseline.frontends.pytorch.planes import move_indices
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.builder import Operand
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import Value

aten = torch.ops.aten
RULES: dict[Any, Rule] = {}
RESHAPES = aten.view.default, aten._unsafe_view.default
ALIASES = (aten.detach.default, aten.alias.default)


def lowers(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def pointwise(*operators: Any) -> Callable[[Rule], Rule]:
    """As `lowers`, for operators that take fields of any arrangement."""

    def register(rule: Rule) -> Rule:
        @lowers(*operators)
        def arranged(lowering: Lowering, /, *arguments: Any, **keywords: Any) -> Fields:
            return lowering.pointwise(lambda: rule(lowering, *arguments, **keywords))

        return rule

    return register


def delegate_if_faster(saved: float) -> None:
    """Leaves the operator to PyTorch if that is predicted to save some seconds."""
    if saved > 0:
        raise ChoiceError(f"PyTorch's kernel is predicted to be {saved * 1e3:.2f} ms faster or more on this shape")


def require_cpu(lowering: Lowering, otherwise: str) -> None:
    """A GPU has no kernels with an anchor."""
    if lowering.options.machine.target.is_gpu:
        raise ChoiceError(f"on a GPU, {otherwise}")


def operands(lowering: Lowering, *arguments: Node | float) -> list[Operand]:
    """Broadcast to the result's number of axes."""
    if any(isinstance(argument, complex) for argument in arguments):
        raise DeclinedError("the kernels take real numbers")
    rank = len(lowering.result_shape)
    return [lowering.field(a, rank) if isinstance(a, Node) else float(a) for a in arguments]


def rows_of(lowering: Lowering, x: Node) -> Arrangement:
    """With its last axis as the channels: as it is, or so that the reshape after a flat product can be undone."""
    if (known := lowering.arranged(x)) and known.arrangement.has_channels_at(-1):
        return known.arrangement
    *leading, channels = shape = example_of(x).shape
    if (
        x.target in RESHAPES
        and len(shape) == 2
        and (before := example_of(x.all_input_nodes[0]).shape)[-1:] == (channels,)
    ):
        leading = list(before[:-1])
    return Arrangement.of_rows(leading, channels).reshaped(shape)


def only(wanted: list[bool], results: Sequence[Value | Arranged]) -> Fields:
    return [result if keep else None for keep, result in zip(wanted, results, strict=True)]


def source_of(node: Node) -> Node:
    """The operator that made a result which backward has kept."""
    while node.target in (*ALIASES, operator.getitem, move_indices):
        node = node.all_input_nodes[0]
    return node
