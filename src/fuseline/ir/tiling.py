"""How a convolution is cut up: the geometry that the cost function and the generators share.

Along each axis the outputs are cut into *cells*. A cell is a Winograd tile, or for a direct axis one
output of each phase. A *box* of cells is what one thread takes at a time, and a *register tile* is the
part of a box whose sums stay in registers.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from fuseline.ir.grids import Grids
from fuseline.ir.layout import ceil_divide
from fuseline.ir.terms import CHANNEL, DEPTH, Shape, Window

MOST_POINTS = 6
"""Of a piece's transformed tile. More lose too many digits in float32."""
IS_WIDTH = False, False, True
LONGEST_DIRECT_REACH = 64
"""Up to it, a direct width stays in the field's order, in which rows are read and written whole."""


class Axis(NamedTuple):
    """output[o] = sum over t of weight[t] * spread_input[o * stride + t * dilation - padding].

    The spread input has `spread - 1` zeros between neighbours, which makes this a transposed convolution.
    The zeros are never multiplied: each of the `spread` output phases uses only its own taps.
    """

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    spread: int = 1
    padding: int = 0
    dilation: int = 1
    dropped: int = 0
    """The weight's taps before the first of these, which would only ever meet padding."""

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Convolution(NamedTuple):
    """A convolution without its batch size, which kernels take at run time."""

    input_channels: int
    output_channels: int
    axes: tuple[Axis, ...]
    groups: int = 1
    channelwise: bool = False
    """Each output channel comes from its own input channel alone, as in pooling. That is one group here."""
    pooling: bool = False
    merged: int = 1
    """How many of the layer's groups each of these is, with zeros for the weights between them."""
    planar: bool = False
    """Its vectors run along the width, and not along its few channels."""
    steps_in_planes: tuple[int, int] = (0, 0)
    """Of the fields on its input's side and on its output's, as `step_in_planes` has them. Long rows suit those."""
    with_gradient: bool = False
    """Its kernel also sums a weight gradient, from the same staged inputs."""
    expanded_from: int = 0
    """If its kernel works out its input with a single tap, from how many channels."""

    @property
    def one_group(self) -> "Convolution":
        inputs, outputs = self.input_channels // self.groups, self.output_channels // self.groups
        return Convolution(inputs, outputs, self.axes, 1, self.channelwise) if self.groups > 1 else self

    @property
    def channel_pairs(self) -> int:
        """Those of an input and an output channel that have weights between them."""
        return (1 if self.channelwise else self.input_channels // self.groups) * self.output_channels

    @property
    def weights(self) -> int:
        return self.channel_pairs * prod(axis.taps for axis in self.axes)


class Schedule(NamedTuple):
    tile: Shape
    """Outputs of a Winograd tile along depth, height and width; 1 keeps an axis direct."""
    box: Shape
    """Cells of a box along batch, depth, height and width."""
    rows: Shape
    """The register tile's rows. In a correlation: cells along the box's axes.
    In a dense weight gradient: taps along depth, height and width, then input channels."""
    vectors: int
    """The register tile's columns, in vectors of output channels."""
    input_block: int
    """Input channels that a task takes. Only a weight gradient takes fewer than all."""
    output_block: int
    """Output channels that a task takes."""
    paired: bool = False
    """Whether each broadcast is of two input channels, and so serves twice as many multiply-adds."""


class Piece(NamedTuple):
    """A short filter of stride one within an axis's own, which is what Winograd's algorithm applies to.

    A stride splits a filter into a piece for each phase, and a long one is split further. Places count within a cell.
    """

    taps: range
    inputs: range
    outputs: range


class Cut(NamedTuple):
    """One axis under one tile size."""

    axis: Axis
    tile: int
    points: int
    """Positions of the transformed tile, each with a matrix product of its own."""
    taps: int
    """Taps that the matrix product still sums over."""
    outputs_per_cell: int
    inputs_per_cell: int
    span: int
    """Inputs that one cell reads."""
    lead: int
    """How far before the input's start the first cell begins."""
    cells: int
    pieces: tuple[Piece, ...] = ()
    """Empty for a direct axis."""
    input_grids: Grids | None = None
    output_grids: Grids | None = None
    """Set if `axis` is the plain one that stands for a dilated one."""

    @property
    def fewest_cells(self) -> int:
        """So that each box holds an output, and not only the gap between two sub-grids."""
        grids = self.output_grids
        return ceil_divide(grids.period - max(1, grids.voxels // grids.step) + 1, self.tile) if grids else 1

    @property
    def phases(self) -> int:
        """Rows of the matrix product that a cell has for each position."""
        return 1 if self.pieces else self.axis.spread

    def staged(self, cells: int) -> int:
        """Inputs that so many cells read."""
        return (cells - 1) * self.inputs_per_cell + self.span

    def phase_taps(self, phase: int) -> list[tuple[int, int]]:
        """The taps that one of a cell's outputs uses, each with the staged input that it meets."""
        axis = self.axis
        places = ((tap, phase + tap * axis.dilation - axis.padding) for tap in range(self.taps))
        if self.tile > 1:
            return [(0, 0)]
        return [(tap, place // axis.spread + self.lead) for tap, place in places if place % axis.spread == 0]

    def meetings(self) -> list[tuple[int, int]]:
        """`phase_taps` the other way round: for each tap, its staged input and its output of the cell."""
        found = {tap: (met, phase) for phase in range(self.phases) for tap, met in self.phase_taps(phase)}
        return [found[tap] for tap in range(self.taps)]

    def input_slots(self, cells: int) -> int:
        """Rows that these inputs make in the matrix product."""
        return cells if self.tile > 1 else self.staged(cells)


@lru_cache(maxsize=1 << 14)
def cut(axis: Axis, tile: int) -> Cut:
    if tile > 1:
        direct = cut(axis, 1)
        pieces = tuple(_pieces(direct, tile))
        points, span = sum(len(piece.inputs) for piece in pieces), direct.staged(tile)
        per_cell = tile * axis.spread, tile * axis.stride
        return Cut(axis, tile, points, 1, *per_cell, span, direct.lead, ceil_divide(direct.cells, tile), pieces)
    lead = axis.padding // axis.spread
    span = (axis.spread + axis.reach - 2 - axis.padding) // axis.spread + lead + 1
    return Cut(axis, 1, 1, axis.taps, axis.spread, axis.stride, span, lead, ceil_divide(axis.outputs, axis.spread))


@lru_cache(maxsize=1 << 12)
def _cut_in_grids(axis: Axis, tile: int) -> Cut:
    step, lead = axis.dilation, max(axis.padding, 0) // axis.dilation
    # Room for all that a grid's windows read, and for zeros where the next one's reach back.
    period = ceil_divide(axis.outputs, step) + axis.taps - 1 - lead
    period = max(period, ceil_divide(axis.outputs, step), ceil_divide(axis.inputs + axis.padding, step) if lead else 0)
    count = min(step, axis.outputs)
    outputs = (count - 1) * period + ceil_divide(axis.outputs - count + 1, step)
    plain = cut(Axis(count * period, outputs, axis.taps, padding=lead), tile)
    inputs = Grids(axis.inputs, lead * step - axis.padding, step, period)
    return plain._replace(input_grids=inputs, output_grids=Grids(axis.outputs, 0, step, period))


def _has_grids(axis: Axis) -> bool:
    return axis.dilation > 1 and axis.taps > 1 and axis.stride == axis.spread == 1


def _pieces(direct: Cut, tile: int) -> Iterator[Piece]:
    stride, spread = direct.axis.stride, direct.axis.spread
    for phase, first in product(range(spread), range(stride)):
        pairs = direct.phase_taps(phase)[first::stride]
        length = ceil_divide(len(pairs), ceil_divide(len(pairs), MOST_POINTS - 1))
        for start in range(0, len(pairs), length):
            (tap, met), taps = pairs[start], min(length, len(pairs) - start)
            yield Piece(
                range(tap, tap + taps * stride * spread, stride * spread),
                range(met, met + (tile + taps - 1) * stride, stride),
                range(phase, tile * spread, spread),
            )


def live_taps(axis: Axis, phase: int) -> dict[int, int]:
    """A direct cell's `phase_taps`, less those that meet nothing but padding in all of that phase's outputs."""
    direct, live = cut(axis, 1), {}
    for tap, met in direct.phase_taps(phase):
        cell = max(0, ceil_divide(direct.lead - met, axis.stride))
        if cell * axis.spread + phase < axis.outputs and cell * axis.stride + met - direct.lead < axis.inputs:
            live[tap] = met
    return live


def has_idle_outputs(axis: Axis) -> bool:
    """Whether the taps of some output all meet padding. Such a one lies near an end."""
    near = range(min(axis.outputs, axis.reach + abs(axis.padding) + axis.spread))
    for output in (*near, *(axis.outputs - 1 - place for place in near)):
        places = (output * axis.stride + tap * axis.dilation - axis.padding for tap in range(axis.taps))
        met = [place // axis.spread for place in places if place % axis.spread == 0]
        if met and not any(0 <= each < axis.inputs for each in met):
            return True
    return False


def without_unread_end(axis: Axis) -> Axis:
    read = ((axis.outputs - 1) * axis.stride + axis.reach - 1 - axis.padding) // axis.spread + 1
    return axis._replace(inputs=max(1, min(axis.inputs, read)))


def winograd_tiles(axis: Axis) -> Shape:
    """The smallest and the largest that an axis can take, or none."""
    axis = _cut_in_grids(axis, 1).axis if _has_grids(axis) else axis
    step = axis.stride * axis.spread
    if axis.dilation > 1 or axis.taps <= step or step > 2:
        return ()
    longest = max(len(piece.taps) for piece in cut(axis, 2).pieces)
    return tuple(sorted({2, min(4, MOST_POINTS + 1 - longest)}))


@lru_cache(maxsize=1 << 12)
def cuts(convolution: Convolution, tile: Shape) -> tuple[Cut, ...]:
    def one(axis: Axis, size: int, is_width: bool) -> Cut:
        stays = convolution.pooling or (is_width and size == 1 and axis.reach <= LONGEST_DIRECT_REACH)
        return _cut_in_grids(axis, size) if _has_grids(axis) and not stays else cut(axis, size)

    return tuple(map(one, convolution.axes, tile, IS_WIDTH))


def boxes_per_sample(convolution: Convolution, schedule: Schedule) -> int:
    pairs = zip(cuts(convolution, schedule.tile), schedule.box[1:], strict=True)
    return prod(ceil_divide(axis.cells, cells) for axis, cells in pairs)


def describe_convolution(
    source: Shape, result: Shape, window: Window, transposed: bool, pooling: bool = False
) -> tuple[Convolution, Shape]:
    """Also returns the step at which each axis of the source is read."""
    axes, steps = [], []
    geometry = source[DEPTH:], result[DEPTH:], window.kernel, window.stride, window.padding, window.dilation
    for inputs, outputs, taps, stride, padding, dilation in zip(*geometry, strict=True):
        if transposed:
            axis = Axis(inputs, outputs, taps, 1, stride, (taps - 1) * dilation - padding, dilation)
        else:
            axis = Axis(inputs, outputs, taps, stride, 1, padding, dilation)
        axis = axis if pooling else _without_dead_taps(axis)
        # Where all taps meet only every n-th input, the rest need not be staged.
        step = gcd(axis.stride, axis.padding, axis.dilation if axis.taps > 1 else 0)
        steps.append(step := 1 if pooling and taps > 1 else step)
        geometry_in_steps = axis.stride // step, axis.spread, axis.padding // step, ceil_divide(axis.dilation, step)
        axes.append(Axis(ceil_divide(inputs, step), outputs, axis.taps, *geometry_in_steps, axis.dropped))
    channels = source[CHANNEL], result[CHANNEL]
    channelwise = pooling or (window.groups > 1 and channels == (window.groups, window.groups))
    return Convolution(*channels, tuple(axes), 1 if channelwise else window.groups, channelwise, pooling), tuple(steps)


def _without_dead_taps(axis: Axis) -> Axis:
    if axis.spread > 1 or not (live := list(live_taps(axis, 0))):
        return axis
    taps, padding = live[-1] - live[0] + 1, axis.padding - live[0] * axis.dilation
    return axis._replace(taps=taps, padding=padding, dilation=axis.dilation if taps > 1 else 1, dropped=live[0])
