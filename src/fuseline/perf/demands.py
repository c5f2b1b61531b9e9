"""What each instruction of a program asks of the machine."""

from itertools import compress
from math import prod

from fuseline.ir.kernels import ANCHOR, Apply, Attend, Body, Correlate, CorrelateGradient, Merge, Pool, Remap, Sweep
from fuseline.ir.layout import ceil_divide, step_in_planes
from fuseline.ir.memory import total_bytes
from fuseline.ir.program import Fallback, Instruction, Launch
from fuseline.ir.terms import BATCH, CHANNEL, DEPTH, WIDTH, Function
from fuseline.perf.census import field_bytes, overflow
from fuseline.perf.convolution import convolution_flops, convolution_work
from fuseline.perf.machine import Machine
from fuseline.perf.remapping import remap_work
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE, Demand, Work, instruction_count

# Converting to float64 and summing, twice for moments.
ACCUMULATION_INSTRUCTIONS = 7
# The system's allocator hands out larger blocks as fresh pages.
FRESH_ABOVE_BYTES = 32 << 20
# What is left of a launch's cost when a native loop starts it, not Python. On a Zen 3 it is 5 to 20%.
JOINED_LAUNCH = 0.1


def demand(instruction: Instruction, machine: Machine) -> Demand | None:
    """None for packing and unpacking weights, which count towards their convolution."""
    if isinstance(instruction, Fallback):
        operation = instruction.operation
        if operation.is_view:
            return Demand(Work(launches=0.25), 0, 0)
        sizes = total_bytes(instruction.inputs), total_bytes(instruction.outputs)
        return library_demand(operation.flops, *sizes, is_convolution="convolution" in operation.name)
    kernel = instruction.kernel
    if isinstance(kernel, Sweep):
        return _sweep(instruction, kernel, machine)
    if isinstance(kernel, Merge):
        numbers = instruction.arguments[0].elements
        return Demand(
            Work(gathered_numbers=numbers / kernel.groups_per_task, launches=1),
            2 * numbers,
            total_bytes(instruction.arguments),
        )
    if isinstance(kernel, Attend):
        return _attention(instruction, kernel, machine)
    if isinstance(kernel, Remap):
        work = remap_work(kernel, instruction.batch, machine)
        return Demand(work, 2 * work.multiply_adds * machine.target.lanes, total_bytes(instruction.arguments))
    return (
        _convolution(instruction, kernel, machine) if isinstance(kernel, Correlate | CorrelateGradient | Pool) else None
    )


def demand_in_run(instruction: Instruction, machine: Machine) -> Demand | None:
    """As a part of a whole program. `demand` is for a kernel that is started by itself, as calibration's are."""
    alone = demand(instruction, machine)
    if alone is None or isinstance(instruction, Fallback) or machine.target.is_gpu:
        return alone
    return alone._replace(work=alone.work._replace(launches=alone.work.launches * JOINED_LAUNCH))


def library_demand(flops: float, read: float, written: float, is_convolution: bool) -> Demand:
    """One of PyTorch's operators. Its convolutions reorder their operands and results, which is a second pass."""
    work = Work(
        library_flops=flops * is_convolution,
        library_product_flops=flops * (not is_convolution),
        library_bytes=(read + written) * (3 if is_convolution else 1),
        fresh_bytes=written * (written > FRESH_ABOVE_BYTES or is_convolution),
        library_calls=3 if is_convolution else 1,
    )
    return Demand(work, flops, read + written)


def sweep_demand(instructions: float, moved: float, machine: Machine, gathered: float = 0, tasks: int = 0) -> Demand:
    missed = overflow(moved / machine.threads, machine.level2_bytes)
    work = Work(
        # Arithmetic runs while a sweep waits for memory.
        pointwise_vectors=instructions * (1 - missed * 0.75),
        converted_numbers=gathered,
        level2_bytes=moved * (1 - missed),
        swept_bytes=moved * missed,
        tasks=tasks,
        launches=1,
    )
    return Demand(work, instructions * machine.target.lanes, moved)


def _sweep(launch: Launch, kernel: Sweep, machine: Machine) -> Demand:
    sizes = [launch.batch, kernel.channels, *kernel.extent]
    gathered = _gathered(kernel.body, kernel.vector_axis, TRANSPOSED_SHARE) * prod(sizes)
    sizes[kernel.vector_axis] = ceil_divide(sizes[kernel.vector_axis], machine.target.lanes)
    instructions = prod(sizes) * _instructions(kernel.body)
    return sweep_demand(instructions, total_bytes(launch.arguments), machine, gathered, launch.tasks)


def _attention(launch: Launch, kernel: Attend, machine: Machine) -> Demand:
    lanes, heads, moved = machine.target.lanes, prod(kernel.batch), total_bytes(launch.arguments)
    vectors = heads * ceil_divide(kernel.queries, kernel.block) * kernel.block // lanes * kernel.keys
    features, passes = (kernel.features, kernel.value_features), 2 if kernel.parts else 1
    products = sum(features)
    if kernel.parts:
        products += kernel.features + lanes * sum(ceil_divide(each, lanes) for each in features)
    work = Work(
        multiply_adds=vectors * products,
        pointwise_vectors=vectors * (instruction_count(Function.EXP) + passes * (len(kernel.operands) + 2)),
        converted_numbers=passes * heads * kernel.queries * sum(features),
        swept_bytes=moved,
        tasks=launch.tasks,
        launches=1,
    )
    return Demand(work, 2 * vectors * products * lanes, moved)


def _convolution(launch: Launch, kernel: Correlate | CorrelateGradient | Pool, machine: Machine) -> Demand:
    convolution, batch, lanes = kernel.convolution, launch.batch, machine.target.lanes
    work = convolution_work(convolution, batch, isinstance(kernel, CorrelateGradient), kernel.schedule, machine)
    second = kernel.gradient_prologue if isinstance(kernel, CorrelateGradient) else kernel.epilogue
    has_weight = not isinstance(kernel, Pool)
    # The schedule was priced with bare bodies; these are the operands and instructions that were fused in.
    part = kernel.weight_gradient if isinstance(kernel, Correlate) else None
    packed = has_weight + bool(part or convolution.expanded_from)
    sizes, moved = field_bytes(convolution, batch), total_bytes(launch.arguments[packed:])
    bodies = list(zip((kernel.prologue, second), (size / FLOAT_BYTES for size in sizes), strict=True))
    bodies += [(part.gradient_prologue, bodies[1][1])] if part else []
    work = work._replace(
        swept_bytes=max(0, moved - sum(sizes)),
        pointwise_vectors=work.pointwise_vectors + sum(_instructions(b) * numbers / lanes for b, numbers in bodies) / 2,
        converted_numbers=work.converted_numbers
        + sum(_gathered(body, WIDTH if convolution.planar else CHANNEL, 0) * numbers for body, numbers in bodies),
    )
    weight = FLOAT_BYTES * convolution.weights * (has_weight + bool(part))
    return Demand(work, convolution_flops(convolution, batch, kernel.schedule), moved + weight)


def _instructions(body: Body) -> float:
    """For each vector, averaged over the channels. Steps that do not vary over voxels are hoisted, and free."""
    total = 0
    for segment in (each for each in body if not each.is_halo):
        varies: list[bool] = []
        for step in segment.steps:
            if isinstance(step, Apply):
                varies.append(any(varies[operand] for operand in step.operands))
            else:
                access = getattr(step, "access", None)
                varies.append(access is not None and (access.argument == ANCHOR or any(access.strides[DEPTH:])))
        costs = (instruction_count(step.function) if isinstance(step, Apply) else 1 for step in segment.steps)
        count = (
            sum(compress(costs, varies)) + len(segment.stores) + ACCUMULATION_INSTRUCTIONS * len(segment.accumulations)
        )
        total += count * (segment.stop - segment.start)
    return total / body[-1].stop


def _gathered(body: Body, vector_axis: int, transposed: float) -> float:
    """Operands and results whose lanes are not neighbours, averaged over the channels. Those in planes count less."""
    total = 0.0
    for segment in (each for each in body if not each.is_halo):
        strides = [access.strides for access in segment.accesses if access.argument != ANCHOR]
        across = (s for s in strides if s[vector_axis] > 1 and (s[BATCH] > 0 or any(s[DEPTH:])))
        apart = sum(transposed if vector_axis == CHANNEL and step_in_planes(s) else 1 for s in across)
        total += apart * (segment.stop - segment.start)
    return total / body[-1].stop
