"""What all engines have in common."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from fuseline.concepts.answer import Answer, ImpossibleEvidenceError
from fuseline.concepts.evidence import Values
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question


class BaseInference(nn.Module, ABC):
    """An engine answers questions about a network, whose parameters it shares.

    Calling it runs `query` with the module's hooks. A subclass defines `query`, and can have `Question` check its
    arguments.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        if not isinstance(network, Network):
            raise TypeError(f"an engine takes a Network, such as model.network, not a {type(network).__name__}")
        self.network = network

    def forward(self, *arguments: Any, **options: Any) -> Answer:
        return self.query(*arguments, **options)

    @abstractmethod
    def query(self, variables: Names = None, evidence: Values | None = None, do: Values | None = None) -> Answer:
        """The distribution of each variable, given that `evidence` is seen in a world where `do` was set."""


def require_possible(question: Question, log_evidence: Tensor, advice: str = "") -> None:
    """Raises an error that names the rows whose evidence has no probability."""
    if not question.evidence:
        return
    rows = (log_evidence.expand(question.rows) == -math.inf).nonzero().flatten().tolist()
    if rows:
        seen = [name for name, given in question.evidence.items() if given.present.expand(question.rows)[rows[0]]]
        if any(name in question.do for name in seen):
            advice += ". Evidence is seen after do; to see one thing and imagine another, use counterfactual()"
        raise ImpossibleEvidenceError(rows, f"check the values of {listing(seen)} in row {rows[0]}{advice}")


def as_count(name: str, value: float) -> int:
    """A float such as 1e5 will do."""
    if not value >= 1 or value % 1:
        raise ValueError(f"{name} must be a whole number above zero, not {value!r}")
    return int(value)


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be above zero, not {value!r}")
