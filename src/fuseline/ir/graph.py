"""The graph: what a model computes, before any decision on how.

Our own operations work on *fields*: values of shape (batch, channels, depth, height, width). 1D and 2D data
have unit axes. Arithmetic is in float32; a field of a narrower dtype holds numbers that were rounded to it.
Tensors of any other kind only pass between `External` operations, and a `View` leads from one world to the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import count
from math import prod
from typing import Any, NamedTuple

from fuseline.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType

Shape = tuple[int, ...]

BATCH, CHANNEL, DEPTH, HEIGHT, WIDTH = range(5)
RANK = 5


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Values compare by identity."""

    number: int
    shape: Shape
    dtype: DType = FLOAT32
    strides: Shape | None = None
    """Set where the frontend sees the tensor. The planner lays out the others, or never stores them."""

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def stored_bytes(self) -> float:
        return self.elements * (1 / 8 if self.is_mask else self.dtype.itemsize)

    @property
    def is_mask(self) -> bool:
        """Whether this is the result of one of our comparisons, which is stored as packed bits."""
        return self.dtype == BOOL and self.strides is None


class Function(Enum):
    COPY = "copy"
    NEGATE = "negate"
    RSQRT = "rsqrt"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    ROUND_TO_FLOAT16 = "round_to_float16"
    ROUND_TO_BFLOAT16 = "round_to_bfloat16"
    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    EQUAL = "equal"
    MULTIPLY_ADD = "multiply_add"
    SELECT = "select"

    @property
    def arity(self) -> int:
        if self in (Function.MULTIPLY_ADD, Function.SELECT):
            return 3
        return (
            2 if self.compares or self in (Function.ADD, Function.SUBTRACT, Function.MULTIPLY, Function.DIVIDE) else 1
        )

    @property
    def compares(self) -> bool:
        return self in (Function.LESS, Function.LESS_EQUAL, Function.EQUAL)


ROUNDINGS = {FLOAT16: Function.ROUND_TO_FLOAT16, BFLOAT16: Function.ROUND_TO_BFLOAT16}
FIELD_DTYPES = (FLOAT32, *ROUNDINGS)


class Statistic(Enum):
    TOTAL = "total"
    """Yields the sum and the mean."""
    MOMENTS = "moments"
    """Yields the mean, the variance and the unbiased variance."""

    @property
    def results(self) -> int:
        return 2 if self is Statistic.TOTAL else 3

    @property
    def partials(self) -> int:
        """Numbers kept per channel for each part: its sum, or its count, mean and centred sum of squares."""
        return 1 if self is Statistic.TOTAL else 3


@dataclass(frozen=True)
class Constant:
    value: float = field(compare=False)
    # 0.0 equals -0.0 and NaN equals nothing, so constants are told apart by their spelling.
    spelling: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", float(self.value).hex())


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
class Reduce:
    """Reduces over voxels, over each run of `group` channels, and perhaps over the batch.

    Results keep every channel: the members of a group hold the same number.
    """

    statistic: Statistic
    over_batch: bool
    group: int = 1


class Window(NamedTuple):
    """A convolution's or a pooling's geometry along depth, height and width, in PyTorch's terms."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape = (1, 1, 1)
    groups: int = 1

    def outputs(self, extent: Shape) -> Shape:
        geometry = zip(extent, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pad, gap in geometry)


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
class AxisMap:
    """A sparse matrix by rows: output o sums weights[j] * input[sources[j]] over starts[o] <= j < starts[o + 1]."""

    inputs: int
    starts: Shape = field(repr=False)
    sources: Shape = field(repr=False)
    weights: tuple[float, ...] = field(repr=False)

    @property
    def outputs(self) -> int:
        return len(self.starts) - 1


@dataclass(frozen=True)
class Resample:
    """A linear map along each of depth, height and width, where None leaves the axis alone.

    Average pooling, interpolation, padding and cropping are all this, and so are their gradients.
    """

    maps: tuple[AxisMap | None, ...]
    fill: float = 0.0
    """For outputs that have no source."""


@dataclass(frozen=True)
class ReduceChannels:
    """Each voxel's sum over the channels, or else its largest number, for which NaNs need not count."""

    maximum: bool = False


@dataclass(frozen=True)
class View:
    """The operand's memory, seen with the result's shape and strides."""


@dataclass(frozen=True, eq=False)
class External:
    """An operation that the frontend runs for us, and why."""

    name: str
    reason: str
    call: Any = field(default=None, repr=False)
    """Plain data, from which the frontend makes a function of the node's inputs."""
    has_effect: bool = False
    """Runs even if nothing reads its results, as a random draw or an assertion must."""
    is_view: bool = False
    flops: int = 0


ZEROS = "zeros"
"""The name of the one `External` that the planner makes itself."""

Elementwise = Constant | Pointwise | Concatenate | ChannelSlice
"""Operations that any kernel can evaluate on the fly, so that their result need never be stored."""

Anchor = Convolve | MaxPool | MaxPoolGradient | Resample | ReduceChannels
"""Operations whose kernel has a prologue, and an epilogue on their first result."""

Operation = Elementwise | Anchor | Reduce | WeightGradient | View | External


class Origin(NamedTuple):
    """Where in the user's model a node comes from."""

    layer: str = ""
    operator: str = ""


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
