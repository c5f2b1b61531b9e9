"""Finds the weight gradients that could be summed in the kernel of their layer's input gradient."""

from typing import NamedTuple

from fuseline.ir.graph import Convolve, WeightGradient
from fuseline.ir.terms import Value
from fuseline.plan.expressions import Expressions
from fuseline.plan.fusion import Group


class Partner(NamedTuple):
    group: Group
    other: Value
    """Its operand that the correlation does not stage: the layer's input, shaped like the correlation's result."""


def find_partners(groups: list[Group], expressions: Expressions) -> dict[Group, Partner]:
    """By the correlation's group.

    A weight gradient is also that of the transposed convolution, with its two sides swapped. So either can take it.
    """
    graph, waiting, partners = expressions.graph, dict[object, Group](), {}
    for group in groups:
        if not group.backward or (node := group.anchor) is None:
            continue
        if isinstance(operation := node.operation, Convolve):
            waiting[node.inputs[0], operation.window, operation.transposed, node.output.shape] = group
        elif isinstance(operation, WeightGradient):
            for transposed, (staged, other) in ((False, node.inputs), (True, node.inputs[::-1])):
                producers = (graph.producers.get(graph.base(leaf)) for leaf in expressions.reading(other).leaves)
                key = staged, operation.window, transposed, other.shape
                if key in waiting and not any(producer and producer.backward for producer in producers):
                    partners[waiting.pop(key)] = Partner(group, other)
                    break
    return partners
