"""Plans a graph for this machine and generates its kernels."""

import sys
from dataclasses import dataclass
from functools import partial

import torch

from fuseline.compiler.cpu.jit import host
from fuseline.compiler.cpu.runner import Runner
from fuseline.compiler.plan.planner import make_plan
from fuseline.compiler.plan.schedule import choose_schedule
from fuseline.ir.graph import Graph
from fuseline.ir.printer import format_graph, format_program
from fuseline.ir.program import Plan
from fuseline.perf.machine import Machine, cache_bytes, target_named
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


def current_options() -> Options:
    settings = read_settings()
    target = target_named(settings.target) if settings.target else host().target
    return Options(Machine(target, torch.get_num_threads(), *cache_bytes()), winograd=not settings.direct)


def compile_graph(graph: Graph, options: Options) -> CompiledGraph:
    plan, target = (
        make_plan(graph, options.machine, partial(choose_schedule, winograd=options.winograd)),
        options.machine.target,
    )
    if read_settings().debug:
        texts = format_graph(graph), format_program(plan.forward), format_program(plan.backward)
        print("# graph\n{}\n# forward\n{}\n# backward\n{}".format(*texts), file=sys.stderr)
    return CompiledGraph(plan, Runner(plan.forward, target), Runner(plan.backward, target))
