"""The graph: what a model computes, before any decision on how.

Our own operations work on *fields*: values of shape (batch, channels, depth, height, width). 1D and 2D data
have unit axes. Arithmetic is in float32; a field of a narrower dtype holds numbers that were rounded to it.
Tensors of any other kind only pass between `External` operations, and a `View` leads from one world to the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from fuseline.ir.terms import (
    Attention,
    Constant,
    External,
    Function,
    Origin,
    ReduceChannels,
    Resample,
    Statistic,
    Value,
    Window,
)


@dataclass(frozen=True)
class Pointwise:
    """Operands broadcast to the result's shape."""

    function: Function


@dataclass(frozen=True)
class Concatenate:
    """Joins fields along their channels."""


@dataclass(frozen=True)
class ChannelSlice:
    start: int


@dataclass(frozen=True)
class Extend:
    """Lays a field and its *halos* along a voxel axis, each from its place on, with `fill` where there is none.

    What lies outside the result is cropped. Only prologues evaluate it, and it is never stored. The halos may still be
    arriving: a further operand is then the *signal* that `kernels.Span` describes.
    """

    axis: int
    places: tuple[int, ...]
    fill: float


@dataclass(frozen=True)
class Reduce:
    """Reduces over voxels, over each run of `group` channels, and perhaps over the batch.

    Results keep every channel: the members of a group hold the same number.
    """

    statistic: Statistic
    over_batch: bool
    group: int = 1


@dataclass(frozen=True)
class Convolve:
    """(input, weight) -> output. The transposed form is also the input gradient of the ordinary one."""

    window: Window
    transposed: bool


@dataclass(frozen=True)
class WeightGradient:
    """(input, output gradient) -> the weight gradient of an ordinary convolution."""

    window: Window


@dataclass(frozen=True)
class MaxPool:
    """input -> (the largest number in each window, and its *winner*: the tap at which it lies, counted from zero)."""

    window: Window


@dataclass(frozen=True)
class MaxPoolGradient:
    """(output gradient, winners) -> input gradient."""

    window: Window


@dataclass(frozen=True)
class View:
    """The operand's memory, seen with the result's shape and strides."""


Elementwise = Constant | Pointwise | Concatenate | ChannelSlice | Extend
"""Operations that any kernel can evaluate on the fly, so that their result need never be stored."""

Anchor = Convolve | MaxPool | MaxPoolGradient | Resample | ReduceChannels
"""Operations whose kernel has a prologue, and an epilogue on their first result."""

Operation = Elementwise | Anchor | Reduce | WeightGradient | Attention | View | External


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    backward: bool = False
    origin: Origin | None = None

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def staged(self) -> tuple[Value, ...]:
        """The operands that its kernel reads through a prologue."""
        if isinstance(self.operation, Convolve):
            return self.inputs[:1]
        return self.inputs if isinstance(self.operation, Anchor | WeightGradient) else ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Forward and backward in one list, in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value | None, ...]
    typical_batch: int
    """The batch size that it is planned for, unless the real one is one."""
    output_gradients: tuple[Value, ...] = ()
    input_gradients: tuple[Value | None, ...] = ()
    volatile: frozenset[Value] = frozenset()
    """Tensors that the caller may overwrite between forward and backward. Nothing is recomputed from them."""
    snapshots: frozenset[Value] = frozenset()
    """Copies of small volatile inputs, which stand in for them."""

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = {v: [] for v in (*self.inputs, *self.output_gradients, *self.producers)}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    def unused_numbers(self) -> Iterator[int]:
        return count(1 + max((value.number for value in self.users), default=0))

    def is_ours(self, value: Value) -> bool:
        """Whether our kernels compute it, as opposed to the frontend."""
        return value in self.producers and not isinstance(self.producers[value].operation, External | View)

    def base(self, value: Value) -> Value:
        """The value that owns the memory behind any number of views."""
        while (node := self.producers.get(value)) and isinstance(node.operation, View):
            value = node.inputs[0]
        return value
