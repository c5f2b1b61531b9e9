"""The kernel without an anchor.

A task numbers the *places* of its box, which are its voxels in each of its samples, and goes through them in tiles
of places and channels. The sweep's vector axis is the tile's last.
"""

from dataclasses import dataclass
from math import prod

import numpy

from fuseline.codegen.cuda.code import Code, Index, both, dot
from fuseline.codegen.cuda.statistics import Accumulator
from fuseline.ir.kernels import GPU_TILE, Access, Apply, Load, Segment, Step, Sweep
from fuseline.ir.layout import ceil_divide, dense_strides, next_power_of_two
from fuseline.ir.terms import CHANNEL, Constant, Function

# Rounds that a kernel loads at once if it only reads. On an H200 this took an eighth off the moments of a float32
# tensor and a third off a float16 one's; kernels that also store gained nothing.
READ_AHEAD = 4

_FUNCTIONS = {
    Function.COPY: "{0}",
    # Triton's minus sign subtracts from zero, which loses the sign of a zero.
    Function.NEGATE: "{0} * -1.0",
    # Its plain division and square root are approximate.
    Function.RSQRT: "tl.div_rn(tl.full({0}.shape, 1, tl.float32), tl.sqrt_rn({0}))",
    Function.SQRT: "tl.sqrt_rn({0})",
    Function.EXP: "tl.exp({0})",
    Function.LOG: "tl.log({0})",
    Function.EQUAL: "{0} == {1}",
    Function.ROUND_TO_FLOAT16: "{0}.to(tl.float16).to(tl.float32)",
    Function.ROUND_TO_BFLOAT16: "{0}.to(tl.bfloat16).to(tl.float32)",
    Function.ADD: "{0} + {1}",
    Function.SUBTRACT: "{0} - {1}",
    Function.MULTIPLY: "{0} * {1}",
    Function.DIVIDE: "tl.div_rn({0}, {1})",
    Function.LESS: "{0} < {1}",
    Function.LESS_EQUAL: "{0} <= {1}",
    Function.MULTIPLY_ADD: "tl.fma({0}, {1}, {2})",
    Function.SELECT: "tl.where({0}, {1}, {2})",
}


@dataclass(frozen=True)
class _Tile:
    shape: list[int]
    start: Index
    coordinates: list[Index]
    """Along the five axes, from the box's corner."""
    channels_valid: str | None
    places_valid: str | None

    @property
    def valid(self) -> str | None:
        return both(self.channels_valid, self.places_valid)


def tile_places(kernel: Sweep) -> int:
    return min(GPU_TILE // kernel.channel_block, next_power_of_two(prod(kernel.box)))


def generate_sweep(code: Code, kernel: Sweep) -> None:
    writer = _SweepWriter(code, kernel)
    for segment in kernel.body:
        writer.emit(segment)


class _SweepWriter:
    def __init__(self, code: Code, kernel: Sweep) -> None:
        self.code, self.kernel = code, kernel
        self.sizes = (kernel.box[0], kernel.channel_block, *kernel.box[1:])
        counts = list(map(ceil_divide, (kernel.channels, *kernel.extent), self.sizes[1:]))
        # Tasks follow each other as their boxes do in memory.
        if kernel.vector_axis == CHANNEL:
            sample, *voxel, channel = code.unravel(code.task, [*counts[1:], counts[0]])
        else:
            sample, channel, *voxel = code.unravel(code.task, counts)
        self.part = f"{sample} * {kernel.boxes_per_sample} + {dot(voxel, dense_strides(counts[1:]))}"
        pairs = zip((sample, channel, *voxel), self.sizes, strict=True)
        self.corner = [index and code.assign(f"{index} * {size}") for index, size in pairs]
        self.place_axis = 0 if kernel.vector_axis == CHANNEL else 1
        self.shape = self._oriented(tile_places(kernel), kernel.channel_block)

    def emit(self, segment: Segment) -> None:
        first, block = self.corner[CHANNEL], self.kernel.channel_block
        if len(self.kernel.body) == 1 or first == 0:
            self._segment(segment)
            return
        with self.code.block(f"if ({first} < {segment.stop}) & ({first} + {block} > {segment.start})"):
            self._segment(segment)

    def _segment(self, segment: Segment) -> None:
        code = self.code
        varies: list[bool] = []
        for step in segment.steps:
            operands = step.operands if isinstance(step, Apply) else ()
            varies.append(self._moves(step.access) if isinstance(step, Load) else any(varies[o] for o in operands))

        def evaluate(values: dict[int, str], varying: bool, tile: _Tile) -> dict[int, str]:
            for index, step in enumerate(segment.steps):
                if varies[index] == varying:
                    values[index] = code.assign(self._step(step, values, segment, tile))
            return values

        corner = self._tile(segment, self._oriented(1, self.kernel.channel_block))
        fixed = evaluate({}, False, corner)
        accumulators = [Accumulator(code, a.statistic, self.shape, self.place_axis) for a in segment.accumulations]
        rounds = f"0, {prod(self.kernel.box)}, {self.shape[self.place_axis]}"
        with code.block(f"for start in tl.range({rounds}, loop_unroll_factor={1 if segment.stores else READ_AHEAD})"):
            tile = self._tile(segment, self.shape, "start")
            values = evaluate(dict(fixed), True, tile)
            for store in segment.stores:
                self._store(values[store.step], store.access, segment, tile)
            for accumulation, accumulator in zip(segment.accumulations, accumulators, strict=True):
                accumulator.add(values[accumulation.step], tile.places_valid)
        # Triton drops all of this but the steps that lead to a pivot, if a statistic wants one.
        firsts = evaluate(fixed, True, corner) if accumulators else {}
        for accumulation, accumulator in zip(segment.accumulations, accumulators, strict=True):
            assert self.kernel.box[0] == 1 or not accumulation.per_sample
            numbers = accumulator.results(firsts[accumulation.step])
            for index, number in enumerate(numbers):
                row = f"(({self.part}) * {len(numbers)} + {index}) * {self.kernel.channels} + {self.corner[CHANNEL]}"
                address = f"{code.arguments[accumulation.argument]} + ({row}) + {corner.coordinates[CHANNEL]}"
                code.emit(f"tl.store({address}, {number}, {corner.channels_valid})")

    def _oriented(self, places: int, channels: int) -> list[int]:
        return [places, channels] if self.place_axis == 0 else [channels, places]

    def _tile(self, segment: Segment, shape: list[int], start: Index = 0, every: int = 1) -> _Tile:
        """The one that begins at this place, and takes `every`-th element along the vector axis."""
        code, kernel = self.code, self.kernel
        ranges = f"tl.arange(0, {shape[0]})[:, None]", f"tl.arange(0, {shape[1]})[None, :] * {every}"
        channel, place = code.assign(ranges[1 - self.place_axis]), code.assign(f"{start} + {ranges[self.place_axis]}")
        outermost = next((axis for axis, size in enumerate(kernel.box) if size > 1), len(kernel.box) - 1)
        sample, *voxel = [0] * outermost + code.unravel(place, kernel.box[outermost + 1 :])
        conditions = [f"{place} < {prod(kernel.box)}" if prod(kernel.box) % self.shape[self.place_axis] else None]
        if kernel.box[0] > 1:
            conditions.append(f"{sample} < {code.batch} - {self.corner[0]}")
        for index, corner, size, length in zip(voxel, self.corner[2:], kernel.box[1:], kernel.extent, strict=True):
            conditions.append(f"{index} < {length} - {corner}" if length % size else None)
        alone, first = len(kernel.body) == 1, self.corner[CHANNEL]
        channels_valid = both(
            f"{channel} >= {segment.start} - {first}" if segment.start else None,
            None if alone and segment.stop % kernel.channel_block == 0 else f"{channel} < {segment.stop} - {first}",
        )
        masks = (mask and code.assign(mask) for mask in (channels_valid, both(*conditions)))
        return _Tile(shape, start, [sample, channel, *voxel], *masks)

    def _step(self, step: Step, values: dict[int, str], segment: Segment, tile: _Tile) -> str:
        if isinstance(step, Constant):
            # By its bits, which alone keep the sign of a zero.
            with numpy.errstate(over="ignore"):
                bits = numpy.float32(step.value).view(numpy.int32)
            return f"tl.full([1, 1], {bits}, tl.int32).to(tl.float32, bitcast=True)"
        if isinstance(step, Apply):
            operands = [values[operand] for operand in step.operands]
            if step.function is Function.MULTIPLY_ADD:
                # It does not broadcast its operands.
                for first, second in ((0, 1), (0, 2), (1, 2)):
                    pair = self.code.assign(f"tl.broadcast({operands[first]}, {operands[second]})")
                    operands[first], operands[second] = f"{pair}[0]", f"{pair}[1]"
            return _FUNCTIONS[step.function].format(*operands)
        return self._load(step.access, segment, tile)

    def _load(self, access: Access, segment: Segment, tile: _Tile) -> str:
        pointer, base = self.code.arguments[access.argument], self._base(access, segment)
        by_place, by_channel = self._moves(access), access.strides[CHANNEL] != 0
        shape = self._oriented(tile.shape[self.place_axis] if by_place else 1, self.sizes[CHANNEL] if by_channel else 1)
        offsets = self._offsets(access, tile, shape)
        valid = both(tile.places_valid if by_place else None, tile.channels_valid if by_channel else None)
        masking = f", {valid}, 0" if valid else ""
        if not access.packed:
            return f"tl.load({pointer} + {base} + {offsets}{masking}).to(tl.float32)"
        bit = self.code.assign(f"({base} & 7).to(tl.int32) + {offsets}")
        return f"((tl.load({pointer} + ({base} >> 3) + ({bit} >> 3){masking}).to(tl.int32) >> ({bit} & 7)) & 1) != 0"

    def _store(self, value: str, access: Access, segment: Segment, tile: _Tile) -> None:
        code, (rows, columns) = self.code, tile.shape
        pointer, base = code.arguments[access.argument], self._base(access, segment)
        if not access.packed:
            code.emit(
                f"tl.store({pointer} + {base} + {self._offsets(access, tile, tile.shape)}, {value}, {tile.valid})"
            )
            return
        # The planner starts each tile on a byte.
        weights = f"(1 << (tl.arange(0, {columns}) & 7))[None, :]"
        bits = code.assign(f"tl.broadcast_to(tl.where({value}, {weights}, 0), {tile.shape})")
        packed = code.assign(f"tl.sum(tl.reshape({bits}, [{rows}, {columns // 8}, 8]), 2).to(tl.uint8)")
        thin = self._tile(segment, [rows, columns // 8], tile.start, every=8)
        offsets = self._offsets(access, thin, thin.shape)
        code.emit(f"tl.store({pointer} + ({base} >> 3) + ({offsets} >> 3), {packed}, {thin.valid})")

    def _moves(self, access: Access) -> bool:
        """Whether it differs from one place of the box to another."""
        pairs = enumerate(zip(access.strides, self.sizes, strict=True))
        return any(stride and size > 1 for axis, (stride, size) in pairs if axis != CHANNEL)

    def _base(self, access: Access, segment: Segment) -> str:
        """The element at the box's corner."""
        offset = access.offset - segment.start * access.strides[CHANNEL]
        return self.code.assign(f"tl.full([], {offset}, tl.int64) + {dot(self.corner, access.strides)}")

    def _offsets(self, access: Access, tile: _Tile, shape: list[int]) -> str:
        """Each element's distance from the corner. 32 bits are cheaper, and nearly always enough."""
        reach = sum(2 * size * stride for size, stride in zip(self.sizes, access.strides, strict=True) if size > 1)
        spread = [index if size > 1 else 0 for index, size in zip(tile.coordinates, self.sizes, strict=True)]
        if reach >= 1 << 30:
            spread = [index and f"{index}.to(tl.int64)" for index in spread]
        return self.code.assign(f"tl.full({shape}, 0, tl.int32) + {dot(spread, access.strides)}")
