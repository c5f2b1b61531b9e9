"""From a graph to a plan, as one visible list of passes."""

from fuseline.ir.graph import OPAQUE, Graph
from fuseline.ir.program import Plan, Program
from fuseline.ir.verifier import verify_graph, verify_program
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import Scheduler, choose_schedule
from fuseline.plan.fusion import fuse
from fuseline.plan.instructions import InstructionWriter
from fuseline.plan.pruning import gradient_sources
from fuseline.plan.simplify import (
    copy_volatile_vectors,
    hoist_into_forward,
    remove_dead_nodes,
    write_exports_in_place,
)
from fuseline.plan.storage import choose_stored


def make_plan(graph: Graph, machine: Machine, scheduler: Scheduler = choose_schedule) -> Plan:
    for run_pass in (remove_dead_nodes, write_exports_in_place, copy_volatile_vectors, hoist_into_forward):
        graph = run_pass(graph)
        verify_graph(graph, after=run_pass.__name__)
    stored = choose_stored(graph, machine)
    groups = fuse(graph, stored, machine)

    writer = InstructionWriter(graph, stored, groups, machine, scheduler)
    for group in groups:
        writer.write(group)
    early, late = (tuple(writer.instructions[backward]) for backward in (False, True))

    made_late = {*graph.output_gradients, *(value for instruction in late for value in instruction.outputs)}
    needed_late = (*(value for instruction in late for value in instruction.inputs), *graph.input_gradients)
    kept = dict.fromkeys(value for value in needed_late if value is not None and value not in made_late)
    # AOTAutograd expects the tensors first.
    saved = tuple(sorted(kept, key=lambda value: value.dtype == OPAQUE))
    plan = Plan(
        forward=Program(graph.inputs, early, (*graph.outputs, *saved)),
        backward=Program((*saved, *graph.output_gradients), late, graph.input_gradients),
        saved=saved,
        gradient_sources=gradient_sources(graph),
    )
    verify_program(plan.forward)
    verify_program(plan.backward)
    return plan
