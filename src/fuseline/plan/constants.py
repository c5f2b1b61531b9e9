"""Splits off the part of a program that need run only once if some of its inputs never change."""

from collections.abc import Iterable

from fuseline.ir.kernels import Pack
from fuseline.ir.memory import total_bytes
from fuseline.ir.program import Fallback, Instruction, Program, has_effect
from fuseline.ir.terms import Value


def split_off_constants(program: Program, fixed: Iterable[Value], budget: int) -> tuple[Program, Program]:
    """The first program takes fixed inputs. The second takes all inputs, and then the first one's results.

    Weights whose packed bytes do not fit the budget are packed by the second, which gives the same bits.
    """
    # Each call owns its results, and any fallback may return its operand's memory.
    exposed = set(program.outputs)
    for instruction in reversed(program.instructions):
        if isinstance(instruction, Fallback) and not exposed.isdisjoint(instruction.outputs):
            exposed.update(instruction.inputs)
    # Packing costs about the same for each byte, and a launch more, so the small ones are worth the most.
    for size, packed in sorted(((total_bytes([each]), each) for each in _packed(program)), key=lambda pair: pair[0]):
        if (budget := budget - size) < 0:
            exposed.add(packed)
    constant = set(fixed)
    once: list[Instruction] = []
    always: list[Instruction] = []
    for instruction in program.instructions:
        is_constant = constant.issuperset(instruction.inputs) and not has_effect(instruction)
        if is_constant and exposed.isdisjoint(instruction.outputs):
            once.append(instruction)
            constant.update(instruction.outputs)
        else:
            always.append(instruction)
    read = {value for instruction in always for value in instruction.inputs}
    kept = tuple(value for instruction in once for value in instruction.outputs if value in read)
    needed = {value for instruction in once for value in instruction.inputs}
    sources = tuple(value for value in program.inputs if value in needed)
    return Program(sources, tuple(once), kept), Program((*program.inputs, *kept), tuple(always), program.outputs)


def packed_bytes(program: Program) -> int:
    return total_bytes(_packed(program))


def _packed(program: Program) -> list[Value]:
    return [value for launch in program.launches if isinstance(launch.kernel, Pack) for value in launch.outputs]
