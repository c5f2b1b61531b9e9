"""Nodes on arrays, by onnx's reference implementation, less the cases that it gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
from onnx import GraphProto, ModelProto, TypeProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fuseline.frontends.onnx.nodes import Node, nodes_of
from fuseline.frontends.onnx.reading import opsets_of
from fuseline.frontends.onnx.whole_arrays import on_whole_arrays


def type_of(value: Any) -> TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_of(value[0]) if value else TypeProto())
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def alone(node: Node, types: Sequence[TypeProto]) -> bytes:
    """A model of this one node, which takes what the node reads."""
    inputs = [helper.make_value_info(name, kind) for name, kind in zip(node.reads, types, strict=True)]
    graph = helper.make_graph([node.proto], "node", inputs, list(map(helper.make_empty_tensor_value_info, node.writes)))
    opsets = [helper.make_opsetid(*entry) for entry in node.opsets.items()]
    return bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())


def function_of(serialized: bytes) -> Callable[..., list[Any]]:
    model = ModelProto.FromString(serialized)
    node = Node(model.graph.node[0], opsets_of(model))
    if unusual := _unusual_recurrence(node):
        raise ValueError(f"neither Fuseline nor onnx has an implementation of {node} with {unusual}")
    try:
        evaluator = ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(f"neither Fuseline nor onnx has an implementation of {node}: {error}") from error

    def call(*values: Any) -> list[Any]:
        known = dict(zip(node.reads, values, strict=True))
        if node.operator in _CONTROL:
            return _CONTROL[node.operator](node, known)
        if (lengths := node.formal_inputs.get("sequence_lens")) and node.operator in _ACTIVATIONS:
            steps = known[node.proto.input[0]].shape[node.attributes.get("layout", 0)]
            if (known[lengths] != steps).any():
                raise ValueError(f"{node} got sequences of several lengths, which onnx ignores; pass each on its own")
        try:
            with numpy.errstate(all="ignore"):
                results = on_whole_arrays(node, known) or evaluator.run(None, known)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{node} fails: {error.__cause__ or error}") from error
        return [numpy.asarray(result) if numpy.isscalar(result) else result for result in results]

    return call


def evaluate(node: Node, values: Sequence[Any]) -> list[Any]:
    return function_of(alone(node, list(map(type_of, values))))(*values)


def evaluate_graph(
    graph: GraphProto, opsets: Mapping[str, int], known: Mapping[str, Any], prepare: Callable[[Any], Any] = lambda x: x
) -> list[Any]:
    """`known` has its inputs, and may have its weights. `prepare` sees each result first."""
    values = {each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name not in known} | {
        **known
    }
    nodes = list(nodes_of(graph, opsets))
    last_reader = {name: node for node in nodes for name in node.reads} | {value.name: None for value in graph.output}
    for node in nodes:
        found = evaluate(node, [values[name] for name in node.reads])
        values |= zip(node.writes, map(prepare, found), strict=False)
        for name in node.reads:
            if last_reader[name] is node:
                del values[name]
    return [values[value.name] for value in graph.output]


def _branch(node: Node, known: Mapping[str, Any]) -> list[Any]:
    graph = node.attributes["then_branch" if known[node.proto.input[0]].item() else "else_branch"]
    return evaluate_graph(graph, node.opsets, known)


def _loop(node: Node, known: Mapping[str, Any]) -> list[Any]:
    body, (most, condition, *carried) = node.attributes["body"], map(known.get, node.proto.input)
    goes_on, rows = numpy.array(True) if condition is None else condition, list[list[Any]]()
    while (most is None or len(rows) < most) and (condition is None or goes_on):
        given = zip(
            (value.name for value in body.input), (numpy.array(len(rows), "i8"), goes_on, *carried), strict=True
        )
        goes_on, *results = evaluate_graph(body, node.opsets, {**known, **dict(given)})
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    scanned = body.output[1 + len(carried) :]
    return carried + [numpy.stack([row[i] for row in rows]) if rows else _none_of(v) for i, v in enumerate(scanned)]


def _none_of(value: ValueInfoProto) -> Any:
    kind = value.type.tensor_type
    return numpy.empty(
        (0, *(axis.dim_value for axis in kind.shape.dim)), helper.tensor_dtype_to_np_dtype(kind.elem_type)
    )


def _unusual_recurrence(node: Node) -> str | None:
    """The reference implementation ignores these."""
    usual = _ACTIVATIONS.get(node.operator, [])
    given = [name.decode() for name in node.attributes.get("activations", ())] if usual else []
    if given not in ([], usual, 2 * usual):
        return f"the activations {', '.join(given)}"
    return next((name for name in ("clip", "input_forget") if usual and node.attributes.get(name)), None)


_CONTROL = {"If": _branch, "Loop": _loop}
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
