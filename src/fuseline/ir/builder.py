"""Builds graphs. Asking twice for the same operation gives the same value."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import count

from fuseline.ir.dtypes import BOOL, FLOAT32, DType
from fuseline.ir.graph import (
    ChannelSlice,
    Concatenate,
    Convolve,
    Extend,
    Graph,
    MaxPool,
    MaxPoolGradient,
    Node,
    Operation,
    Pointwise,
    Reduce,
    View,
    WeightGradient,
)
from fuseline.ir.layout import as_field, significant, typical_batch
from fuseline.ir.terms import (
    BATCH,
    CHANNEL,
    DEPTH,
    RANK,
    ROUNDINGS,
    Attention,
    AxisMap,
    Constant,
    External,
    Function,
    Origin,
    ReduceChannels,
    Resample,
    Shape,
    Statistic,
    Value,
    Window,
)

Operand = Value | float


class Builder:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.backward = False
        """Whether the nodes added next belong to the backward pass."""
        self.origin: Origin | None = None
        self._numbers = count()
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._makers: dict[Value, Node] = {}
        self._views: set[Value] = set()

    def input(self, shape: Sequence[int], strides: Sequence[int], dtype: DType = FLOAT32) -> Value:
        self.inputs.append(value := self.tensor(shape, strides, dtype))
        return value

    @cached_property
    def typical_batch(self) -> int:
        """It is settled by the inputs that there are when it is first asked for."""
        return typical_batch(value.shape for value in self.inputs)

    def graph(
        self,
        outputs: Iterable[Value | None],
        output_gradients: Iterable[Value] = (),
        input_gradients: Iterable[Value | None] = (),
        volatile: Iterable[Value] = (),
    ) -> Graph:
        gradients = tuple(output_gradients), tuple(input_gradients)
        inputs, nodes = tuple(self.inputs), tuple(self.nodes)
        return Graph(inputs, nodes, tuple(outputs), self.typical_batch, *gradients, frozenset(volatile))

    def tensor(self, shape: Sequence[int], strides: Sequence[int], dtype: DType = FLOAT32) -> Value:
        """A tensor that the frontend makes: a gradient, or the result of an external operation."""
        return Value(next(self._numbers), tuple(shape), dtype, tuple(strides))

    def external(self, operation: External | Attention, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        """An operation on whole tensors in memory, into which nothing is fused."""
        self.nodes.append(Node(operation, tuple(inputs), tuple(outputs), self.backward, self.origin))

    def alias(self, tensor: Value, shape: Sequence[int], strides: Sequence[int]) -> Value:
        """What one of our kernels writes, as the tensor that the frontend is to see."""
        result = self.tensor(shape, strides, tensor.dtype)
        self.nodes.append(Node(View(), (tensor,), (result,), self.backward))
        return result

    def field(self, tensor: Value) -> Value:
        """Sees a tensor as a field."""
        assert tensor.strides is not None
        return self.view(tensor, as_field(tensor.shape), as_field(tensor.strides, 0))

    def view(self, tensor: Value, shape: Shape, strides: Shape) -> Value:
        """Sees a tensor's memory as any field."""
        (view,) = self._add(View(), (tensor,), shape, dtype=tensor.dtype, strides=significant(shape, strides))
        self._views.add(view)
        return view

    def with_channel_axis(self, tensor: Value) -> Value:
        """A tensor of samples and voxels, seen with one channel."""
        assert tensor.strides is not None
        shape, strides = ((*numbers[:1], 1, *numbers[1:]) for numbers in (tensor.shape, tensor.strides))
        return self._add(View(), (tensor,), shape, dtype=tensor.dtype, strides=strides)[0]

    def export(self, field: Value, shape: Sequence[int], strides: Sequence[int]) -> Value:
        """A fresh tensor with the field's numbers. The two shapes differ in unit axes at most."""
        remaining = (stride for size, stride in zip(shape, strides, strict=True) if size != 1)
        return self.export_as(field, [0 if size == 1 else next(remaining) for size in field.shape], shape, strides)

    def export_as(self, field: Value, layout: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> Value:
        """A fresh tensor, whose memory holds the field with the strides `layout`."""
        pinned = self.tensor(field.shape, significant(field.shape, layout), field.dtype)
        self.nodes.append(Node(Pointwise(Function.COPY), (field,), (pinned,), self.backward))
        return self.alias(pinned, shape, strides)

    def apply(self, function: Function, *operands: Operand, shape: Shape = (1,) * RANK) -> Value:
        """The result has the shape to which the operands and `shape` broadcast."""
        values = tuple(o if isinstance(o, Value) else self.constant(o) for o in operands)
        shape = tuple(map(max, shape, *(value.shape for value in values)))
        dtype = BOOL if function.compares else FLOAT32
        return self._add(Pointwise(function), values, shape, dtype=dtype)[0]

    def cast(self, field: Value, dtype: DType) -> Value:
        if field.dtype == dtype:
            return field
        return self._add(Pointwise(ROUNDINGS.get(dtype, Function.COPY)), (field,), field.shape, dtype=dtype)[0]

    def constant(self, number: float) -> Value:
        return self._add(Constant(float(number)), (), (1,) * RANK)[0]

    def add(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.ADD, left, right)

    def subtract(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.SUBTRACT, left, right)

    def multiply(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.MULTIPLY, left, right)

    def divide(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.DIVIDE, left, right)

    def less(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.LESS, left, right)

    def less_equal(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.LESS_EQUAL, left, right)

    def equal(self, left: Operand, right: Operand) -> Value:
        return self.apply(Function.EQUAL, left, right)

    def multiply_add(self, left: Operand, right: Operand, addend: Operand) -> Value:
        return self.apply(Function.MULTIPLY_ADD, left, right, addend)

    def select(self, mask: Value, if_set: Operand, if_clear: Operand) -> Value:
        return self.apply(Function.SELECT, mask, if_set, if_clear)

    def concatenate(self, fields: Sequence[Value]) -> Value:
        shape = _with_channels(fields[0].shape, sum(field.shape[CHANNEL] for field in fields))
        return self._add(Concatenate(), tuple(fields), shape)[0]

    def extend(self, operation: Extend, operands: Sequence[Value], shape: Shape) -> Value:
        return self._add(operation, (self._convertible(operands[0]), *operands[1:]), shape)[0]

    def staged(self, extended: Value) -> Value:
        """Its numbers for any user, as the result of a kernel that only stages them."""
        return self._add(Resample((None, None, None)), (extended,), extended.shape)[0]

    def channel_slice(self, field: Value, start: int, channels: int) -> Value:
        return self._add(ChannelSlice(start), (field,), _with_channels(field.shape, channels))[0]

    def reduce(self, statistic: Statistic, field: Value, over_batch: bool, group: int = 1) -> tuple[Value, ...]:
        over_batch = over_batch or field.shape[BATCH] == 1
        shape = (1 if over_batch else field.shape[BATCH], field.shape[CHANNEL], 1, 1, 1)
        return self._add(Reduce(statistic, over_batch, group), (field,), shape, results=statistic.results)

    def convolve(self, x: Value, weight: Value, window: Window, transposed: bool, shape: Shape) -> Value:
        return self._add(Convolve(window, transposed), (self._convertible(x), weight), shape)[0]

    def weight_gradient(self, x: Value, gradient: Value, window: Window) -> Value:
        shape = (gradient.shape[CHANNEL], x.shape[CHANNEL] // window.groups, *window.kernel)
        return self._add(WeightGradient(window), (self._convertible(x), self._convertible(gradient)), shape)[0]

    def max_pool(self, x: Value, window: Window, shape: Shape) -> tuple[Value, ...]:
        return self._add(MaxPool(window), (self._convertible(x),), shape, results=2)

    def max_pool_gradient(self, gradient: Value, winners: Value, window: Window, shape: Shape) -> Value:
        return self._add(MaxPoolGradient(window), (self._convertible(gradient), winners), shape)[0]

    def resample(self, x: Value, maps: Sequence[AxisMap | None], fill: float = 0.0) -> Value:
        if not any(maps):
            is_extended = x in self._makers and isinstance(self._makers[x].operation, Extend)
            return self.staged(x) if is_extended else self.apply(Function.COPY, x)
        extent = (axis.outputs if axis else size for axis, size in zip(maps, x.shape[DEPTH:], strict=True))
        return self._add(Resample(tuple(maps), fill), (self._convertible(x),), (*x.shape[:DEPTH], *extent))[0]

    def made_by(self, field: Value) -> Node | None:
        """If that is a node of the pass under way."""
        node = self._makers.get(field)
        return node if node and node.backward == self.backward else None

    def reduce_channels(self, x: Value, maximum: bool = False) -> Value:
        if x.shape[CHANNEL] == 1:
            return self.apply(Function.COPY, x)
        return self._add(ReduceChannels(maximum), (self._convertible(x),), _with_channels(x.shape, 1))[0]

    def _convertible(self, field: Value) -> Value:
        """Gives the planner a copy to store channels-last, should that beat reading the frontend's layout."""
        return self.apply(Function.COPY, field) if field in self._views else field

    def _add(
        self,
        operation: Operation,
        inputs: tuple[Value, ...],
        shape: Shape,
        *,
        dtype: DType = FLOAT32,
        strides: Shape | None = None,
        results: int = 1,
    ) -> tuple[Value, ...]:
        key = (operation, inputs, shape, strides)
        if key not in self._known:
            self._known[key] = tuple(Value(next(self._numbers), shape, dtype, strides) for _ in range(results))
            self.nodes.append(Node(operation, inputs, self._known[key], self.backward, self.origin))
            self._makers |= dict.fromkeys(self._known[key], self.nodes[-1])
        return self._known[key]


def _with_channels(shape: Shape, channels: int) -> Shape:
    return (shape[BATCH], channels, *shape[CHANNEL + 1 :])
