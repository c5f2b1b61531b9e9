"""Backward for those outputs alone that got a gradient.

Zeros cannot stand in for a missing gradient, as zero times infinity is NaN. So wherever the gradients of different
outputs meet, each passes a gate that a flag opens. One plan then serves every choice of outputs, less the
instructions that only lead to closed gates.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.driver import CompiledGraph
from fuseline.frontends.pytorch.nodes import is_tangent
from fuseline.ir.terms import Value
from fuseline.plan.pruning import without_gradients
from fuseline.runtime.runner import Runner

Sources = frozenset[int]
"""The incoming gradients that something is computed from, by their positions."""


@dataclass
class Gates:
    incoming: list[int]
    """Positions, among which AOTAutograd also has tokens for the order of effects."""
    flags: list[tuple[Sources, torch.device]] = field(default_factory=list)
    """Further inputs of backward. Each is 1 if any of its sources is there."""
    results: list[Sources] = field(default_factory=list)

    def ungated(self, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Backward's inputs, less the flags."""
        return inputs[: len(inputs) - len(self.flags)]


def add_gates(joint: fx.Graph, forward_outputs: int) -> Gates:
    placeholders = joint.find_nodes(op="placeholder")
    tangents = enumerate(filter(is_tangent, placeholders))
    sources = {node: frozenset([position]) for position, node in tangents if "token" not in node.name}
    gates = Gates([position for (position,) in sources.values()])
    conditions: dict[tuple[Sources, torch.device], fx.Node] = {}
    first_operator = placeholders[-1].next

    def gated(gradient: fx.Node, reader: fx.Node) -> fx.Node:
        example = gradient.meta["val"]
        key = sources[gradient], example.device
        if key not in conditions:
            with joint.inserting_before(first_operator):
                flag = joint.placeholder(f"tangents_flag_{len(conditions)}")
            flag.meta["val"] = example.new_empty((), dtype=torch.float32)
            conditions[key] = _insert(reader, torch.ops.aten.gt.Scalar, flag, 0)
            gates.flags.append(key)
        return _insert(reader, torch.ops.aten.where.ScalarOther, conditions[key], gradient, 0)

    for node in list(joint.nodes)[len(placeholders) : -1]:
        if operands := [operand for operand in node.all_input_nodes if operand in sources]:
            sources[node] = frozenset().union(*(sources[operand] for operand in operands))
            for operand in operands:
                if sources[operand] != sources[node] and _is_inexact(operand.meta.get("val")):
                    node.replace_input_with(operand, gated(operand, node))
    results = torch_internals.tree_leaves(joint.output_node().args)[forward_outputs:]
    gates.results = [sources.get(result, frozenset()) for result in results]
    return gates


def _insert(reader: fx.Node, target: Any, *arguments: Any) -> fx.Node:
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(target, arguments)
    node.meta = reader.meta | {"val": target(*fx.map_arg(arguments, lambda operand: operand.meta["val"]))}
    return node


def _is_inexact(example: object) -> bool:
    return isinstance(example, Tensor) and (example.is_floating_point() or example.is_complex())


class GatedBackward:
    """Takes None for a missing gradient, and returns None for those that follow from missing ones alone."""

    def __init__(self, compiled: CompiledGraph, gates: Gates) -> None:
        self._compiled, self._gates, self._first = compiled, gates, len(compiled.plan.saved)
        inputs = compiled.plan.backward.inputs
        self._inputs = gates.ungated(inputs)
        self._flags = inputs[len(self._inputs) :]
        self._variants: dict[Sources, tuple[Runner, list[Tensor]]] = {}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        missing = frozenset(position for position in self._gates.incoming if arguments[self._first + position] is None)
        runner, flags = self._variants.get(missing) or self._variants.setdefault(missing, self._without(missing))
        arguments += flags
        return runner(arguments)

    def _without(self, missing: Sources) -> tuple[Runner, list[Tensor]]:
        gates, backward = self._gates, self._compiled.backward
        with torch.inference_mode(False):
            flags = [torch.tensor(not s <= missing, dtype=torch.float32, device=device) for s, device in gates.flags]
        if not missing:
            return backward, flags
        absent = {self._inputs[self._first + position] for position in missing}
        absent |= {flag for flag, (sources, _) in zip(self._flags, gates.flags, strict=True) if sources <= missing}
        wanted = [not sources or not sources <= missing for sources in gates.results]
        return backward.for_part(without_gradients(self._compiled.plan, absent, wanted)), flags
