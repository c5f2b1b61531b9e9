"""What graphs and programs both speak of. A warm start reads programs alone, and need not import graphs."""

from dataclasses import dataclass, field
from enum import Enum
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
class Attention:
    """As `attention.attend` describes it. Its operands and results are in memory."""

    scale: float
    parts: Shape | None = None
    """For its gradient, into how many the batch axes and the queries are cut."""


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
    is_collective: bool = False
    """It talks to other ranks, so it keeps its place among the kernels, which hide its time."""


ZEROS = "zeros"
"""The name of the one `External` that the planner makes itself."""
NEEDS_RANKS = "it needs the other ranks"
"""The reason for a collective."""


class Origin(NamedTuple):
    """Where in the user's model a node comes from."""

    layer: str = ""
    operator: str = ""
