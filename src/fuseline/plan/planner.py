"""From a graph to a plan, as one visible list of passes."""

import sys
from functools import partial

from fuseline import progress
from fuseline.ir.dtypes import OPAQUE
from fuseline.ir.graph import Graph
from fuseline.ir.printer import format_graph, format_program
from fuseline.ir.program import Instruction, Plan, Program
from fuseline.ir.verifier import verify_graph
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import Scheduler, choose_schedule
from fuseline.plan.expressions import Expressions
from fuseline.plan.fusion import fuse
from fuseline.plan.instructions import write_instructions
from fuseline.plan.layout import choose_layout
from fuseline.plan.options import Options
from fuseline.plan.pruning import gradient_sources
from fuseline.plan.simplify import (
    copy_volatile_vectors,
    hoist_into_forward,
    remove_dead_nodes,
    write_exports_in_place,
)
from fuseline.plan.storage import choose_stored
from fuseline.settings import Debug, read_settings


def make_plan(graph: Graph, machine: Machine, scheduler: Scheduler) -> Plan:
    for simplify in (remove_dead_nodes, write_exports_in_place, copy_volatile_vectors, hoist_into_forward):
        graph = simplify(graph)
        verify_graph(graph, after=simplify.__name__)
    numbers = graph.unused_numbers()
    stored = choose_stored(graph, machine)
    groups = fuse(graph, stored, machine)
    layout = choose_layout(Expressions(graph, stored), groups, machine, numbers)
    forward, backward = write_instructions(graph, stored, groups, layout, machine, scheduler, numbers)
    return _with_saved_values(graph, forward, backward)


def plan_graph(graph: Graph, options: Options) -> Plan:
    debug = read_settings().debug
    # Printed first, in case it is the planner that fails.
    if debug >= Debug.GRAPHS:
        print(f"# graph\n{format_graph(graph)}", file=sys.stderr)
    with progress.waiting("planning"):
        plan = make_plan(graph, options.machine, partial(choose_schedule, winograd=options.winograd))
    if debug >= Debug.PLANS:
        print(
            f"# forward\n{format_program(plan.forward)}\n# backward\n{format_program(plan.backward)}", file=sys.stderr
        )
    return plan


def _with_saved_values(graph: Graph, early: tuple[Instruction, ...], late: tuple[Instruction, ...]) -> Plan:
    made_late = {*graph.output_gradients, *(value for instruction in late for value in instruction.outputs)}
    needed_late = (*(value for instruction in late for value in instruction.inputs), *graph.input_gradients)
    kept = dict.fromkeys(value for value in needed_late if value is not None and value not in made_late)
    # AOTAutograd expects the tensors first.
    saved = tuple(sorted(kept, key=lambda value: value.dtype == OPAQUE))
    return Plan(
        forward=Program(graph.inputs, early, (*graph.outputs, *saved)),
        backward=Program((*saved, *graph.output_gradients), late, graph.input_gradients),
        saved=saved,
        gradient_sources=gradient_sources(graph),
    )
