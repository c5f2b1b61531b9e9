"""From a file's nodes to our graph. What is constant is folded, and what no rule takes is left to onnx."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy
import onnx
from onnx import GraphProto, ModelProto, TypeProto, numpy_helper

from fuseline import process
from fuseline.frontends.onnx import reference
from fuseline.frontends.onnx.attention import attended, scores_after
from fuseline.frontends.onnx.files import Contents, Files, Stored
from fuseline.frontends.onnx.items import Forms, Item, constant_item, inferred_item
from fuseline.frontends.onnx.nodes import Node, nodes_of
from fuseline.frontends.onnx.reading import array_of, fill_in, opsets_of, tensors_within
from fuseline.ir.arrangements import Arrangement
from fuseline.ir.builder import Builder, Operand
from fuseline.ir.dtypes import OPAQUE
from fuseline.ir.graph import Graph
from fuseline.ir.layout import dense_strides
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import External, Origin, Shape, Value

Rule = Callable[..., Item | Sequence[Item]]
"""Takes the `Lowering`, and an item or None for each of the node's inputs."""

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# Inference reads shapes, axes and scales from its inputs, and would only copy the rest.
_MOST_NUMBERS_FOR_INFERENCE = 1024


class Lowering(Forms):
    def __init__(self, model: ModelProto, contents: Contents, files: Files, rules: Mapping[str, Rule]) -> None:
        super().__init__(Builder())
        self.node: Node
        """The one being lowered."""
        self.inferred: list[Item] = []
        """Its results as onnx infers them."""
        self.resized_axes: set[int] = set()
        """Those along which an input's size is not the fixed one that the file declares."""
        self._model, self._contents, self._files, self._rules = model, contents, files, rules
        self._items: dict[str, Item] = {}

    def lower(self, inputs: Sequence[TypeProto]) -> Graph:
        for port, kind in zip(self._contents.inputs, inputs, strict=True):
            item = self._items[port.name] = inferred_item(kind)
            item.tensor = self.builder.input(item.shape, dense_strides(item.shape), item.dtype)
            sizes = enumerate(zip(port.shape or (), item.shape, strict=False))
            self.resized_axes |= {axis for axis, (fixed, size) in sizes if isinstance(fixed, int) and fixed != size}
        return self.builder.graph(
            [self.dense(item) for item in self._lower_graph(self._model.graph, self._contents.weights)]
        )

    def fold(self, inputs: Sequence[Any], prepare: Callable[[Any], Any]) -> list[Any]:
        """The outputs for these inputs, from the reference implementation alone. `prepare` sees each value first."""
        self._add_weights(self._model.graph, self._contents.weights)
        values = {name: prepare(item.constant) for name, item in self._items.items()}
        values |= {port.name: prepare(x) for port, x in zip(self._contents.inputs, inputs, strict=True)}
        for tensor in (tensor for node in self._model.graph.node for tensor in tensors_within(node)):
            fill_in(tensor, self._files)
        return reference.evaluate_graph(self._model.graph, opsets_of(self._model), values, prepare)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or the constant input that has taken its place in later opsets, as Python's numbers."""
        if name not in self.node.formal_inputs:
            return self.node.attributes.get(name, default)
        if (constant := self._items[self.node.formal_inputs[name]].constant) is None:
            raise DeclinedError(f"its {name} is only known when it runs")
        return constant.tolist()

    @property
    def result_shape(self) -> Shape:
        if self.inferred[0].dtype == OPAQUE:
            raise DeclinedError("its result's shape depends on the data")
        return self.inferred[0].shape

    def operand(self, item: Item, whole: Arrangement) -> Operand:
        """A single constant number is built into the kernel."""
        field = self.field_as(item, whole) if item.constant is None or prod(item.shape) != 1 else None
        return field or float(item.constant.item())

    def _add_weights(self, graph: GraphProto, weights: Mapping[str, Stored]) -> None:
        for tensor in graph.initializer:
            stored = weights.get(tensor.name)
            array = self._files.array(stored) if stored else array_of(tensor, self._files)
            self._items[tensor.name] = constant_item(array, stored)
        if graph.sparse_initializer:
            raise ValueError("it has sparse weights; export it with dense ones")

    def _lower_graph(self, graph: GraphProto, weights: Mapping[str, Stored]) -> list[Item]:
        self._add_weights(graph, weights)
        for node in nodes_of(graph, opsets_of(self._model)):
            self.node, self.builder.origin = node, Origin(node.name, node.operator)
            for tensor in tensors_within(node.proto):
                fill_in(tensor, self._files)
            try:
                results = self._lower_node(node, items := self._named(node.reads))
            except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                if str(error).startswith(str(node)) or node.operator == "If":
                    raise ValueError(str(error)) from None
                shapes = ", ".join(str(self._items[name].shape) for name in node.reads if name in self._items)
                raise ValueError(f"{node} cannot take {shapes or 'its inputs'}: {str(error).strip()}") from None
            if len(results) == 1 and not results[0].scores and results[0].constant is None:
                inputs = [self._items[name] for name in node.proto.input if name]
                results[0].scores = scores_after(node, inputs, results[0]) if results[0] not in items else None
            self._items |= zip(node.writes, results, strict=True)
        return self._named(value.name for value in graph.output)

    def _named(self, names: Iterable[str]) -> list[Item]:
        try:
            return [self._items[name] for name in names]
        except KeyError as error:
            raise ValueError(f"the file is damaged, as nothing before makes {error}") from None

    def _lower_node(self, node: Node, items: list[Item]) -> Sequence[Item]:
        if node.operator == "Identity":
            return items
        if node.operator == "Constant" and "value" in node.attributes:
            return [constant_item(numpy_helper.to_array(node.attributes["value"]))]
        if node.operator == "If" and items[0].constant is not None:
            return self._lower_graph(node.attributes["then_branch" if items[0].constant.item() else "else_branch"], {})
        self.inferred = self._infer(node, items)
        process.require_memory(sum(prod(item.shape) * item.dtype.itemsize for item in self.inferred), f"{node}")
        if node.operator in ("Shape", "Size") and items[0].dtype != OPAQUE:
            items = [constant_item(numpy.broadcast_to(numpy.float32(0), items[0].shape))]
        if all(item.constant is not None for item in items) and not node.operator.startswith(_RANDOM):
            return list(map(constant_item, reference.evaluate(node, [item.constant for item in items])))
        if self.inferred and (result := attended(self, node, items, self.inferred[0].shape)):
            return [result]
        try:
            if node.operator not in self._rules:
                raise DeclinedError("there is no kernel for this operator")
            made = self._rules[node.operator](self, *(self._items[name] if name else None for name in node.proto.input))
            if len(results := [made] if isinstance(made, Item) else made) != len(node.writes):
                raise DeclinedError("a result is needed that the fused form does not make")
        except DeclinedError as declined:
            return self._fall_back(node, items, str(declined))
        return results

    def _infer(self, node: Node, items: list[Item]) -> list[Item]:
        pairs = list(zip(node.reads, items, strict=True))
        small = (
            pair for pair in pairs if pair[1].dtype != OPAQUE and prod(pair[1].shape) <= _MOST_NUMBERS_FOR_INFERENCE
        )
        data = {name: numpy_helper.from_array(item.constant) for name, item in small if item.constant is not None}
        if node.operator == "Pad" and (axes := node.formal_inputs.get("axes", "")) in data:
            # They may be int32, which onnx's inference does not read.
            data[axes] = numpy_helper.from_array(self._items[axes].constant.astype(numpy.int64))
        types = {name: item.type for name, item in pairs}
        if any(not kind.WhichOneof("value") for kind in types.values()):
            found = {}
        else:
            opsets = list(self._model.opset_import)
            found = onnx.shape_inference.infer_node_outputs(node.schema, node.proto, types, data, None, opsets)
        return [inferred_item(found.get(name, TypeProto())) for name in node.writes]

    def _fall_back(self, node: Node, items: list[Item], reason: str) -> list[Item]:
        operation = External(
            node.operator,
            reason,
            reference.alone(node, [item.type for item in items]),
            node.operator.startswith(_RANDOM),
        )
        outputs: list[Value] = []
        for item in self.inferred:
            item.tensor = self.builder.tensor(item.shape, dense_strides(item.shape), item.dtype)
            outputs.append(item.tensor)
        self.builder.external(operation, [self.tensor(item) for item in items], outputs)
        return self.inferred
