"""The planner's result: steps to run in order, on tensors whose layouts are all decided."""

from collections.abc import Mapping
from dataclasses import dataclass

from fuseline.ir.kernels import Attend, Correlate, CorrelateGradient, Kernel, Pool, Remap
from fuseline.ir.terms import External, Origin, Resample, Value

LAUNCHES_IN_SIGHT = 32
"""Of a run, from the first that is not done: those among which an idle thread looks for work."""


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    arguments: tuple[Value, ...]
    outputs: tuple[Value, ...]
    """The arguments to allocate first."""
    batch: int
    tasks: int
    backward: bool = False
    origins: tuple[Origin, ...] = ()
    """Of all that it computes, its anchor's first."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.arguments if value not in self.outputs)


@dataclass(frozen=True, eq=False)
class Fallback:
    operation: External
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origins: tuple[Origin, ...] = ()


Instruction = Launch | Fallback


@dataclass(frozen=True, eq=False)
class Run:
    """Launches that follow each other with no fallback between them."""

    launches: tuple[Launch, ...]
    kept: frozenset[Value]
    """Those of their outputs that are needed afterwards."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        made = {value for launch in self.launches for value in launch.outputs}
        return tuple(dict.fromkeys(v for launch in self.launches for v in launch.arguments if v not in made))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(value for launch in self.launches for value in launch.outputs if value in self.kept)


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Value | None, ...]

    @property
    def launches(self) -> list[Launch]:
        return [instruction for instruction in self.instructions if isinstance(instruction, Launch)]


@dataclass(frozen=True, eq=False)
class Plan:
    """`forward` returns the graph's outputs and then `saved`; `backward` takes `saved` and then the gradients."""

    forward: Program
    backward: Program
    saved: tuple[Value, ...]
    gradient_sources: Mapping[int, frozenset[Value]]
    """By a value's number, the output gradients that it is computed from."""


def has_effect(instruction: Instruction) -> bool:
    return isinstance(instruction, Fallback) and instruction.operation.has_effect


def kind_of(launch: Launch) -> str:
    match kernel := launch.kernel:
        case Correlate() if kernel.weight_gradient:
            return "input and weight gradient"
        case Correlate():
            return "input gradient" if launch.backward else "convolution"
        case CorrelateGradient():
            return "weight gradient"
        case Attend() | Pool() | Remap():
            return anchor_name(kernel)
    return type(kernel).__name__.lower()


def anchor_name(kernel: Attend | Pool | Remap) -> str:
    if isinstance(kernel, Attend):
        return "attention gradient" if kernel.parts else "attention"
    if isinstance(kernel, Pool):
        return "max pool gradient" if kernel.gradient else "max pool"
    return "resample" if isinstance(kernel.operation, Resample) else "reduce channels"
