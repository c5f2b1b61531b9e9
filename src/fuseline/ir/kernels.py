"""Kernel descriptions: everything that shapes generated code, and nothing else.

A kernel is prologue -> anchor -> epilogue. The *anchor* is its one operation that mixes voxels or channels, such as a
convolution. Prologue and epilogue are the pointwise work before and after it, as `Body` values. A task takes one *box*
of the field at a time. Kernels name their tensors by argument position and take the batch size at run time, so equal
layers share their code.
"""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from fuseline.ir.layout import LINE_FLOATS, ceil_divide, dense_strides, round_up
from fuseline.ir.terms import AxisMap, Constant, Function, ReduceChannels, Resample, Shape, Statistic
from fuseline.ir.tiling import Convolution, Cut, Piece, Schedule, boxes_per_sample, cuts

ANCHOR = -1
"""Stands for the anchor in place of an argument: a prologue stores to it and an epilogue loads from it."""

ROW_GROUP = 16
"""Input channels that are packed together. No target has more lanes."""

GPU_TILE = 2048
"""Numbers of a field that a GPU's block of threads takes in one round."""


class Access(NamedTuple):
    """Addresses an argument by (sample, channel within the segment, depth, height, width)."""

    argument: int
    strides: Shape = ()
    offset: int = 0
    packed: bool = False
    """The elements are bits, a word of them for each vector."""
    streamed: bool = False
    """A store that would leave the caches before anything reads it, and so may as well pass them by."""
    half: bool = False
    """The elements are float16."""


class Load(NamedTuple):
    access: Access


class Apply(NamedTuple):
    function: Function
    operands: tuple[int, ...]
    """Positions of earlier steps."""


Step = Load | Constant | Apply


class Store(NamedTuple):
    step: int
    access: Access


class Accumulate(NamedTuple):
    """Writes a box's share of a statistic to float64 [sample or run of samples][box][number][channel]."""

    step: int
    argument: int
    statistic: Statistic
    per_sample: bool


class Span(NamedTuple):
    """The part of a voxel axis that a prologue's segment stages."""

    axis: int
    start: int
    stop: int
    is_halo: bool
    signal: int | None = None
    """The argument that holds the address of a function while the halo is arriving, and then zero. A box that needs
    the halo calls that function, which returns once it is there. Such boxes come last."""


class Segment(NamedTuple):
    """Straight-line code for a range of channels. A concatenation is what makes more than one."""

    start: int
    stop: int
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    accumulations: tuple[Accumulate, ...] = ()
    span: Span | None = None

    @property
    def is_halo(self) -> bool:
        return self.span is not None and self.span.is_halo

    @property
    def accesses(self) -> list[Access]:
        return [step.access for step in self.steps if isinstance(step, Load)] + [s.access for s in self.stores]


Body = tuple[Segment, ...]


@dataclass(frozen=True)
class Sweep:
    """A kernel with no anchor: one pass over a field."""

    channels: int
    extent: Shape
    """Depth, height and width."""
    box: Shape
    """What a task takes along batch, depth, height and width."""
    channel_block: int
    vector_axis: int
    """CHANNEL or WIDTH."""
    body: Body

    @property
    def boxes_per_sample(self) -> int:
        return prod(map(ceil_divide, self.extent, self.box[1:]))

    def tasks(self, batch: int) -> int:
        return ceil_divide(batch, self.box[0]) * self.boxes_per_sample * ceil_divide(self.channels, self.channel_block)


@dataclass(frozen=True)
class Merge:
    """Merges the parts of a statistic in float64. Arguments: the parts, then the statistic's results."""

    statistic: Statistic
    channels: int
    voxels: int
    boxes_per_sample: int
    samples_per_part: int
    over_batch: bool = True
    group: int = 1
    result_strides: tuple[Shape, ...] = ()
    """For each result, along batch and channels."""
    groups_per_task: int = 1

    def tasks(self, batch: int) -> int:
        return (1 if self.over_batch else batch) * ceil_divide(self.channels // self.group, self.groups_per_task)


class Filters(NamedTuple):
    """The layout in which matrix products read weights and write their gradients.

    It is [group and column tile][position][taps of the direct axes][input channel][column], in the Winograd domain.
    """

    taps: Shape
    pieces: tuple[tuple[Piece, ...], ...]
    """For each axis; none if it is direct."""
    input_channels: int
    output_channels: int
    """Of one group, as the input channels are."""
    columns: int
    groups: int = 1
    merged: int = 1
    """As in `Convolution`."""

    @property
    def weight_shape(self) -> Shape:
        """By the layer's own groups, their output and input channels, and the taps."""
        merged = self.merged
        return (self.groups * merged, self.output_channels // merged, self.input_channels // merged, *self.taps)

    @property
    def points(self) -> Shape:
        return tuple(sum(len(piece.inputs) for piece in pieces) or 1 for pieces in self.pieces)

    @property
    def tiles_per_group(self) -> int:
        return ceil_divide(self.output_channels, self.columns)

    @property
    def direct_taps(self) -> Shape:
        return tuple(1 if pieces else taps for pieces, taps in zip(self.pieces, self.taps, strict=True))

    @property
    def shape(self) -> Shape:
        # Whole groups of rows let a register tile run past the last input channel.
        rows = self.input_channels if self.input_channels < ROW_GROUP else round_up(self.input_channels, ROW_GROUP)
        tiles = self.groups * self.tiles_per_group
        return (tiles, prod(self.points), *self.direct_taps, rows, self.columns)

    @property
    def strides(self) -> Shape:
        _, position, *inner = dense_strides(self.shape)
        # A transform touches all positions at once, and a power of two apart they would share a few cache sets.
        position += LINE_FLOATS
        return (self.shape[1] * position, position, *inner)

    @property
    def elements(self) -> int:
        return self.shape[0] * self.strides[0]

    def tasks(self, rows: int) -> int:
        """Of packing or unpacking, where each takes so many input channels of one column tile."""
        return self.shape[0] * ceil_divide(self.input_channels, rows)


@dataclass(frozen=True)
class Pack:
    """Arguments: the weight, then its `Filters`."""

    filters: Filters
    weight: Access
    """Addressed by (output channel, input channel, taps); negative strides flip the taps."""
    group_stride: int
    rows: int = ROW_GROUP

    def tasks(self, batch: int) -> int:
        return self.filters.tasks(self.rows)


@dataclass(frozen=True)
class Unpack:
    """Sums shares of a weight gradient and transforms them back. Arguments: the shares, then the gradient.

    The number of shares takes the batch size's place.
    """

    filters: Filters
    weight: Access
    group_stride: int
    taps: Shape
    """The weight's, from its start. Those that `filters` lacks get zeros."""
    rows: int = ROW_GROUP

    def tasks(self, batch: int) -> int:
        return self.filters.tasks(self.rows)


@dataclass(frozen=True)
class Tiled:
    """What kernels with a sliding window have in common."""

    convolution: Convolution
    schedule: Schedule
    lanes: int
    argument: int = field(default=0, kw_only=True)
    """The one that is laid out as `filters`, if it is a convolution."""

    @property
    def filters(self) -> Filters:
        group, schedule = self.convolution.one_group, self.schedule
        taps = tuple(axis.taps for axis in group.axes)
        channels = 1 if group.channelwise else group.input_channels, group.output_channels
        pieces = tuple(axis.pieces for axis in self.cuts)
        groups = self.convolution.groups, self.convolution.merged
        return Filters(taps, pieces, *channels, schedule.vectors * self.lanes, *groups)

    @property
    def boxes_per_sample(self) -> int:
        return boxes_per_sample(self.convolution, self.schedule)

    @property
    def cuts(self) -> tuple[Cut, ...]:
        return cuts(self.convolution, self.schedule.tile)

    @property
    def input_blocks(self) -> int:
        """For each output block."""
        return ceil_divide(self.filters.input_channels, self.schedule.input_block)

    @property
    def output_blocks(self) -> int:
        """Of all groups."""
        return self.convolution.groups * ceil_divide(self.filters.output_channels, self.schedule.output_block)

    def boxes(self, batch: int) -> int:
        return ceil_divide(batch, self.schedule.box[0]) * self.boxes_per_sample


@dataclass(frozen=True)
class CorrelateGradient(Tiled):
    """A weight gradient, as shares that each sum a run of boxes.

    The plan fixes the shares, so the result does not depend on which thread takes which.
    """

    prologue: Body
    gradient_prologue: Body

    def tasks(self, batch: int) -> int:
        """For each share."""
        return self.input_blocks * self.output_blocks


@dataclass(frozen=True)
class Correlate(Tiled):
    """A convolution, a transposed one, or the input gradient of either."""

    prologue: Body
    epilogue: Body
    weight_gradient: CorrelateGradient | None = None
    """Of the same convolution, boxes and prologue, so that both gradients of a layer stage its output's only once."""
    expansion: "Correlate | None" = None
    """Of a depthwise layer: one with a single tap and no epilogue, whose results the prologue loads as its anchor."""

    @property
    def prologues(self) -> Body:
        """The segments of all that it stages, its parts' too."""
        beside = self.weight_gradient.gradient_prologue if self.weight_gradient else ()
        return self.prologue + beside + (self.expansion.prologue if self.expansion else ())

    def tasks(self, batch: int) -> int:
        return self.weight_gradient.tasks(batch) if self.weight_gradient else self.boxes(batch) * self.output_blocks


@dataclass(frozen=True)
class Pool(Tiled):
    """Max pooling or its gradient."""

    gradient: bool
    prologue: Body
    epilogue: Body
    winners: Body
    """For the gradient a second prologue. Otherwise a second epilogue, which is empty if nothing reads them."""

    def tasks(self, batch: int) -> int:
        return self.boxes(batch) * self.output_blocks


@dataclass(frozen=True)
class Remap:
    """A task takes a box of one sample's outputs."""

    operation: Resample | ReduceChannels
    channels: int
    """Of the input."""
    extent: Shape
    """Of the output."""
    box: Shape
    channel_block: int
    prologue: Body
    epilogue: Body

    @property
    def maps(self) -> tuple[AxisMap | None, ...]:
        return self.operation.maps if isinstance(self.operation, Resample) else (None, None, None)

    @property
    def input_extent(self) -> Shape:
        return tuple(matrix.inputs if matrix else size for matrix, size in zip(self.maps, self.extent, strict=True))

    @property
    def boxes_per_sample(self) -> int:
        return prod(map(ceil_divide, self.extent, self.box))

    def tasks(self, batch: int) -> int:
        return batch * self.boxes_per_sample * ceil_divide(self.channels, self.channel_block)


@dataclass(frozen=True)
class Attend:
    """Attention or its gradient. Accesses go by three batch axes, tokens and features, as `ir.attention` has them."""

    batch: Shape
    queries: int
    keys: int
    features: int
    value_features: int
    scale: float
    operands: tuple[Access, ...]
    results: tuple[Access, ...]
    block: int
    """Queries that are taken together, in whole vectors."""
    sums: int
    """Vectors in a register tile."""
    incoming: Access | None = None
    parts: Shape | None = None
    """Both are set for the gradient."""

    @property
    def grid(self) -> Shape:
        """Its tasks, along the batch axes and the queries."""
        return self.parts or (*self.batch, ceil_divide(self.queries, self.block))

    def shapes(self) -> list[tuple[Access, Shape]]:
        """What each access covers. The results come last."""
        batch, features = self.batch, (self.features, self.value_features)
        queries, answers = ((*batch, self.queries, each) for each in features)
        keys, values = ((*batch, self.keys, each) for each in features)
        read = [queries, keys, values, *[(*batch, self.queries, self.keys)] * (len(self.operands) - 3)]
        if self.incoming is None:
            return list(zip((*self.operands, *self.results), [*read, answers], strict=True))
        *heads, shares = self.grid
        written = [queries, (shares, *keys), (shares, *values), (*heads, self.queries, self.keys)]
        return list(zip((self.incoming, *self.operands, *self.results), [answers, *read, *written], strict=False))

    def tasks(self, batch: int) -> int:
        return prod(self.grid)


Kernel = Attend | Sweep | Merge | Pack | Unpack | Correlate | CorrelateGradient | Pool | Remap


def halo_axis(kernel: Tiled) -> int | None:
    assert isinstance(kernel, Correlate | CorrelateGradient | Pool)
    segments = kernel.prologue + (kernel.gradient_prologue if isinstance(kernel, CorrelateGradient) else ())
    return next((each.span.axis for each in segments if each.span and each.span.signal is not None), None)


def weight_gradient_in(kernel: Kernel) -> CorrelateGradient | None:
    """The kernel itself, or its part."""
    if isinstance(kernel, Correlate):
        return kernel.weight_gradient
    return kernel if isinstance(kernel, CorrelateGradient) else None
