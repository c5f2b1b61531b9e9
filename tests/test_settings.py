import pytest
import torch

from fuseline.compiler.driver import current_options
from fuseline.nn import FusedBatchNorm1d


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("FUSELINE_DIRECT", "yes", "FUSELINE_DIRECT is 'yes'; set it to 1 or 0"), ("FUSELINE_TARGET", "m1", "'m1'.*avx2")],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        current_options()


def test_debug_prints_the_graph_and_both_programs(monkeypatch, capsys):
    monkeypatch.setenv("FUSELINE_DEBUG", "1")
    FusedBatchNorm1d(3, eps=0.123)(torch.randn(5, 3))
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("# graph", "constant[0.123]", "# forward", "merge moments", "# backward"))
