"""Parses a file with onnx, and checks all that does not depend on an input's size."""

from collections.abc import Iterator
from math import prod

import numpy
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fuseline.frontends.loaded import Port
from fuseline.frontends.onnx.files import MAIN, Contents, Files, Stored
from fuseline.runtime.arrays import Array

_IN_PLACE = {"float32", "float16", "float64", "int64", "int32", "int8", "uint8"}


def parse(content: bytes, name: str) -> ModelProto:
    advice = "it may be truncated, or of another format. Fuseline loads ONNX, .pt2 and TorchScript"
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        raise ValueError(f"{name} is not a whole ONNX model: {advice}") from None
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise ValueError(f"{name} is not a whole ONNX model: {advice}")
    if opsets_of(model).get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise ValueError(f"{name} has opset {opsets_of(model)['']}, and this onnx knows {newest}; upgrade onnx")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def describe(content: bytes, name: str) -> Contents:
    model = parse(content, name)
    graph, opsets = model.graph, opsets_of(model)
    for node in _all_nodes(graph):
        if node.domain not in opsets or not onnx.defs.has(node.op_type, opsets[node.domain], node.domain):
            raise ValueError(
                f"{name} uses the operator {'.'.join(filter(None, (node.domain, node.op_type)))!r}, which its "
                "opset of the ONNX standard lacks; export it with standard operators only"
            )
        if any(attribute.name == "broadcast" for attribute in node.attribute):
            raise ValueError(
                f"{name} has opset {opsets['']}, whose broadcasting is another; export it with 11 or newer"
            )
    external: dict[str, int] = {}
    for tensor in filter(onnx.external_data_helper.uses_external_data, _all_tensors(graph)):
        location, offset, length = _external(tensor)
        external[location] = max(external.get(location, 0), offset + length)
    constants = {*(tensor.name for tensor in graph.initializer), *(s.values.name for s in graph.sparse_initializer)}
    inputs = [value for value in graph.input if value.name not in constants]
    if others := [value.name for value in inputs if not value.type.HasField("tensor_type")]:
        raise ValueError(f"{name}: the input {others[0]!r} is no tensor; export a model that takes tensors alone")
    ports = (tuple(map(_port, values)) for values in (inputs, graph.output))
    return Contents(next(ports), next(ports), dict(_weights(graph, content)), external)


def array_of(tensor: TensorProto, files: Files) -> Array:
    fill_in(tensor, files)
    return numpy_helper.to_array(tensor)


def fill_in(tensor: TensorProto, files: Files) -> None:
    """From the files that we have checked and read. onnx would open whatever the tensor names."""
    if onnx.external_data_helper.uses_external_data(tensor):
        location, offset, length = _external(tensor)
        tensor.raw_data, tensor.data_location = files.content[location][offset : offset + length], TensorProto.DEFAULT
        del tensor.external_data[:]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.type == AttributeProto.GRAPH else a.graphs)]


def tensors_within(node: NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for sparse in [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors:
            yield from (sparse.values, sparse.indices)
    for graph in subgraphs(node):
        yield from _all_tensors(graph)


def _all_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from tensors_within(node)


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from _all_nodes(inner)


def _external(tensor: TensorProto) -> tuple[str, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    size = prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    numbers = entries.get("offset", "0"), entries.get("length", str(size))
    if not entries.get("location") or not all(number.isdecimal() for number in numbers):
        raise ValueError(f"the weight {tensor.name!r} is damaged: it says that its data is at {entries}")
    return entries["location"], int(numbers[0]), int(numbers[1])


def _weights(graph: GraphProto, content: bytes) -> Iterator[tuple[str, Stored]]:
    """Protobuf does not say where a field was. They come in order, and any place with the same bytes will do."""
    position = 0
    for tensor in graph.initializer:
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if dtype.name not in _IN_PLACE or min(shape, default=1) < 1:
            continue
        if onnx.external_data_helper.uses_external_data(tensor):
            file, offset, length = _external(tensor)
        else:
            numbers = tensor.raw_data or numpy.array(tensor.float_data, "<f4").tobytes()
            file, offset, length = MAIN, content.find(numbers, position), len(numbers)
            position = max(position, offset + length)
        if length and length != prod(shape) * dtype.itemsize:
            raise ValueError(f"the weight {tensor.name!r} is damaged: it has {length:,} bytes for the shape {shape}")
        if length and offset >= 0:
            yield tensor.name, Stored(file, offset, dtype.name, shape)


def _port(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.tensor_type
    shape = [axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None for axis in kind.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name if kind.elem_type else None
    return Port(value.name, shape if kind.HasField("shape") else None, dtype)
