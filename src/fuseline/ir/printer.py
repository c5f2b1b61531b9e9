"""Graphs and programs as text, one operation a line."""

from collections.abc import Iterable

from fuseline.ir.dtypes import FLOAT32
from fuseline.ir.graph import Graph, Operation, Pointwise
from fuseline.ir.kernels import (
    Apply,
    Attend,
    Body,
    Correlate,
    CorrelateGradient,
    Kernel,
    Merge,
    Pack,
    Pool,
    Remap,
    Sweep,
    Tiled,
)
from fuseline.ir.program import Fallback, Instruction, Program, anchor_name
from fuseline.ir.terms import CHANNEL, Constant, Shape, Value


def format_graph(graph: Graph) -> str:
    lines = [f"inputs {_declare(graph.inputs)}"]
    if graph.output_gradients:
        lines.append(f"output gradients {_declare(graph.output_gradients)}")
    for node in graph.nodes:
        note = "  # backward" if node.backward else ""
        lines.append(f"{_declare(node.outputs)} = {_operation(node.operation)}({_names(node.inputs)}){note}")
    lines.append(f"outputs {_names(graph.outputs)}")
    if graph.input_gradients:
        lines.append(f"input gradients {_names(graph.input_gradients)}")
    return "\n".join(lines)


def format_program(program: Program) -> str:
    lines = [f"{_declare(i.outputs)} = {describe(i)} ({_names(i.inputs)})" for i in program.instructions]
    return "\n".join([f"inputs {_declare(program.inputs)}", *lines, f"outputs {_names(program.outputs)}"])


def describe(instruction: Instruction) -> str:
    if isinstance(instruction, Fallback):
        return f"fallback {instruction.operation.name}: {instruction.operation.reason}"
    return _kernel(instruction.kernel)


def algorithm_name(tile: Shape, depthwise: bool = False) -> str:
    if max(tile) == 1:
        return "depthwise" if depthwise else "direct"
    return f"{'depthwise ' * depthwise}Winograd {_by(tile)}"


def _kernel(kernel: Kernel) -> str:
    match kernel:
        case Sweep():
            return f"sweep along {'channels' if kernel.vector_axis == CHANNEL else 'voxels'} {_body(kernel.body)}"
        case Correlate():
            also = f", and {_body(part.gradient_prologue)} weight gradient" if (part := kernel.weight_gradient) else ""
            first = (
                f"{_body(inner.prologue)} expand from {inner.convolution.input_channels} "
                if (inner := kernel.expansion)
                else ""
            )
            return f"{first}{_body(kernel.prologue)} correlate {_tiled(kernel)} {_body(kernel.epilogue)}{also}"
        case CorrelateGradient():
            return f"{_body(kernel.prologue)} {_body(kernel.gradient_prologue)} weight gradient {_tiled(kernel)}"
        case Pool() | Remap():
            return f"{_body(kernel.prologue)} {anchor_name(kernel)} {_body(kernel.epilogue)}"
        case Attend():
            return f"{anchor_name(kernel)}, {_by(kernel.batch)} heads, {kernel.queries} queries, {kernel.keys} keys"
        case Merge():
            return f"merge {kernel.statistic.value}"
    return "pack weight" if isinstance(kernel, Pack) else "unpack weight gradient"


def _tiled(kernel: Tiled) -> str:
    convolution, schedule = kernel.convolution, kernel.schedule
    algorithm = algorithm_name(schedule.tile, convolution.channelwise)
    algorithm += " along the width" * convolution.planar
    algorithm += f" in {convolution.groups} groups" if convolution.groups > 1 else ""
    return (
        f"{convolution.input_channels}->{convolution.output_channels}, taps {_by(kernel.filters.taps)}, {algorithm}, "
        f"box {_by(schedule.box)}, rows {_by(schedule.rows)}, vectors {schedule.vectors}{' paired' * schedule.paired}, "
        f"blocks {schedule.input_block}x{schedule.output_block}"
    )


def _body(body: Body) -> str:
    segments = (
        ["halo" if segment.is_halo else f"{sum(isinstance(step, Apply) for step in segment.steps)} operations"]
        + [accumulation.statistic.value for accumulation in segment.accumulations]
        for segment in body
    )
    return "{" + " | ".join(map(", ".join, segments)) + "}"


def _operation(operation: Operation) -> str:
    if isinstance(operation, Constant):
        return f"constant[{operation.value}]"
    return operation.function.value if isinstance(operation, Pointwise) else repr(operation).removesuffix("()")


def _declare(values: Iterable[Value]) -> str:
    return ", ".join(
        f"%{value.number}:{'' if value.dtype == FLOAT32 else value.dtype}[{_by(value.shape)}]" for value in values
    )


def _names(values: Iterable[Value | None]) -> str:
    return ", ".join("none" if value is None else f"%{value.number}" for value in values)


def _by(numbers: Iterable[int]) -> str:
    return "x".join(map(str, numbers))
