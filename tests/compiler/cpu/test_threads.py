"""Many threads, and launches that run side by side."""

from itertools import combinations

import pytest
import torch
from support import Ran, assert_matches_float64, randomized
from torch import nn

import fuseline
from fuseline import process
from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.kernels import Pack
from fuseline.ir.program import LAUNCHES_IN_SIGHT, Run
from fuseline.perf.machine import default_threads
from fuseline.plan.planner import plan_graph
from fuseline.plan.runs import split_into_runs
from fuseline.runtime import threads as pools
from fuseline.runtime.awaited import awaited_launches
from fuseline.runtime.runner import recording
from fuseline.runtime.slots import assign_slots
from fuseline.tools.workloads import ResidualBlock, UNet3d


@pytest.mark.parametrize("threads", [1, 3, 16, 64])
def test_results_are_right_and_repeat_their_bits_on_any_number_of_threads(threads, monkeypatch):
    def step():
        result = model(x)
        return result, *torch.autograd.grad(result.square().sum(), model.parameters())

    monkeypatch.setattr(process, "cpu_quota", lambda: None)
    torch.set_num_threads(threads)
    model = randomized(nn.Sequential(nn.Conv3d(3, 18, 3, bias=False), ResidualBlock(3, 18, 34, 2)))
    x = torch.randn(2, 3, 13, 17, 19)
    assert_matches_float64(model, x)
    with recording() as events:
        one_by_one = step()
    assert Ran(events).kernels(Pack) and max(getattr(e.instruction, "tasks", 0) for e in events) >= threads * 3 // 4
    for _ in range(10):
        torch.testing.assert_close(step(), one_by_one, rtol=0, atol=0)


@pytest.mark.without_kernels
@pytest.mark.parametrize("threads", [2, 16])
def test_launches_that_share_memory_wait_for_each_other_and_packing_need_not(threads):
    options, free = current_options(threads), 0
    plan = plan_graph(capture_graph(UNet3d((8, 16, 32)), (1, 1, 16, 16, 16), options), options)
    for run in (step for each in (plan.forward, plan.backward) for step in split_into_runs(each, joins=True)):
        if isinstance(run, Run):
            slots = assign_slots(run, True, threads)
            homes, before = {value: slot[0] for slot in slots for value in slot}, []
            for index, awaited in enumerate(awaited_launches(run, slots)):
                out_of_sight = range(index - LAUNCHES_IN_SIGHT + 1)
                before.append({*awaited, *out_of_sight}.union(*(before[other] for other in awaited)))
                free += isinstance(run.launches[index].kernel, Pack) and index > 0 and index - 1 not in before[-1]
            for (early, first), (late, second) in combinations(enumerate(run.launches), 2):
                pairs = (first.outputs, second.arguments), (first.arguments, second.outputs)
                if any(homes.get(a, a) is homes.get(b, b) for ours, theirs in pairs for a in ours for b in theirs):
                    assert early in before[late]
    assert free >= 10


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


GROUPS, OWN = "sys/fs/cgroup/", "proc/self/cgroup"
FIRST_VERSION = {OWN: "3:memory:/\n2:cpu,cpuacct:/docker/1f", GROUPS + "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.without_kernels
@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({OWN: "0::/", GROUPS + "cpu.max": "max 100000"}, None),
        ({OWN: "0::/", GROUPS + "cpu.max": "250000 100000"}, 3),
        ({OWN: "0::/", GROUPS + "cpu.max": "10000 100000"}, 1),
        ({OWN: "0::/job/step", GROUPS + "job/cpu.max": "200000 100000", GROUPS + "job/step/cpu.max": "8 1"}, 2),
        (FIRST_VERSION | {GROUPS + "cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
        (FIRST_VERSION | {GROUPS + "cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
    ],
)
def test_a_quota_is_read_from_either_kind_of_control_group(tmp_path, files, cores):
    write(tmp_path, files)
    assert process.cpu_quota(tmp_path) == cores


def test_under_a_quota_kernels_keep_to_it_on_their_own_threads(monkeypatch):
    monkeypatch.setattr(process, "cpu_quota", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(8)
    with monkeypatch.context() as patch:
        patch.setattr(pools.pytorch_threads(), "_parallel_for", None)
        assert_matches_float64(nn.Conv2d(5, 17, 3), torch.randn(2, 5, 30, 31))
    assert default_threads() == fuseline.explain(nn.Conv2d(5, 17, 3), torch.randn(2, 5, 30, 31)).threads == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert default_threads() == 8
