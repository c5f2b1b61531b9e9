import copy
from itertools import combinations, pairwise

import pytest
import torch
from support import assert_close, randomized

import fuseline
from fuseline.frontends.pytorch.driver import current_options
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.program import Run
from fuseline.plan import runs
from fuseline.plan.planner import plan_graph
from fuseline.runtime.runner import recording
from fuseline.runtime.slots import assign_slots
from fuseline.tools.workloads import ResidualBlock


def blocks():
    return torch.nn.Sequential(ResidualBlock(2, 8, 8), ResidualBlock(2, 8, 8), ResidualBlock(2, 8, 8))


def runs_of(program):
    return [step for step in runs.split_into_runs(program, joins=True) if isinstance(step, Run)]


def plan(shape):
    return plan_graph(capture_graph(blocks(), shape, current_options()), current_options())


@pytest.mark.without_kernels
def test_counting_batches_does_not_cut_a_run_and_live_values_never_share_a_slot():
    small = plan((2, 8, 9, 9))
    assert len(small.forward.launches) < len(small.forward.instructions)
    for program in (small.forward, small.backward):
        (run,) = runs_of(program)
        slots = assign_slots(run, overwrites=False, threads=2)
        assert list(run.launches) == program.launches and max(map(len, slots)) > 1
        for slot in slots:
            assert slot[0].stored_bytes == max(value.stored_bytes for value in slot) and run.kept.isdisjoint(slot)
            uses = [[index for index, launch in enumerate(run.launches) if value in launch.arguments] for value in slot]
            assert all(first[-1] < second[0] or second[-1] < first[0] for first, second in combinations(uses, 2))


@pytest.mark.without_kernels
def test_backward_lets_go_of_large_activations_as_it_goes():
    steps = runs_of(plan((2, 8, 512, 512)).backward)
    large = [{value for value in run.inputs if value.stored_bytes >= 16 << 20} for run in steps]
    assert sum(bool(earlier - later) for earlier, later in pairwise(large)) >= 3


def test_a_run_in_one_call_gives_the_same_bits_as_launch_by_launch():
    def step():
        result = model(x)
        return result, *torch.autograd.grad(result.square().sum(), model.parameters())

    model, x = fuseline.compile(randomized(ResidualBlock(2, 7, 17, 2))), torch.randn(3, 7, 19, 21)
    with recording() as events:
        expected = step()
    assert events
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("channels", "shape"), [(17, (3, 19, 21)), (32, (1, 9, 40, 23))])
def test_a_residual_block_writes_over_its_shortcut(channels, shape):
    axes, x = len(shape) - 1, torch.randn(shape[0], 3, *shape[1:])
    layers = (ResidualBlock(axes, inputs, channels) for inputs in (3, channels, channels, channels))
    model = randomized(torch.nn.Sequential(*layers)).eval()
    with torch.no_grad():
        (run,) = runs_of(plan_graph(capture_graph(model, x.shape, current_options()), current_options()).forward)
        shared, apart = (
            sum(slot[0].elements == x[:, 0].numel() * channels for slot in assign_slots(run, overwrites, 2))
            for overwrites in (True, False)
        )
        assert (shared, apart) == (2, 3)
        expected = copy.deepcopy(model).double()(x.double())
        assert_close(fuseline.compile(model)(x), expected)
