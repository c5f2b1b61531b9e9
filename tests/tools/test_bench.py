import pytest
import torch

from fuseline.tools import bench
from fuseline.tools.subjects import Subject


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("has_it", [False, True])
def test_peers_in_bfloat16_are_shown_with_their_error_and_are_no_rivals(tmp_path, monkeypatch, has_it, training):
    (tmp_path / "network.py").write_text("import torch\ndef build():\n    return torch.nn.Conv2d(8, 16, 3)\n")
    monkeypatch.setattr(bench, "has_bfloat16", lambda: has_it)
    # It would change this process for good.
    monkeypatch.setattr(bench, "favour_peers", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    heat = bench.Heat(Subject(f"{tmp_path / 'network.py'}:build", (2, 8, 20, 20)), training, threads=2)
    outcome = bench._race(heat, ["eager"], rounds=1)
    assert list(outcome.seconds) == ["fuseline", "eager"] and not outcome.absent
    assert list(outcome.bfloat16) == ["eager"] * has_it
    assert all(each.seconds > 0 and 1e-4 < each.error < 1e-2 for each in outcome.bfloat16.values())
