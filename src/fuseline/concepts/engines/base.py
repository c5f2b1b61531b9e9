"""What all engines have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fuseline.concepts.answer import Answer, ImpossibleEvidenceError
from fuseline.concepts.engines.hooks import StandIn, call_for
from fuseline.concepts.evidence import Values
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.question import Names, Question


class BaseInference(nn.Module, ABC):
    """An engine answers questions about a network, whose parameters it shares.

    Calling it runs `query` with the module's hooks. A backward hook gets the gradients of the tensors among the
    arguments and of those in the answer, each in order. A subclass defines `query`, and can have `Question` check its
    arguments. It may do without a network.
    """

    network: Network
    _stand_in: StandIn | None = None

    def __init__(self, network: Network | None = None) -> None:
        super().__init__()
        if network is not None:
            self.network = require_network(network)

    def forward(self, *arguments: Any, **options: Any) -> Answer:
        if self._stand_in is None:
            return self.query(*arguments, **options)
        answer: Answer = self._stand_in.around(self.query, arguments, options)
        return answer

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        return self._hooked().register_full_backward_hook(partial(call_for, self, hook), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        return self._hooked().register_full_backward_pre_hook(partial(call_for, self, hook), prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """As `register_full_backward_hook`."""
        return self.register_full_backward_hook(hook)

    def _hooked(self) -> StandIn:
        # It is no submodule, so that a hook changes neither how the engine prints nor what `modules` yields.
        stand_in: StandIn = vars(self).setdefault("_stand_in", StandIn())
        return stand_in

    @abstractmethod
    def query(self, variables: Names = None, evidence: Values | None = None, do: Values | None = None) -> Answer:
        """The distribution of each variable, given that `evidence` is seen in a world where `do` was set."""


def require_network(network: object) -> Network:
    if not isinstance(network, Network):
        raise TypeError(f"an engine takes a Network, such as model.network, not a {type(network).__name__}")
    return network


def require_possible(question: Question, log_evidence: Tensor, advice: str = "") -> None:
    """Raises an error that names the rows whose evidence has no probability."""
    if not question.evidence and not question.network.potentials:
        return
    rows = (log_evidence.expand(question.rows) == -math.inf).nonzero().flatten().tolist()
    if rows:
        givens = question.evidence or question.do
        seen = [name for name, given in givens.items() if given.present.expand(question.rows)[rows[0]]]
        if question.evidence and any(name in question.do for name in seen):
            advice += ". Evidence is seen after do; to see one thing and imagine another, use counterfactual()"
        suspects = f"the values of {listing(seen)} in row {rows[0]}" if seen else "the zeros of the potentials"
        raise ImpossibleEvidenceError(rows, f"check {suspects}{advice}")
