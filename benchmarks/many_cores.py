"""Predicts how many threads a workload's training step keeps busy. Nothing is run.

It plays the dispatcher's rules through on each plan, with the performance model's time for each task. Memory bandwidth
is taken to grow with the threads, and Python and fallbacks to take no time. So these are upper bounds.
"""

import argparse
import heapq

from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.kernels import Pack, Tiled, Unpack
from fuseline.ir.program import LAUNCHES_IN_SIGHT, Run
from fuseline.perf.demands import JOINED_LAUNCH, demand
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE, Work
from fuseline.plan.planner import plan_graph
from fuseline.plan.runs import split_into_runs
from fuseline.runtime.awaited import awaited_launches
from fuseline.runtime.slots import assign_slots
from fuseline.tools.workloads import WORKLOADS


def work_seconds(launch, machine):
    """Of all its tasks. Unlike the model, it counts packing and unpacking apart from their convolution."""
    kernel = launch.kernel
    if isinstance(kernel, Pack | Unpack):
        weight, packed = launch.arguments[:: 1 if isinstance(kernel, Pack) else -1]
        work = Work(gathered_numbers=TRANSPOSED_SHARE * weight.elements, filter_bytes=FLOAT_BYTES * packed.elements)
    else:
        work = demand(launch, machine).work
        work = work._replace(gathered_numbers=0, filter_bytes=0) if isinstance(kernel, Tiled) else work
    work = work._replace(launches=0, tasks=launch.tasks)
    return sum(amount * unit for amount, unit in zip(work, machine.profile.unit_seconds, strict=True))


def run_seconds(run, machine):
    awaited = awaited_launches(run, assign_slots(run, overwrites=True, threads=machine.threads))
    each = [work_seconds(launch, machine) / launch.tasks for launch in run.launches]
    undrawn, unfinished = ([launch.tasks for launch in run.launches] for _ in range(2))
    latency = JOINED_LAUNCH * machine.profile.unit_seconds.launches
    now, oldest, done, idle, events = 0.0, 0, set(), machine.threads, []
    while oldest < len(each):
        for index in range(oldest, min(len(each), oldest + LAUNCHES_IN_SIGHT)):
            while idle and undrawn[index] and done.issuperset(awaited[index]):
                idle, undrawn[index] = idle - 1, undrawn[index] - 1
                heapq.heappush(events, (now + each[index], index, "task"))
        now, index, what = heapq.heappop(events)
        if what == "launch":
            done.add(index)
        else:
            idle, unfinished[index] = idle + 1, unfinished[index] - 1
            if not unfinished[index]:
                heapq.heappush(events, (now + latency, index, "launch"))
        while oldest in done:
            oldest += 1
    return now


def predict(workload, threads):
    """The seconds of all tasks, and those that the step takes."""
    options = current_options(threads)
    plan = plan_graph(capture_graph(workload.build(), workload.input_shape, options), options)
    steps = [step for program in (plan.forward, plan.backward) for step in split_into_runs(program, joins=True)]
    runs = [step for step in steps if isinstance(step, Run)]
    work = sum(work_seconds(launch, options.machine) for run in runs for launch in run.launches)
    return work, sum(run_seconds(run, options.machine) for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--threads", nargs="+", type=int, default=(16, 64))
    options = parser.parse_args()
    for name in options.workloads:
        _, alone = predict(WORKLOADS[name], 1)
        for threads in options.threads:
            work, elapsed = predict(WORKLOADS[name], threads)
            print(
                f"{name}, predicted: {work / elapsed:.1f} of {threads} threads busy, "
                f"{alone / elapsed:.1f}× as fast as the plan for one",
                flush=True,
            )


if __name__ == "__main__":
    main()
