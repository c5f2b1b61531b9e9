"""Chooses each convolution's algorithm and blocking: the schedule that the cost function likes best."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from fuseline.cache import remembered
from fuseline.ir.dead_taps import live_cells
from fuseline.ir.kernels import ROW_GROUP, Filters
from fuseline.ir.layout import ceil_divide, round_up
from fuseline.ir.terms import Shape
from fuseline.ir.tiling import IS_WIDTH, LONGEST_DIRECT_REACH, Axis, Convolution, Schedule, cuts, winograd_tiles
from fuseline.perf.convolution import convolution_work
from fuseline.perf.cost import seconds
from fuseline.perf.machine import Machine
from fuseline.perf.register_tiles import MOST_VECTORS, can_pair, correlate_rows, gradient_rows, most_rows
from fuseline.perf.work import FLOAT_BYTES

# A transform holds a line of a tile in registers, and the whole of it in the first-level cache.
MOST_AXIS_POSITIONS, MOST_POSITIONS = 12, 256
# How many tiles get the full search, after a first look at all of them.
FINALISTS = 8
MOST_PLANAR_CHANNELS, FEWEST_PLANAR_VECTORS = 10, 1.25
# The real batch may be smaller than the planned one, so a box only takes several samples where one is this small.
MOST_CELLS_TO_BATCH = 256
# Up to here, what suits a large batch can take twice as long on a small one, so a schedule is chosen for both.
MOST_VOXELS_TO_HEDGE = 1024
# A depthwise layer has no sum over channels to pay for the transforms, so only a large window does.
FEWEST_DEPTHWISE_TAPS = 5
# In numbers, which take some microseconds.
SMALLEST_PACKING_TASK = 1 << 13


class Space:
    """The valid schedules of one convolution under one Winograd tile."""

    def __init__(self, convolution: Convolution, batch: int, gradient: bool, tile: Shape, machine: Machine) -> None:
        self.convolution, self.batch, self.gradient = convolution, batch, gradient
        self.tile, self.machine = tile, machine
        self.cuts = cuts(convolution, tile)
        self.cells = (batch, *(axis.cells for axis in self.cuts))
        self._skipping = tuple(axis if live_cells(axis) else None for axis in self.cuts)
        lanes = machine.target.lanes
        input_groups = ceil_divide(convolution.one_group.input_channels, ROW_GROUP)
        output_vectors = ceil_divide(convolution.one_group.output_channels, lanes)
        dense = not convolution.channelwise
        self.options = (
            _even_sizes(batch) if prod(self.cells[1:]) <= MOST_CELLS_TO_BATCH else (1,),
            *map(_even_sizes, self.cells[1:]),
            tuple(range(1, min(MOST_VECTORS if dense else 1, output_vectors) + 1)),
            _even_sizes(input_groups) if gradient and dense else (input_groups,),
            # A depthwise box is checked for flat windows in just one vector of channels.
            _even_sizes(output_vectors) if dense or max(tile) == 1 else (1,),
            (False, True) if can_pair(convolution, 1, machine.target) else (False,),
        )
        """Box sizes along four axes, vectors, input block in row groups, output block in vectors, and pairing."""
        self._costs: dict[Shape, float] = {}
        is_small = prod(axis.outputs for axis in convolution.axes) <= MOST_VOXELS_TO_HEDGE
        self._batches = {batch, min(batch, 2)} if is_small else {batch}

    def schedule(self, point: Shape) -> Schedule:
        *box, vectors, input_groups, output_vectors, pairs = (o[i] for o, i in zip(self.options, point, strict=True))
        target, channels = self.machine.target, self.convolution.one_group.input_channels
        box[1:] = [max(size, axis.fewest_cells) for size, axis in zip(box[1:], self.cuts, strict=True)]
        if self.convolution.planar:
            width, outputs = (
                ceil_divide(box[-1], target.lanes),
                1 if self.convolution.channelwise else self.convolution.output_channels,
            )
            most = max(1, min(2 * MOST_VECTORS, (target.registers - 2) // (outputs + 1)))
            run = ceil_divide(width, ceil_divide(width, most)) * target.lanes
            return Schedule(self.tile, (*box[:-1], round_up(box[-1], run)), (1, 1, 1, run), 1, channels, target.lanes)
        if self.convolution.channelwise:
            # A run of cells along the width, whose sums stay in registers beside a row of taps.
            run = ceil_divide(box[-1], ceil_divide(box[-1], max(2, target.registers - self.cuts[-1].taps - 2)))
            block = output_vectors * target.lanes
            return Schedule(self.tile, (*box[:-1], round_up(box[-1], run)), (1, 1, 1, run), 1, block, block)
        paired = bool(pairs) and can_pair(self.convolution, vectors, target)
        most = most_rows(vectors, paired, target)
        if self.gradient:
            rows = gradient_rows(self.cuts, channels, most, target.lanes, paired)
        else:
            rows = correlate_rows(tuple(box), self._skipping, most // (1 + paired))
            box = list(map(round_up, box, rows))
        input_block = min(input_groups * ROW_GROUP, channels)
        output_block = round_up(output_vectors, vectors) * target.lanes
        return Schedule(self.tile, tuple(box), rows, vectors, input_block, output_block, paired)

    def seconds(self, point: Shape, batch: int) -> float:
        work = convolution_work(self.convolution, batch, self.gradient, self.schedule(point), self.machine)
        return seconds(work, self.machine)

    def cost(self, point: Shape) -> float:
        """The product of its times, so that a tenth more counts the same at each batch size."""
        if point not in self._costs:
            self._costs[point] = prod(self.seconds(point, batch) for batch in self._batches)
        return self._costs[point]

    def start(self) -> Shape:
        """All channels at once, and the best of ever larger, roughly cubic boxes."""
        point, points = [0, 0, 0, 0, *(len(options) - 1 for options in self.options[4:])], []
        while True:
            points.append(tuple(point))
            growing = [axis for axis in (3, 2, 1) if point[axis] + 1 < len(self.options[axis])]
            if not growing and point[0] + 1 == len(self.options[0]):
                return min(points, key=self.cost)
            axis = min(growing, key=lambda a: self.options[a][point[a]] * self.tile[a - 1], default=0)
            point[axis] = min(point[axis] + 2, len(self.options[axis]) - 1)

    def descend(self, point: Shape) -> Shape:
        while (best := min(self._neighbours(point), key=self.cost)) != point:
            point = best
        return point

    def _neighbours(self, point: Shape) -> Iterator[Shape]:
        """The point itself, any change of one option, and trades between two."""
        yield point
        for axis, options in enumerate(self.options):
            for index in range(len(options)):
                yield (*point[:axis], index, *point[axis + 1 :])
        for up, down in product(range(len(point)), repeat=2):
            if up != down and point[up] + 1 < len(self.options[up]) and point[down] > 0:
                yield tuple(index + (axis == up) - (axis == down) for axis, index in enumerate(point))


def spaces(convolution: Convolution, batch: int, gradient: bool, machine: Machine, winograd: bool) -> list[Space]:
    def sizes(axis: Axis, is_width: bool) -> Shape:
        is_direct = convolution.pooling or (convolution.channelwise and (is_width or axis.taps < FEWEST_DEPTHWISE_TAPS))
        return (1, *winograd_tiles(axis)) if winograd and not (is_direct or convolution.planar) else (1,)

    def fits(tile: Shape) -> bool:
        points = [axis.points for axis in cuts(convolution, tile)]
        return max(points) <= MOST_AXIS_POSITIONS and prod(points) <= MOST_POSITIONS

    tiles = filter(fits, product(*map(sizes, convolution.axes, IS_WIDTH)))
    return [Space(convolution, batch, gradient, tile, machine) for tile in tiles]


Scheduler = Callable[[Convolution, int, bool, Machine], Schedule]
"""Takes a convolution, its batch size, and whether this is its weight gradient."""


class Ranked(NamedTuple):
    seconds: float
    schedule: Schedule


@lru_cache(maxsize=1024)
def rank_schedules(
    convolution: Convolution, batch: int, gradient: bool, machine: Machine, winograd: bool
) -> list[Ranked]:
    """The best schedule of each of the most promising algorithms, the best first."""
    problem = convolution, batch, gradient, machine, winograd
    return remembered(problem, lambda: _search(*problem))


def _search(convolution: Convolution, batch: int, gradient: bool, machine: Machine, winograd: bool) -> list[Ranked]:
    starts = [(space, space.start()) for space in spaces(convolution, batch, gradient, machine, winograd)]
    starts.sort(key=lambda start: start[0].cost(start[1]))
    ends = [(space, space.descend(point)) for space, point in starts[:FINALISTS]]
    ends.sort(key=lambda end: end[0].cost(end[1]))
    return [Ranked(space.seconds(point, batch), space.schedule(point)) for space, point in ends]


def choose_schedule(
    convolution: Convolution, batch: int, gradient: bool, machine: Machine, winograd: bool = True
) -> Schedule:
    return rank_schedules(convolution, batch, gradient, machine, winograd)[0].schedule


def packing_rows(filters: Filters, shares: int, threads: int) -> int:
    """Input channels for a task: fewer than a row group only where threads would else go without."""
    wanted, rows = min(threads, shares * filters.elements // SMALLEST_PACKING_TASK), ROW_GROUP
    while rows > 1 and filters.tasks(rows) < wanted:
        rows //= 2
    return rows


def sharing_pays(correlation: Convolution, gradient: Convolution, batch: int, machine: Machine) -> bool:
    """Whether one kernel for both of a layer's gradients beats one for each."""
    # It needs room for the weights and for their sums.
    if 2 * FLOAT_BYTES * correlation.one_group.weights > machine.level2_bytes:
        return False
    both = correlation._replace(with_gradient=True)
    return _joining_pays(both, [(correlation, False), (gradient, True)], batch, machine)


def expanding_pays(expansion: Convolution, depthwise: Convolution, batch: int, machine: Machine) -> bool:
    """Likewise, for a layer with a single tap and the depthwise one that alone reads its result."""
    both = depthwise._replace(expanded_from=expansion.input_channels)
    return _joining_pays(both, [(expansion, False), (depthwise, False)], batch, machine)


def _joining_pays(both: Convolution, apart: list[tuple[Convolution, bool]], batch: int, machine: Machine) -> bool:
    """Each of `apart` comes with whether it is a weight gradient."""
    problems = (both, False), *apart
    joined, *parts = (rank_schedules(each, batch, sums, machine, True)[0].seconds for each, sums in problems)
    return joined < sum(parts)


def filling_vectors(convolution: Convolution, batch: int, gradient: bool, machine: Machine) -> Convolution:
    """The fastest form of one whose channels do not fill a vector: as it is, with groups merged, or planar."""
    groups, group, lanes = convolution.groups, convolution.one_group, machine.target.lanes
    divisors = [count for count in range(1, min(groups, 4 * lanes) + 1) if groups % count == 0]
    counts = {1}
    for channels in group.input_channels, group.output_channels:
        counts.add(max(count for count in divisors if count == 1 or count * channels <= lanes))
        counts.add(next((count for count in divisors if count * channels >= lanes), 1))
    choices = [convolution._replace(groups=groups // count, merged=count) for count in sorted(counts)]
    if not gradient and _can_be_planar(convolution, lanes):
        choices.append(convolution._replace(planar=True))
    if len(choices) == 1:
        return convolution
    return min(choices, key=lambda each: rank_schedules(each, batch, gradient, machine, True)[0].seconds)


def _can_be_planar(convolution: Convolution, lanes: int) -> bool:
    width = convolution.axes[-1]
    # Many channels would be gathered, unless they lie in planes already.
    inputs = 1 if convolution.steps_in_planes[0] == 1 else convolution.input_channels
    is_thin = max(inputs, convolution.output_channels) < min(lanes, MOST_PLANAR_CHANNELS + 1)
    is_plain = convolution.groups == width.stride == 1 and all(axis.spread == 1 for axis in convolution.axes)
    has_rows = width.outputs >= FEWEST_PLANAR_VECTORS * lanes and width.reach <= LONGEST_DIRECT_REACH
    return is_thin and is_plain and has_rows and not convolution.pooling


@lru_cache(maxsize=1 << 14)
def _even_sizes(length: int) -> Shape:
    """Sizes that cut a length into nearly equal pieces, smallest first."""
    sizes = (size * 2**power for power in range(length.bit_length() + 1) for size in (1, 3))
    return tuple(sorted({ceil_divide(length, ceil_divide(length, size)) for size in sizes}))
