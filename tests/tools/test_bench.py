import pytest
import torch

from fuseline.tools import bench
from fuseline.tools.subjects import Subject


@pytest.fixture
def race(tmp_path, monkeypatch):
    # It would change this process for good.
    monkeypatch.setattr(bench, "favour_peers", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def run(source, training):
        (tmp_path / "network.py").write_text(f"import torch\n{source}\n")
        heat = bench.Heat(Subject(f"{tmp_path / 'network.py'}:build", (2, 8, 20, 20)), training, threads=2)
        return bench._race(heat, ["eager"], rounds=1)

    return run


TWO_FACED = """
class build(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(8, 16, 3)
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        is_ours = float(torch.compiler.is_compiling())
        return super().forward(x) + self.shift + {}
"""


def test_a_relu_that_flips_on_rounding_keeps_no_contender_out(race):
    assert not race(TWO_FACED.format("(self.shift + 1e-9 * is_ours).relu()"), training=True).absent


def test_a_gradient_that_is_wrong_with_any_weights_is_not_timed(race):
    outcome = race(TWO_FACED.format("(self.shift - self.shift.detach()) * is_ours"), training=True)
    assert list(outcome.seconds) == ["eager"] and "its gradients differ" in outcome.absent["fuseline"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("has_it", [False, True])
def test_peers_in_bfloat16_are_shown_with_their_error_and_are_no_rivals(race, monkeypatch, has_it, training):
    monkeypatch.setattr(bench, "has_bfloat16", lambda: has_it)
    outcome = race("def build():\n    return torch.nn.Conv2d(8, 16, 3)", training)
    assert list(outcome.seconds) == ["fuseline", "eager"] and not outcome.absent
    assert list(outcome.bfloat16) == ["eager"] * has_it
    assert all(each.seconds > 0 and 1e-4 < each.error < 1e-2 for each in outcome.bfloat16.values())
