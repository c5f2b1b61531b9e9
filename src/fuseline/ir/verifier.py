"""Checks graphs, so that a broken one stops after the pass that broke it. `bounds` checks programs."""

from fuseline.ir.bounds import InvalidIRError, undefined
from fuseline.ir.dtypes import BOOL
from fuseline.ir.graph import (
    ChannelSlice,
    Concatenate,
    Convolve,
    Extend,
    Graph,
    MaxPool,
    MaxPoolGradient,
    Node,
    Pointwise,
    Reduce,
    View,
    WeightGradient,
)
from fuseline.ir.layout import reach
from fuseline.ir.terms import (
    BATCH,
    CHANNEL,
    DEPTH,
    FIELD_DTYPES,
    RANK,
    Attention,
    External,
    Function,
    ReduceChannels,
    Resample,
    Shape,
    Value,
    Window,
)


def verify_graph(graph: Graph, after: str) -> None:
    forward, defined = set(graph.inputs), {*graph.inputs, *graph.output_gradients}
    extended = set[Value]()
    for node in graph.nodes:
        problem = undefined(node.inputs, defined if node.backward else forward) or _problem(node)
        if not problem and not defined.isdisjoint(node.outputs):
            problem = "defines a value twice"
        if not problem and any(value in extended and value not in node.staged for value in node.inputs):
            problem = "reads a field with halos outside its prologue"
        if isinstance(node.operation, Extend):
            extended.add(node.output)
        if problem:
            raise InvalidIRError(f"after {after}: {node.operation} {problem}")
        defined.update(node.outputs)
        if not node.backward:
            forward.update(node.outputs)
    if problem := undefined(graph.outputs, forward) or undefined(graph.input_gradients, defined):
        raise InvalidIRError(f"after {after}: the graph's result {problem}")


def _problem(node: Node) -> str | None:
    if isinstance(node.operation, External | Attention):
        return "passes a value that has no layout" if any(v.strides is None for v in node.inputs) else None
    if isinstance(node.operation, View):
        return "reaches beyond its operand" if _reach(node.output) > _reach(node.inputs[0]) else None
    if any(len(value.shape) != RANK or value.elements == 0 for value in (*node.inputs, *node.outputs)):
        return "has an operand that is not a field"
    selects = node.operation == Pointwise(Function.SELECT)
    fields = node.inputs[: len(node.operation.places)] if isinstance(node.operation, Extend) else node.inputs
    for index, value in enumerate(fields):
        if value.dtype not in ((BOOL,) if selects and index == 0 else FIELD_DTYPES):
            return f"has a {value.dtype} operand in place {index}"
    if not _shapes_agree(node):
        return f"cannot make {node.outputs[0].shape} from {[value.shape for value in node.inputs]}"
    return None


def _shapes_agree(node: Node) -> bool:
    shapes, result = [value.shape for value in node.inputs], node.outputs[0].shape
    match node.operation:
        case Pointwise(function):
            pairs = (pair for shape in shapes for pair in zip(shape, result, strict=True))
            return len(shapes) == function.arity and all(size in (1, whole) for size, whole in pairs)
        case Concatenate():
            return _same_voxels(shapes, result) and sum(shape[CHANNEL] for shape in shapes) == result[CHANNEL]
        case ChannelSlice(start):
            return _same_voxels(shapes, result) and 0 <= start <= shapes[0][CHANNEL] - result[CHANNEL]
        case Extend(axis, places):
            return len({(*shape[:axis], *shape[axis + 1 :]) for shape in (*shapes[: len(places)], result)}) == 1
        case Reduce(_, over_batch, group):
            batch, channels = shapes[0][:DEPTH]
            return channels % group == 0 and result == (1 if over_batch else batch, channels, 1, 1, 1)
        case Convolve(window, True):
            # Output padding may add up to a stride's worth of outputs, which is what the floor in `_convolves` drops.
            return _convolves(result, shapes[1], shapes[0], window)
        case Convolve(window, False):
            return _convolves(shapes[0], shapes[1], result, window)
        case WeightGradient(window):
            return _convolves(shapes[0], result, shapes[1], window)
        case MaxPool(window):
            return _pools(shapes[0], result, window)
        case MaxPoolGradient(window):
            return shapes[0] == shapes[1] and _pools(result, shapes[0], window)
        case Resample(maps):
            sizes = zip(maps, shapes[0][DEPTH:], result[DEPTH:], strict=True)
            fit = ((axis.inputs, axis.outputs) == (a, b) if axis else a == b for axis, a, b in sizes)
            inside = (0 <= source < axis.inputs for axis in maps if axis for source in axis.sources)
            return shapes[0][:DEPTH] == result[:DEPTH] and all(fit) and all(inside)
        case ReduceChannels():
            return _same_voxels(shapes, result) and result[CHANNEL] == 1
    return not shapes


def _pools(source: Shape, result: Shape, window: Window) -> bool:
    """`ceil_mode` may add an output."""
    extra = map(int.__sub__, result[DEPTH:], window.outputs(source[DEPTH:]))
    return source[:DEPTH] == result[:DEPTH] and window.groups == source[CHANNEL] and all(n in (0, 1) for n in extra)


def _convolves(source: Shape, weight: Shape, result: Shape, window: Window) -> bool:
    fits = (weight[0], weight[1] * window.groups, *weight[DEPTH:]) == (result[CHANNEL], source[CHANNEL], *window.kernel)
    fits &= result[CHANNEL] % window.groups == 0
    return fits and result == (source[BATCH], result[CHANNEL], *window.outputs(source[DEPTH:]))


def _same_voxels(shapes: list[Shape], result: Shape) -> bool:
    return all((shape[BATCH], shape[DEPTH:]) == (result[BATCH], result[DEPTH:]) for shape in shapes)


def _reach(value: Value) -> int:
    return 0 if value.strides is None else reach(value.shape, value.strides)
