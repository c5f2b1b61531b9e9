"""Plans a graph for this machine and generates its kernels."""

import sys
from dataclasses import dataclass
from functools import partial

from fuseline.compiler.cpu.runner import Runner
from fuseline.compiler.plan.planner import make_plan
from fuseline.ir.graph import Graph
from fuseline.ir.printer import format_graph, format_program
from fuseline.ir.program import Plan
from fuseline.perf.machine import Machine, current_machine
from fuseline.perf.schedule import choose_schedule
from fuseline.settings import read_settings


@dataclass(frozen=True)
class CompiledGraph:
    plan: Plan
    forward: Runner
    backward: Runner


@dataclass(frozen=True)
class Options:
    """All that shapes a plan, beside its graph."""

    machine: Machine
    winograd: bool
    force: bool


def current_options(threads: int | None = None) -> Options:
    settings = read_settings()
    return Options(current_machine(threads), winograd=not settings.direct, force=settings.force)


def plan_graph(graph: Graph, options: Options) -> Plan:
    return make_plan(graph, options.machine, partial(choose_schedule, winograd=options.winograd))


def compile_graph(graph: Graph, options: Options) -> CompiledGraph:
    plan, target = plan_graph(graph, options), options.machine.target
    if read_settings().debug:
        texts = format_graph(graph), format_program(plan.forward), format_program(plan.backward)
        print("# graph\n{}\n# forward\n{}\n# backward\n{}".format(*texts), file=sys.stderr)
    return CompiledGraph(plan, Runner(plan.forward, target), Runner(plan.backward, target))
