from pathlib import Path

import pytest
import torch
from torch import nn

from fuseline.concepts import Binary, Categorical, Continuous, Embedding, Network, Node, Ordinal, Table

NETWORKS = Path(__file__).parents[3] / "shared" / "data" / "networks"


@pytest.fixture
def networks():
    """The folder of the bnlearn repository's networks and their exact posteriors."""
    if not NETWORKS.is_dir():
        pytest.skip("the benchmark networks are not in ../shared/data/networks")
    return NETWORKS


@pytest.fixture
def lawn():
    """Small, but with an undirected cycle, a zero, and a variable of three states."""

    def table(rows):
        return Table(rows, torch.float64)

    wet = [[[1, 0], [0.1, 0.9]], [[0.2, 0.8], [0.01, 0.99]]]
    return Network(
        [
            Node(Categorical("sky", ["clear", "cloudy", "stormy"]), (), table([0.5, 0.3, 0.2])),
            Node(Binary("rain"), "sky", table([[1, 0], [0.6, 0.4], [0.1, 0.9]])),
            Node(Binary("sprinkler", ["off", "on"]), "sky", table([[0.4, 0.6], [0.8, 0.2], [0.95, 0.05]])),
            Node(Binary("wet"), ["rain", "sprinkler"], table(wet)),
        ]
    )


@pytest.fixture
def neural():
    """Modules for conditionals, with an embedding and a continuous variable below random ones."""
    return Network(
        [
            Node(Embedding("x")),
            Node(Embedding("h", 4), "x", nn.Sequential(nn.Linear(3, 4), nn.Tanh())),
            Node(Binary("a"), "h", nn.Linear(4, 1)),
            Node(Ordinal("b", ["low", "mid", "high"]), ["h", "a"], nn.Linear(5, 2)),
            Node(Embedding("z", 2), ["a", "b"], nn.Sequential(nn.Linear(3, 2), nn.Tanh())),
            Node(Categorical("y", ["p", "q", "r"]), ["z", "h"], nn.Linear(6, 3)),
            Node(Continuous("size"), ["b", "z"], nn.Linear(4, 2)),
        ]
    ).double()


@pytest.fixture(params=["few rows", "any rows"])
def each_exact_way(request, monkeypatch):
    """Runs a test with the exact engine's way for a few rows, and again without."""
    if request.param == "any rows":
        monkeypatch.setattr("fuseline.concepts.engines.flat_tree.MOST_ROWS", 0)
