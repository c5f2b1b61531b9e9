import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from support import Function
from torch import nn

from fuseline.frontends.pytorch.driver import current_options, runner_for
from fuseline.frontends.pytorch.shapes_only import capture_graph
from fuseline.ir.bounds import InvalidIRError
from fuseline.ir.dtypes import FLOAT16
from fuseline.ir.layout import reach
from fuseline.ir.program import Program
from fuseline.plan.planner import plan_graph


@cache
def launches():
    layers = nn.Conv3d(3, 7, 3), nn.BatchNorm3d(7), nn.ReLU(), nn.MaxPool3d(2), nn.ConvTranspose3d(7, 5, 2, 2)
    model = Function(
        lambda self, x: torch.relu(self.layers(x).softmax(1) + x[:, :1, 2:, 2:, 2:]), layers=nn.Sequential(*layers)
    )
    plan = plan_graph(capture_graph(model, (3, 3, 8, 10, 12), current_options()), current_options())
    return [*plan.forward.launches, *plan.backward.launches]


def refusal(launch):
    with pytest.raises(InvalidIRError) as raised:
        runner_for(Program(launch.inputs, (launch,), ()), current_options().machine)
    return str(raised.value)


def with_argument(launch, old, new):
    arguments, outputs = (
        tuple(new if v is old else v for v in values) for values in (launch.arguments, launch.outputs)
    )
    return replace(launch, arguments=arguments, outputs=outputs)


def test_no_kind_of_kernel_may_have_any_buffer_that_is_short_or_narrow():
    assert len({type(launch.kernel) for launch in launches()}) == 8
    for launch in launches():
        for value in launch.arguments:
            half = replace(value, shape=(reach(value.shape, value.strides) // 2,), strides=(1,))
            assert re.search("elements|tasks", refusal(with_argument(launch, value, half)))
            assert "cannot address" in refusal(with_argument(launch, value, replace(value, dtype=FLOAT16)))


def test_one_element_too_few_is_noticed():
    for launch in launches():
        for value in (value for value in launch.outputs if len(value.shape) == 5):
            short = replace(value, shape=(value.elements - 1,), strides=(1,))
            assert f"to {value.elements - 1} in" in refusal(with_argument(launch, value, short))


def test_a_launch_keeps_to_its_tasks_its_arguments_and_its_own_outputs():
    for launch in launches():
        assert "tasks" in refusal(replace(launch, tasks=launch.tasks + 1))
        assert "not its own" in refusal(replace(launch, outputs=()))
        assert "has no argument" in refusal(replace(launch, arguments=launch.arguments[:-1]))
