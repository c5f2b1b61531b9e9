import copy
import re
from pathlib import Path
from unittest import mock

import platformdirs
import pytest
import torch
from support import Ran, assert_close, randomized
from torch import nn

import fuseline
from fuseline import settings
from fuseline.frontends.pytorch import limit
from fuseline.frontends.pytorch.driver import current_options
from fuseline.nn import FusedBatchNorm1d
from fuseline.runtime.runner import recording


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FUSELINE_DIRECT", "yes", "FUSELINE_DIRECT is 'yes'; set it to 1 or 0"),
        ("FUSELINE_TARGET", "m1", "'m1'.*avx2"),
        ("FUSELINE_LIMIT", "-1", "FUSELINE_LIMIT is '-1'; set it to a whole number"),
        ("FUSELINE_DEBUG", "all", "FUSELINE_DEBUG is 'all'"),
        ("FUSELINE_TIMEOUT", "0", "FUSELINE_TIMEOUT is '0'; set it to a whole number from 1 up"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        current_options()


@pytest.mark.parametrize("level", range(4))
def test_each_debug_level_prints_more(monkeypatch, capsys, level):
    monkeypatch.setenv("FUSELINE_DEBUG", str(level))
    FusedBatchNorm1d(3, eps=0.123 + level)(torch.randn(5, 3))
    printed = capsys.readouterr().err
    first_levels = {"# forward": 1, "merge moments": 1, "# backward": 1, "# graph": 2, "define void @worker": 3}
    assert [text for text in first_levels if text in printed] == [t for t, n in first_levels.items() if n <= level]


def test_off_leaves_everything_to_pytorch_and_traces_nothing(monkeypatch):
    model, x = nn.Sequential(nn.Conv1d(3, 4, 3), FusedBatchNorm1d(4)), torch.randn(2, 3, 9)
    expected, earlier = torch.relu(nn.BatchNorm1d(4)(model[0](x))), fuseline.compile(copy.deepcopy(model))
    monkeypatch.setenv("FUSELINE_OFF", "1")
    with recording() as events:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(fuseline.compile(model)(x), expected) and torch.equal(earlier(x), expected)
        assert torch.equal(torch.compile(model, backend="fuseline")(x), expected)
    assert not events and "forward" not in vars(model)


def test_each_step_of_the_limit_takes_one_more_operator_and_names_it(monkeypatch, capsys):
    layers = randomized(nn.Sequential(nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4)))
    x, gradient, named = torch.randn(2, 3, 9), torch.randn(2, 4, 7), []

    def step(model, dtype):
        result = model(x.to(dtype))
        return result, *torch.autograd.grad(result, model.parameters(), gradient.to(dtype)), model[1].running_var

    expected = step(copy.deepcopy(layers).double(), torch.float64)
    for number in range(6):
        monkeypatch.setenv("FUSELINE_LIMIT", str(number))
        monkeypatch.setattr(limit, "tally", limit.Tally())
        with recording() as events:
            for result, wanted in zip(step(fuseline.compile(copy.deepcopy(layers)), x.dtype), expected, strict=True):
                assert_close(result, wanted)
        assert bool(Ran(events).kernels()) == (number > 0)
        assert (f"FUSELINE_LIMIT is {number}" in Ran(events).fallbacks.values()) == (number < 4)
        named += re.findall(r"number (\d), aten\.(\w+)\.\w+ in the (\w+) pass of layer (\d)", capsys.readouterr().err)
    assert named == [
        ("1", "convolution", "forward", "0"),
        ("2", "_native_batch_norm_legit_functional", "forward", "1"),
        ("3", "native_batch_norm_backward", "backward", "1"),
        *[("4", "convolution_backward", "backward", "0")] * 2,
    ]


def test_the_limit_counts_on_from_one_graph_to_the_next(monkeypatch):
    monkeypatch.setenv("FUSELINE_LIMIT", "1")
    monkeypatch.setattr(limit, "tally", limit.Tally())
    for taken in (True, False):
        with recording() as events:
            fuseline.compile(nn.ReLU())(torch.randn(2, 3))
        assert bool(Ran(events).kernels()) == taken


@pytest.mark.parametrize("answer", [{"side_effect": RuntimeError("no home")}, {"return_value": Path("~/.cache")}])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_user_without_a_home_gets_kernels_and_no_stray_folder(monkeypatch, tmp_path, answer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FUSELINE_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_path", mock.Mock(**answer))
    for name in ("_directory", "_profile_path"):
        monkeypatch.setattr(settings, name, getattr(settings, name).__wrapped__)
    fuseline.empty_cache()
    with recording() as events:
        FusedBatchNorm1d(3)(torch.randn(5, 3))
    assert Ran(events).kernels() and not list(tmp_path.iterdir())
