"""Takes out of backward what only serves outputs that got no gradient."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from fuseline.ir.graph import Graph
from fuseline.ir.program import Fallback, Instruction, Plan, Program, has_effect
from fuseline.ir.terms import ZEROS, External, Value


def gradient_sources(graph: Graph) -> Mapping[int, frozenset[Value]]:
    """By a value's number, which it keeps when it is laid out: the output gradients that it is computed from."""
    sources = {value.number: frozenset([value]) for value in graph.output_gradients}
    for node in graph.nodes:
        if found := frozenset[Value]().union(*(sources.get(value.number, ()) for value in node.inputs)):
            sources |= {value.number: found for value in node.outputs}
    return sources


def without_gradients(plan: Plan, absent: Set[Value], wanted: Sequence[bool]) -> Program:
    """Whatever follows from absent gradients alone must have no say in the wanted results. It is read as zero."""

    def is_idle(value: Value) -> bool:
        return value.number in plan.gradient_sources and plan.gradient_sources[value.number] <= absent

    backward = plan.backward
    outputs = tuple(value if keep else None for value, keep in zip(backward.outputs, wanted, strict=True))
    needed, kept = {value for value in outputs if value}, list[Instruction]()
    for instruction in reversed(backward.instructions):
        is_skipped = bool(instruction.outputs) and all(map(is_idle, instruction.outputs))
        is_needed = any(value in needed and not is_idle(value) for value in instruction.outputs)
        if is_needed or (has_effect(instruction) and not is_skipped):
            kept.append(instruction)
            needed.update(instruction.inputs)
    # Copies, so that nothing reads the None that is passed for them.
    inputs = tuple(replace(value) if value in absent else value for value in backward.inputs)
    known, instructions = set(inputs), list[Instruction]()

    def provide(values: Sequence[Value | None]) -> None:
        for value in values:
            if value and value not in known:
                instructions.append(Fallback(External(ZEROS, "an output got no gradient"), (), (value,)))
                known.add(value)

    for instruction in reversed(kept):
        provide(instruction.inputs)
        instructions.append(instruction)
        known.update(instruction.outputs)
    provide(outputs)
    return Program(inputs, tuple(instructions), outputs)
