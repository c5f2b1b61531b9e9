"""What would have been, asked of a twin network that holds the real and the imagined world side by side."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.concepts.answer import Answer
from fuseline.concepts.conditionals import Conditional
from fuseline.concepts.engines.base import BaseInference
from fuseline.concepts.engines.exact import ExactInference
from fuseline.concepts.evidence import Values
from fuseline.concepts.logarithms import log
from fuseline.concepts.names import unknown
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import Plate
from fuseline.concepts.question import Names, Question
from fuseline.concepts.variables import Continuous, Discrete, Embedding, Normal, Variable

Coupling = Callable[[Tensor, Tensor], Tensor]
"""From the real and the imagined distribution to P(imagined state | real state), as [rows, real, imagined]."""


def counterfactual(
    network: Network,
    variables: Names,
    evidence: Values | None,
    do: Values,
    *,
    noise: Literal["gumbel", "monotone"],
    engine: Callable[[Network], BaseInference] = ExactInference,
) -> Answer:
    """What the variables would have been had `do` been set, given that `evidence` was seen without it.

    Conditionals alone do not settle this, so `noise` states how chance works, which both worlds share. With "gumbel", a
    variable takes the state with the largest log-probability plus Gumbel noise, and the states' order does not matter.
    With "monotone", it keeps its quantile, in the order of its states. A continuous variable always keeps its quantile.
    """
    if noise not in COUPLINGS:
        raise unknown("noise model", noise, COUPLINGS)
    if isinstance(engine, BaseInference):
        raise TypeError(f"an engine is built for the twin network, so give its class: engine={type(engine).__name__}")
    network.require_directed("a counterfactual")
    asked = Question(network, variables, evidence).variables
    settings = Question(network, [], do=do).do
    nodes = [network.node(name) for name in network.names]
    twins: dict[str, str] = {}
    for name in network.order:
        if name in settings or any(parent in twins for parent in network.parents(name)):
            twins[name] = f"{name} (imagined)"
            nodes.append(_twin(network, name, twins, COUPLINGS[noise]))
        if name in settings and not settings[name].everywhere and isinstance(network.variables[name], Normal):
            raise ValueError(f"a counterfactual sets the continuous {name!r} in all rows or in none")
    imagined_do = {twins[name]: given for name, given in settings.items()}
    answer = engine(Network(nodes))([twins.get(name, name) for name in asked], evidence, imagined_do)
    marginals = {name: answer[twins.get(name, name)] for name in asked}
    for name in asked:
        if isinstance(network.variables[name], Continuous):
            marginals[name] = marginals[name].flatten()
    return dataclasses.replace(answer, marginals=marginals, variables=network.variables)  # type: ignore[no-any-return]


def _twin(network: Network, name: str, twins: dict[str, str], coupling: Coupling) -> Node:
    node, variable = network.node(name), network.variables[name]
    # Once the real world is known, an imagined number is no longer random.
    if isinstance(variable, Plate):
        columns = len(variable.kind.states) if isinstance(variable.kind, Discrete) else variable.kind.width
        twin: Variable = Embedding(twins[name], len(variable.members) * columns)
    elif isinstance(variable, Normal):
        twin = Embedding(twins[name], variable.width)
    else:
        twin = dataclasses.replace(variable, name=twins[name])
    if node.conditional is None:
        return Node(twin)
    imagined = [twins.get(parent, parent) for parent in node.parents]
    real = [] if isinstance(variable, Embedding) else [name, *node.parents]
    inputs = list(dict.fromkeys(real + imagined))
    kinds = [network.variables[parent] for parent in node.parents]
    return Node(twin, inputs, _Twin(node, kinds, inputs, imagined, coupling))


class _Twin(Conditional):
    def __init__(
        self, node: Node, kinds: list[Variable], inputs: Sequence[str], imagined: Sequence[str], coupling: Coupling
    ) -> None:
        super().__init__()
        self.node, self.kinds, self.inputs, self.imagined, self.coupling = node, kinds, inputs, imagined, coupling

    def forward(self, *parents: Tensor) -> Tensor:
        values, variable = dict(zip(self.inputs, parents, strict=True)), self.node.variable
        read = [
            # The twin of a plate is an embedding, and so has lost the members' axis.
            values[name].flatten(1).unflatten(1, (len(kind.members), -1)) if isinstance(kind, Plate) else values[name]
            for name, kind in zip(self.imagined, self.kinds, strict=True)
        ]
        imagined: Tensor = self.node(self.kinds, read)
        if isinstance(variable, Embedding):
            return imagined
        real: Tensor = self.node(self.kinds, [values[name] for name in self.node.parents])
        value = values[variable.name]
        if isinstance(variable, Discrete):
            moves = self.coupling(real.double().exp(), imagined.double().exp())
            return log((value.unsqueeze(-1) * moves).sum(1)).to(value.dtype)
        assert isinstance(variable, Normal)
        return variable.from_noise(imagined, variable.to_noise(real, value))


def gumbel_coupling(real: Tensor, imagined: Tensor) -> Tensor:
    """In closed form. For p real and q imagined, let t = p / (p + q) and H(x) = Σ max((1 − x) p, x q).

    The state i stays with the probability (1 − t_i) / H(t_i). It moves only to a state j with t_j < t_i, with the
    probability q_j ∫ dx / H(x)² from t_j to t_i. H is linear between the t, where the integral is Δx / (H · H).
    """
    total = real + imagined
    share, order = (real / total.masked_fill(total == 0, 1)).sort(-1)
    rest = (imagined / total.masked_fill(total == 0, 1)).gather(-1, order) + (total == 0).gather(-1, order)
    height = torch.maximum(rest.unsqueeze(-1) * real.unsqueeze(1), share.unsqueeze(-1) * imagined.unsqueeze(1)).sum(-1)
    integral = functional.pad((share.diff() / (height[:, 1:] * height[:, :-1])).cumsum(-1), (1, 0))
    back = order.argsort(-1)
    integral, stays = integral.gather(-1, back), (rest / height).gather(-1, back)
    return imagined.unsqueeze(1) * (integral.unsqueeze(-1) - integral.unsqueeze(1)).relu() + stays.diag_embed()


def monotone_coupling(real: Tensor, imagined: Tensor) -> Tensor:
    """Each state owns an interval of the quantiles, and moves to others as far as their intervals overlap."""
    old, new = (functional.pad(chances.cumsum(-1), (1, 0)) for chances in (real, imagined))
    old, new = (old / old[:, -1:]).unsqueeze(-1), (new / new[:, -1:]).unsqueeze(1)
    overlap = (torch.minimum(old[:, 1:], new[..., 1:]) - torch.maximum(old[:, :-1], new[..., :-1])).relu()
    # An interval too thin for rounding to leave anything of it is a point.
    nearest = ((new[..., :-1] < old[:, 1:]) & (old[:, 1:] <= new[..., 1:])) | (old[:, 1:] == 0) & (new[..., :-1] == 0)
    overlap = torch.where(overlap.sum(-1, keepdim=True) > 0, overlap, nearest * imagined.unsqueeze(1))
    return overlap / overlap.sum(-1, keepdim=True)


COUPLINGS: dict[str, Coupling] = {"gumbel": gumbel_coupling, "monotone": monotone_coupling}
