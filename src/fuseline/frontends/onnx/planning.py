"""From a model's files and its inputs' shapes to a plan. This is all that a warm start skips."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy

from fuseline.frontends.onnx.files import MAIN, Contents, Files
from fuseline.frontends.onnx.lowering import Lowering
from fuseline.frontends.onnx.reading import parse
from fuseline.frontends.onnx.reference import type_of
from fuseline.frontends.onnx.rules import RULES
from fuseline.frontends.onnx.variant import Recipe
from fuseline.ir.memory import peak_bytes
from fuseline.plan.constants import split_off_constants
from fuseline.plan.options import Options
from fuseline.plan.planner import plan_graph
from fuseline.runtime.arrays import Array
from fuseline.settings import read_settings


def plan(name: str, files: Files, contents: Contents, arrays: Sequence[Array], options: Options) -> Recipe:
    rules = {} if read_settings().off else RULES
    lowering = Lowering(parse(files.content[MAIN], name), contents, files, rules)
    try:
        graph = lowering.lower(list(map(type_of, arrays)))
    except ValueError as error:
        given = ", ".join(f"{port.name!r} of shape {x.shape}" for port, x in zip(contents.inputs, arrays, strict=True))
        declared = ", ".join(str(port.shape) for port in contents.inputs)
        hint = f" The file declares {declared}." if lowering.resized_axes else ""
        raise ValueError(f"{name} cannot take {given}. {str(error).rstrip('.')}.{hint}") from None
    program = plan_graph(graph, options).forward
    own, constants = (
        graph.inputs[: len(arrays)],
        dict(zip(graph.inputs[len(arrays) :], lowering.constants, strict=True)),
    )
    once, always = split_off_constants(program, constants, read_settings().packed_bytes)
    read = {*(value for instruction in always.instructions for value in instruction.inputs), *always.outputs}
    always = replace(always, inputs=(*own, *(value for value in always.inputs[len(own) :] if value in read)))
    needed = {value: constants[value] for value in (*once.inputs, *always.inputs) if value in constants}
    return Recipe(once, always, needed, peak_bytes(program.instructions))


def evaluate(name: str, files: Files, contents: Contents, arrays: Sequence[Array], wide: bool) -> list[Any]:
    def prepare(value: Any) -> Any:
        return value.astype(numpy.float64) if wide and getattr(value, "dtype", None) == numpy.float32 else value

    return Lowering(parse(files.content[MAIN], name), contents, files, {}).fold(arrays, prepare)
