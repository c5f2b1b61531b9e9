"""Joins a program's launches into runs, which a back end starts without coming back to Python in between."""

from fuseline.ir.kernels import Unpack
from fuseline.ir.memory import peak_bytes, total_bytes
from fuseline.ir.program import Fallback, Launch, Program, Run
from fuseline.ir.terms import Value

# A run holds its operands until it ends. It is cut when those that it no longer needs reach this share of the
# program's memory, or this many bytes if that is more.
IDLE_SHARE, HARMLESS_BYTES = 1 / 16, 4 << 20
# Ctrl-C waits for the end of a run. Moving this much takes about a second.
LONGEST_RUN_BYTES = 1 << 30


def split_into_runs(program: Program, joins: bool) -> list[Run | Fallback]:
    """Without `joins`, each launch is a run."""
    last_use = {value: step for step in program.instructions for value in (*step.inputs, *step.outputs)}
    results, inputs = set(program.outputs), set(program.inputs)
    most_idle = max(HARMLESS_BYTES, IDLE_SHARE * (peak_bytes(program.instructions) + total_bytes(inputs)))
    steps: list[Run | Fallback] = []
    launches: list[Launch] = []
    made: set[Value] = set()
    idle = moved = 0

    def end_run() -> None:
        nonlocal idle, moved
        if launches:
            own = set(launches)
            steps.append(Run(tuple(launches), frozenset(v for v in made if v in results or last_use[v] not in own)))
        launches.clear()
        made.clear()
        idle = moved = 0

    for instruction in program.instructions:
        if isinstance(instruction, Fallback):
            # Kernels have no effects, so a small operator that needs nothing of theirs may go ahead of them. Each
            # batch norm has one, which counts the batches.
            is_small = total_bytes(instruction.outputs) <= HARMLESS_BYTES and not instruction.operation.is_collective
            if not made.isdisjoint(instruction.inputs) or not is_small:
                end_run()
            steps.append(instruction)
            continue
        launches.append(instruction)
        made.update(instruction.outputs)
        finished = (v for v in instruction.inputs if last_use[v] is instruction and v not in made and v not in results)
        # Forward's inputs belong to the caller, who would keep them anyway.
        idle += total_bytes(value for value in finished if instruction.backward or value not in inputs)
        moved += total_bytes(instruction.arguments)
        # All threads would wait for an unpacking that ended a run.
        is_full = idle > most_idle and not isinstance(instruction.kernel, Unpack)
        if not joins or is_full or moved > LONGEST_RUN_BYTES:
            end_run()
    end_run()
    return steps
