"""Guides: nodes that draw some of a network's variables in place of their own conditionals."""

import graphlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fuseline.concepts.engines.sweep import Choose, masked_log_density
from fuseline.concepts.evidence import Given, Values
from fuseline.concepts.logarithms import log, log_sum
from fuseline.concepts.names import unknown
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node, unfold_plate
from fuseline.concepts.plates import Plate
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Discrete, Embedding, Normal, Variable

Guide = Network | Iterable[Node]

Step = tuple[bool, str]
"""Whether it is the guide's, and a variable's name. Each side may have an embedding of that name."""


def as_guide(network: Network, guide: Guide) -> Network:
    """The guide as a network, whose inputs are the variables that it reads without predicting them."""
    network.require_directed("drawing from a guide")
    if not isinstance(guide, Network):
        nodes = list(guide) if isinstance(guide, Iterable) else []
        if not nodes or not all(isinstance(node, Node) for node in nodes):
            raise TypeError(f"a guide is a Network or a list of at least one Node, not {guide!r}")
        guide = Network(_with_inputs(network, nodes))
    guide.require_directed("a guide")
    for name, variable in guide.variables.items():
        if isinstance(variable, Embedding) and name not in guide.inputs:
            if not isinstance(network.variables.get(name, variable), Embedding):
                raise ValueError(f"the guide's embedding {name!r} has the name of a random variable; rename it")
        elif name not in network.variables:
            raise unknown("variable of the network, so the guide can neither read nor predict it", name, network.names)
        elif not _alike(variable, network.variables[name]):
            raise ValueError(f"the guide has {variable}, but the network has {network.variables[name]}; use that one")
        elif name in network.inputs and name not in guide.inputs:
            raise ValueError(f"{name!r} is an input, which is never drawn; leave its node out of the guide")
    if not _predicted(guide):
        raise ValueError("the guide predicts no variable of the network; give a conditional to the node of one")
    return guide


def _predicted(guide: Network) -> list[str]:
    return [name for name in guide.names if name not in guide.inputs and name not in guide.embeddings]


def _with_inputs(network: Network, nodes: list[Node]) -> list[Node]:
    nodes = [part for node in nodes for part in unfold_plate(node)]
    names = {node.variable.name for node in nodes}
    # The list grows as it is read, since a plate brings in its members.
    for node in nodes:
        for parent in node.parents:
            if parent not in names:
                names.add(parent)
                nodes += unfold_plate(Node(network.variable(parent)))
    return nodes


def _alike(one: Variable, other: Variable) -> bool:
    """A normal vector may be independent on one side only."""
    if isinstance(one, Discrete) and isinstance(other, Discrete):
        return one.states == other.states
    if isinstance(one, Normal) and isinstance(other, Normal):
        return one.width == other.width
    return isinstance(one, Embedding) and isinstance(other, Embedding) and not isinstance(other, Plate)


@dataclass
class Worlds:
    """Draws, and what they weigh. Tensors start with the axes [worlds, rows], either of which may be one."""

    values: dict[str, Tensor]
    sources: dict[str, Tensor] = field(default_factory=dict)
    """The prediction that each variable was drawn from."""
    log_likelihoods: dict[str, Tensor] = field(default_factory=dict)
    """Of the evidence on each variable, given its parents."""
    log_ratios: dict[str, Tensor] = field(default_factory=dict)
    """How much likelier the guide makes each of its draws than the network does, given that variable's evidence."""


class GuidedSweep:
    """Draws a variable from the guide if that has a node for it, and otherwise from the network.

    The guide reads the draws of other variables. Where that would make a cycle, it reads what is seen or set instead.
    Each node with states spreads its part of the share `spread` evenly over them.
    """

    def __init__(self, question: Question, guide: Network, spread: float = 0.0) -> None:
        network, self.guide, self.guided = question.network, guide, _predicted(guide)
        self.spread = spread / len(self.guided)

        def asking(*names: str) -> Question:
            return Question(network, [*self.guided, *names], cast(Values, question.evidence), cast(Values, question.do))

        self.question = asking(*guide.inputs, *question.variables)
        self._own = Question(guide, [])
        self._own.rows = question.rows
        # Cycles are found without a look at the evidence, so that no row's answer depends on the other rows.
        needs = {(False, name): [(False, parent) for parent in network.parents(name)] for name in network.names}
        needs |= {(False, name): [(True, name)] for name in self.guided}
        needs |= {(True, name): [self._step(parent) for parent in guide.parents(name)] for name in guide.names}
        needs |= {(True, name): [(False, name)] for name in guide.inputs}
        self._read_as_seen = {name for name in guide.inputs if (True, name) in _reached([(False, name)], needs)}
        needs |= {(True, name): [] for name in self._read_as_seen}
        needs |= {(False, name): [] for name in self.guided if self._known(name) or self.question.is_set(name)}
        needs |= {(False, name): [] for name in question.do if question.is_set(name)}
        needed = _reached([(False, name) for name in self.question.order], needs)
        self._steps = [step for step in graphlib.TopologicalSorter(needs).static_order() if step in needed]
        self.weighed = asking(*(name for name in guide.inputs if name not in self._read_as_seen)).order
        """The variables whose draws can change a world's weight."""

    def __call__(self, choose: Choose, start: Mapping[str, Tensor]) -> Worlds:
        """Values in `start` are weighed as though they had been drawn."""
        question, worlds = self.question, Worlds(dict(start))
        values, own, later = worlds.values, dict[str, Tensor](), []
        for in_guide, name in self._steps:
            if in_guide:
                own[name] = self._evaluate(name, values, own)
            elif not question.is_random(name):
                values[name] = values[name] if name in values else question.predict(name, values)
            elif known := self._known(name):
                values[name] = known.value.unsqueeze(0)
                later.append(name)
            else:
                if name in self.guided and name in own:
                    variable, source = self.guide.variables[name], self._proposal(name, own[name])
                    later.append(name)
                else:
                    variable, source = question.network.variables[name], self._predict(name, worlds)
                worlds.sources[name] = source
                values[name] = values[name] if name in values else choose(variable, source)
        # Only now do all their parents in the network have values.
        for name in later:
            if name in worlds.sources:
                worlds.log_ratios[name] = self._log_ratio(name, worlds)
            elif name in question.evidence:
                self._predict(name, worlds)
        return worlds

    def _step(self, parent: str) -> Step:
        return parent not in self.guided, parent

    def _givens(self, name: str) -> list[Given]:
        return [givens[name] for givens in (self.question.do, self.question.evidence) if name in givens]

    def _known(self, name: str) -> Given | None:
        return next((given for given in self._givens(name) if given.known), None)

    def _evaluate(self, name: str, values: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> Tensor:
        """One of the guide's inputs, embeddings or predictions."""
        if name in self.guide.inputs:
            return self._in_guide(self._seen(name) if name in self._read_as_seen else values[name])
        parents = self.guide.parents(name)
        return self._own.predict(name, {p: self._in_guide(values[p]) if p in self.guided else own[p] for p in parents})

    def _in_guide(self, value: Tensor) -> Tensor:
        """Tables from a file are wider than the modules that a guide is likely to have."""
        has_dtype = next(self.guide.parameters(), None) is not None
        return value.to(self.guide.empty.dtype) if has_dtype and value.is_floating_point() else value

    def _seen(self, name: str) -> Tensor:
        """Equal probabilities, or zeros, in the rows that say nothing."""
        question, like = self.question, self.question.network.empty
        variable, given = question.network.variables[name], [given.value for given in self._givens(name)]
        if isinstance(variable, Embedding):
            return question.predict(name, {parent: self._seen(parent) for parent in question.parents(name)})
        if isinstance(variable, Discrete):
            weights = math.prod(given, start=like.new_ones(1, 1, len(variable.states)))
            return weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(like.dtype).tiny)
        return sum(given, like.new_zeros(1, 1, variable.width))

    def _predict(self, name: str, worlds: Worlds) -> Tensor:
        """The network's prediction given the variable's own evidence, whose likelihood is noted."""
        variable, seen = self.question.network.variables[name], self.question.evidence.get(name)
        prediction = self.question.predict(name, worlds.values)
        if seen is None:
            return prediction
        if isinstance(variable, Normal):
            worlds.log_likelihoods[name] = masked_log_density(variable, prediction, seen.value, seen.present)
            return prediction if seen.everywhere else seen.over(prediction, variable.certain(seen.value))
        prediction, worlds.log_likelihoods[name] = _rescale(prediction + log(seen.value))
        return prediction

    def _proposal(self, name: str, prediction: Tensor) -> Tensor:
        """The guide's prediction, overruled by what is set and seen."""
        variable, prediction = self.guide.variables[name], prediction.to(self.question.network.empty.dtype)
        if isinstance(variable, Normal):
            for given in self._givens(name):
                prediction = given.over(prediction, variable.certain(given.value))
            return prediction
        if self.spread:
            prediction = log(prediction.exp() * (1 - self.spread) + self.spread / prediction.shape[-1])
        if setting := self.question.do.get(name):
            prediction = setting.over(prediction, log(setting.value))
        if seen := self.question.evidence.get(name):
            allowed = prediction + log(seen.value)
            prediction = torch.where((allowed == -math.inf).all(-1, keepdim=True), log(seen.value), allowed)
        return _rescale(prediction)[0]

    def _log_ratio(self, name: str, worlds: Worlds) -> Tensor:
        variable, value, prediction = self.guide.variables[name], worlds.values[name], self._predict(name, worlds)
        # This part of the gradient is zero on average, so leaving it out removes only noise (Roeder et al., 2017).
        source = worlds.sources[name].detach()
        if isinstance(variable, Discrete):
            return log_chance(source, value) - log_chance(prediction, value)
        drawn = value.new_ones(1, dtype=torch.bool)
        for given in self._givens(name):
            drawn = drawn & ~given.present
        in_network = masked_log_density(self.question.network.variables[name], prediction, value, drawn)
        return masked_log_density(variable, source, value, drawn) - in_network


def log_chance(prediction: Tensor, value: Tensor) -> Tensor:
    """Of a drawn state. It is a product, so that a gradient which the draw carries is passed on."""
    ruled_out = prediction == -math.inf
    total = (value * prediction.masked_fill(ruled_out, 0)).sum(-1)
    return total.masked_fill((ruled_out & (value > 0)).any(-1), -math.inf)


def _rescale(logs: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities and the log of the total. Unlike `normalize`, it keeps chances too small for the dtype."""
    log_total = log_sum(logs, -1)
    return logs - log_total.masked_fill(log_total == -math.inf, 0).unsqueeze(-1), log_total


def _reached(starts: list[Step], needs: Mapping[Step, list[Step]]) -> set[Step]:
    found = set(starts)
    while starts:
        fresh = set(needs[starts.pop()]) - found
        found |= fresh
        starts += fresh
    return found
