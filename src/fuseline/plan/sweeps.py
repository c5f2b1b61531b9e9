"""Chooses how a *sweep* walks its field. That is a kernel with no anchor: only pointwise work and sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from fuseline.ir.kernels import GPU_TILE
from fuseline.ir.layout import ceil_divide, next_power_of_two, round_up, step_in_planes, voxel_stride
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, WIDTH, Shape
from fuseline.perf.cost import seconds
from fuseline.perf.machine import Machine
from fuseline.perf.work import FLOAT_BYTES, Work, transposed_numbers

# Numbers in a task: long runs for the prefetchers, but short enough to give each thread some of a small field.
LARGEST_TASK, SMALLEST_TASK = 1 << 17, 1 << 13
# How much slower a vector is gathered from planes than from the voxels of one cached box.
PLANE_PENALTY = 3
# Tiles in a GPU's task. One that sums has more to do at its end, and so takes more. On an H200, halving or
# doubling either number moves the fused batch norm by 1% in float32.
GPU_ROUNDS, GPU_SUMMING_ROUNDS = 2, 32
# Tasks for each multiprocessor, below which they are made smaller.
GPU_TASKS = 8


@dataclass(frozen=True)
class Walk:
    shape: Shape
    flat: bool
    """Whether depth, height and width are walked as one axis, which leaves one ragged end, not one a row."""
    vector_axis: int
    transposes: bool = False
    """Whether it goes along the voxels of a field that is channels-last."""

    @property
    def extent(self) -> Shape:
        return (1, 1, prod(self.shape[DEPTH:])) if self.flat else self.shape[DEPTH:]

    def restride(self, strides: Shape) -> Shape:
        if not self.flat:
            return strides
        step = voxel_stride(self.shape, strides)
        assert step is not None
        return (*strides[:DEPTH], 0, 0, step)

    def box(self, machine: Machine) -> tuple[Shape, int]:
        """What a task takes along batch, depth, height and width, and how many channels."""
        channels, lanes = self.shape[CHANNEL], machine.target.lanes
        numbers = min(LARGEST_TASK, max(SMALLEST_TASK, prod(self.shape[CHANNEL:]) // (4 * machine.threads)))
        if self.transposes:
            # Each channel passes over the same lines, which must stay in cache meanwhile.
            numbers = min(numbers, machine.level2_bytes // (8 * FLOAT_BYTES))
        # Sizes fill up from the axis that is innermost in memory.
        room = max(1, numbers // channels) if self.vector_axis == CHANNEL else numbers
        room = max(4 * lanes, numbers // channels) if self.transposes else room
        sizes = []
        for length in reversed(self.extent):
            sizes.append(ceil_divide(length, ceil_divide(length, room)))
            room = max(1, room // length)
        if self.vector_axis == CHANNEL:
            return (room, *reversed(sizes)), round_up(channels, lanes)
        block, samples = (channels, room) if self.transposes else (min(channels, room), max(1, room // channels))
        return (samples, sizes[2], sizes[1], round_up(sizes[0], lanes)), block

    def gpu_box(self, machine: Machine, sums: bool, per_sample: bool) -> tuple[Shape, int]:
        """As `box`. A task goes through it in tiles of all its channels, whose number is a power of two."""
        channels, lanes = self.shape[CHANNEL], machine.target.lanes
        lengths = [1 if per_sample else next_power_of_two(self.shape[BATCH]), *self.extent]
        if self.vector_axis == CHANNEL:
            # Rows of at least a cache line, and of a size that divides the channels if there is one.
            block = next((size for size in (128, 64) if channels % size == 0), 32)
            block = min(block, next_power_of_two(round_up(channels, lanes)))
        else:
            lengths[-1] = round_up(lengths[-1], lanes)
            block = max(32 if self.transposes else 1, GPU_TILE // next_power_of_two(prod(lengths[1:])))
            block = min(block, next_power_of_two(channels))
        rounds = GPU_SUMMING_ROUNDS if sums else GPU_ROUNDS
        while rounds > 1 and prod(self.shape) < rounds * GPU_TILE * GPU_TASKS * machine.threads:
            rounds //= 2
        room, sizes = rounds * GPU_TILE // block, []
        for length in reversed(lengths):
            sizes.append(min(length, room))
            room //= sizes[-1]
        return tuple(reversed(sizes)), block


def choose_walk(shape: Shape, fixed: Sequence[Shape], machine: Machine) -> Walk:
    """`fixed` holds the strides of the operands and results whose layout is settled."""
    flat = all(voxel_stride(shape, strides) is not None for strides in fixed)

    def cost(walk: Walk) -> float:
        lanes, sizes = machine.target.lanes, [shape[BATCH], shape[CHANNEL], *walk.extent]
        sizes[walk.vector_axis] = ceil_divide(sizes[walk.vector_axis], lanes)
        varying = [walk.restride(strides) for strides in fixed if any(strides[DEPTH:])]
        across = [strides for strides in varying if strides[walk.vector_axis] > 1]
        turns = walk.vector_axis == CHANNEL and not machine.target.is_gpu
        turned = [step for step in map(step_in_planes, across) if turns and 0 < step < lanes]
        gathered: float = (len(across) - len(turned)) * prod(shape)
        # Planes often lie a power of two apart, and then share a few cache sets.
        gathered *= PLANE_PENALTY if turns else 1
        rows = prod(sizes[:WIDTH])
        gathered += sum(rows * lanes * transposed_numbers(sizes[WIDTH], step, lanes) for step in turned)
        return seconds(Work(pointwise_vectors=prod(sizes) * (2 + len(fixed)), converted_numbers=gathered), machine)

    transposes = any(strides[CHANNEL] == 1 and any(strides[DEPTH:]) for strides in fixed)
    return min(Walk(shape, flat, CHANNEL), Walk(shape, flat, WIDTH, transposes), key=cost)
