"""Functions that are written in our IR, and run as kernels on NumPy arrays.

A *definition* takes a builder and one field for each array, and returns fields. It is a module's function, or a
`partial` of one over plain data, as it is also the key to its plan in the cache.
"""

from collections.abc import Callable, Sequence

from fuseline.cache import remembered
from fuseline.ir.bounds import verify_program
from fuseline.ir.builder import Builder
from fuseline.ir.dtypes import FLOAT16, FLOAT32, DType
from fuseline.ir.layout import channels_last, significant
from fuseline.ir.program import Program
from fuseline.ir.terms import Shape, Value
from fuseline.perf.machine import Machine
from fuseline.plan.options import Options, options_for
from fuseline.runtime.arrays import Array, ArrayFrontend
from fuseline.runtime.launch import CpuKernels
from fuseline.runtime.runner import Runner
from fuseline.settings import read_settings

Definition = Callable[..., Sequence[Value]]
Layout = tuple[Shape, Shape, DType]
"""Its strides count elements."""


class Routine:
    """Compiles its definition for each layout of the float32 or float16 arrays that it gets. Results are channels-last.

    If it `updates`, its one result is written over its first operand.
    """

    def __init__(self, definition: Definition, machine: Machine, *, updates: bool = False) -> None:
        self._definition, self._machine, self._updates = definition, machine, updates
        self._runners: dict[tuple[Layout, ...], Runner] = {}

    def __call__(self, *fields: Array) -> list[Array]:
        layouts = tuple(map(layout_of, fields))
        if layouts not in self._runners:
            program = plan(self._definition, layouts, options_for(self._machine, frozen=True), self._updates)
            self._runners[layouts] = runner_for(program, self._machine)
        return self._runners[layouts](list(fields))


def as_field(volume: Array) -> Array:
    """Sees [depth, height, width, channel] as a field with one sample."""
    return volume.transpose(3, 0, 1, 2)[None]


def layout_of(field: Array) -> Layout:
    strides = significant(field.shape, [stride // field.itemsize for stride in field.strides])
    return field.shape, strides, FLOAT16 if field.itemsize == FLOAT16.itemsize else FLOAT32


def plan(definition: Definition, layouts: tuple[Layout, ...], options: Options, updates: bool = False) -> Program:
    def build() -> Program:
        from fuseline.plan.planner import plan_graph
        from fuseline.plan.updates import in_place

        builder, outputs = Builder(), []
        for result in definition(builder, *(builder.field(builder.input(*layout)) for layout in layouts)):
            strides = layouts[0][1] if updates else channels_last(result.shape)
            outputs.append(builder.export(result, result.shape, strides))
        program = plan_graph(builder.graph(outputs), options).forward
        verify_program(program, options.machine.target.lanes, options.machine.target.dtypes)
        return in_place(program, program.inputs[0]) if updates else program

    return build() if read_settings().debug else remembered((definition, layouts, options, updates), build)


def runner_for(program: Program, machine: Machine) -> Runner:
    frontend = ArrayFrontend(machine.threads)
    return Runner(program, CpuKernels(program.launches, machine, frontend), frontend)
