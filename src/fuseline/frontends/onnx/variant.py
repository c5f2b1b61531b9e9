"""A model, ready to run on inputs of one size."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fuseline.frontends.onnx.fallbacks import OnnxFrontend, as_planned
from fuseline.frontends.onnx.files import Files, Stored
from fuseline.ir.bounds import verify_program
from fuseline.ir.program import Program
from fuseline.ir.terms import Value
from fuseline.perf.machine import Machine
from fuseline.runtime.arrays import Array
from fuseline.runtime.launch import CpuKernels
from fuseline.runtime.runner import Runner


class Recipe(NamedTuple):
    """Plain data."""

    once: Program
    """What follows from the weights alone, above all their packing."""
    always: Program
    """Takes the model's inputs, and then constants and results of `once`."""
    constants: Mapping[Value, Any]
    """Arrays, or where they are stored."""
    peak_bytes: int


class Variant:
    def __init__(self, recipe: Recipe, files: Files, machine: Machine) -> None:
        once, always = recipe.once, recipe.always
        for program in (once, always):
            verify_program(program, machine.target.lanes, machine.target.dtypes)
        self.frontend = OnnxFrontend(machine.threads)
        kernels = CpuKernels([*once.launches, *always.launches], machine, self.frontend)
        known: dict[Value | None, Any] = {
            value: as_planned(value, files.array(constant) if isinstance(constant, Stored) else constant)
            for value, constant in recipe.constants.items()
        }
        known |= zip(once.outputs, Runner(once, kernels, self.frontend)([known[v] for v in once.inputs]), strict=True)
        self.frontend.seconds.clear()
        self._constants = [known[value] for value in always.inputs if value in known]
        self._runner = Runner(always, kernels, self.frontend)
        written = {value for launch in always.launches for value in launch.outputs}
        # Any other may be an input, a weight, or a view of another result.
        self._is_new = [v in written and v not in always.outputs[:index] for index, v in enumerate(always.outputs)]

    def __call__(self, arrays: Sequence[Array]) -> list[Any]:
        inputs = list(map(as_planned, self._runner.program.inputs, arrays))
        results = self._runner(inputs + self._constants)
        return [each if is_new else copy.deepcopy(each) for each, is_new in zip(results, self._is_new, strict=True)]
