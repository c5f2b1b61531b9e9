"""A file's nodes, with their inputs and attributes by name, and their defaults filled in."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper

from fuseline.frontends.onnx.reading import subgraphs


class Node:
    def __init__(self, proto: NodeProto, opsets: Mapping[str, int]) -> None:
        self.proto, self.opsets = proto, opsets
        self.schema = onnx.defs.get_schema(proto.op_type, opsets[proto.domain], proto.domain)
        self.operator = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
        self.version = self.schema.since_version

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}"

    @property
    def name(self) -> str:
        return str(self.proto.name or next(iter(self.proto.output), ""))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        defaults = (each.default_value for each in self.schema.attributes.values() if each.default_value.type)
        values = {each.name: helper.get_attribute_value(each) for each in (*defaults, *self.proto.attribute)}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    @cached_property
    def formal_inputs(self) -> dict[str, str]:
        """From the standard's name for an input to the graph's."""
        return {formal.name: name for formal, name in zip(self.schema.inputs, self.proto.input, strict=False) if name}

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        return list(dict.fromkeys(_reads(self.proto)))

    @property
    def writes(self) -> list[str]:
        return list(filter(None, self.proto.output))


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)} | {n for i in graph.node for n in i.output}
        used = [name for inner in graph.node for name in _reads(inner)] + [value.name for value in graph.output]
        yield from (name for name in used if name not in own)


def nodes_of(graph: GraphProto, opsets: Mapping[str, int]) -> Iterator[Node]:
    for proto in graph.node:
        node = Node(proto, opsets)
        if node.operator in ("Softmax", "LogSoftmax", "Hardmax") and node.version < 13:
            yield from _flattening(node)
        else:
            yield node


def _flattening(node: Node) -> Iterator[Node]:
    """Before opset 13 these work on all axes from theirs on, which onnx's reference implementation overlooks."""
    (x,), (y,) = node.proto.input, node.proto.output
    shape, flat, result = (f"{y}/fuseline/{step}" for step in ("shape", "flat", "result"))
    for proto in (
        helper.make_node("Shape", [x], [shape], node.name),
        helper.make_node("Flatten", [x], [flat], node.name, axis=node.attributes["axis"]),
        helper.make_node(node.operator, [flat], [result], node.name, axis=1),
        helper.make_node("Reshape", [result, shape], [y], node.name),
    ):
        yield Node(proto, node.opsets)
