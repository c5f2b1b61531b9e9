"""Turns a question into tables over the variables that are still uncertain."""

import functools
import math
from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.concepts.conditionals import Table
from fuseline.concepts.engines.sweep import masked_log_density, mean
from fuseline.concepts.logarithms import log
from fuseline.concepts.nodes import Potential
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Discrete, Embedding

Scope = tuple[str, ...]

BYTES = 8
"""Factors are float64 whatever the network is: hundreds of log-probabilities add up to more than float32 resolves."""
ACTIVATION_COPIES = 3
"""A layer's output, that of its activation, and a gradient."""


class Factor(NamedTuple):
    scope: Scope
    logs: Tensor
    """An axis for each variable of the scope, then the rows or one. Rows come last so that sums run over vectors."""


class Factorization:
    """The layout of a question's factors, which costs nothing, and then the factors themselves.

    A variable that is known in every row stands in no scope. An embedding stands in none either: whoever reads it
    depends on what it depends on.
    """

    def __init__(self, question: Question, beside: "Factorization | None" = None) -> None:
        """`beside` is for the same inputs, and lends the embeddings that depend on those alone."""
        self.question, self.network, self._beside = question, question.network, beside
        variables = self.network.variables
        givens = [*question.do.items(), *question.evidence.items()]
        known = {name: given for name, given in givens if given.known}
        self.known = {name: given.value for name, given in known.items()}
        self._positions = {name: given.position for name, given in known.items() if given.position is not None}
        self.sizes = {
            name: len(variable.states)
            for name in question.order
            if isinstance(variable := variables[name], Discrete) and name not in self.known
        }
        self.sources: dict[str, Scope] = {}
        self._all_sources = question.sources()
        for name, sources in self._all_sources.items():
            uncertain = []
            for source in sources:
                if source in self.sizes:
                    uncertain.append(source)
                elif source not in known:
                    raise ValueError(
                        f"{name!r} depends on the continuous {source!r}, whose values cannot be listed. See or set "
                        f"{source!r} in every row, or use ImportanceInference"
                    )
            self.sources[name] = tuple(uncertain)
        self._own_scopes = {
            name: (*self.sources[name], name) if name in self.sizes else self.sources[name]
            for name in question.order
            if name in self.sizes or name in question.evidence
        }
        """That of each variable's factor. Those of the other variables would be one."""
        self._weighed = {
            potential: tuple(n for n in question.random_behind(potential.scope, self._all_sources) if n in self.sizes)
            for potential in self.network.potentials
        }
        self.scopes = [*self._own_scopes.values(), *self._weighed.values()]
        self.conditionals = {name: self.network.node(name).conditional for name in question.order}

    @functools.cached_property
    def _constants(self) -> dict[str, Tensor]:
        lent = self._beside._constants.items() if self._beside else ()
        fixed = {n: value for n, value in lent if n in self.network.embeddings and self._all_sources.get(n) == ()}
        return fixed | {name: value.unsqueeze(0) for name, value in self.known.items()}

    def cells(self, scope: Scope) -> int:
        return math.prod(map(self.sizes.__getitem__, scope))

    def bytes_per_row(self) -> int:
        """An estimate for the factors and for the modules that fill them, less what is computed once for each row."""
        total = 2 * BYTES * sum(map(self.cells, self.scopes))
        averaged = [name for name in self.question.variables if name not in self.sizes and name not in self.known]
        for name in {*self._own_scopes, *averaged}:
            if self.sources[name] and not isinstance(self.conditionals[name], Table):
                total += self.cells(self.sources[name]) * self._node_numbers(name) * self.network.empty.itemsize
        for potential, scope in self._weighed.items():
            if potential.module is not None:
                total += self.cells(scope) * self._numbers(potential, potential.scope, 1) * self.network.empty.itemsize
        return total

    def _node_numbers(self, name: str) -> int:
        node = self.network.node(name)
        return self._numbers(node, node.parents, node.variable.outputs)

    def _numbers(self, node: nn.Module, parents: Scope, outputs: int) -> int:
        """How many numbers evaluating a node or a potential holds for one world and row."""
        # The first axis of a weight matrix is the width of its layer.
        layers = sum(len(weight) for weight in node.parameters() if weight.ndim > 1)
        tables = sum(module.logits.numel() for module in node.modules() if isinstance(module, Table))
        numbers = ACTIVATION_COPIES * (layers + outputs) + tables
        for parent in parents:
            variable = self.network.variables[parent]
            width = math.prod(self.known[parent].shape[1:]) if parent in self.known else variable.width
            numbers += ACTIVATION_COPIES * width
            if isinstance(variable, Embedding) and self.sources[parent]:
                numbers += self._node_numbers(parent)
        return numbers

    def factors(self) -> list[Factor]:
        """In the order of `scopes`."""
        own = [Factor(scope, self._logs(name).double()) for name, scope in self._own_scopes.items()]
        return own + [Factor(scope, self._log_weights(each, scope).double()) for each, scope in self._weighed.items()]

    def _log_weights(self, potential: Potential, scope: Scope) -> Tensor:
        if potential.module is None:
            return self._select(potential.log_weights, potential.scope)
        values = self._with_embeddings(potential.scope, self._worlds(scope))
        return self._unfold(scope, self.question.apply(potential, potential.scope, values)[..., 0])

    def _logs(self, name: str) -> Tensor:
        seen = self.question.evidence.get(name)
        table = self.conditionals[name]
        if isinstance(table, Table) and not self.question.is_set(name):
            logs = self._select(table.log_probabilities, (*self.network.parents(name), name))
            if setting := self.question.do.get(name):
                logs = torch.where(setting.present, self._own_state(name, log(setting.value).T), logs)
        elif seen is not None and not isinstance(self.network.variables[name], Discrete):
            densities = masked_log_density(self.network.variables[name], self._tabulate(name), seen.value, seen.present)
            return self._unfold(self.sources[name], densities)
        else:
            logs = self._own_state(name, self._unfold(self.sources[name], self._tabulate(name).transpose(1, 2)))
        return logs if seen is None or seen.known else logs + self._own_state(name, log(seen.value).T.contiguous())

    def _own_state(self, name: str, logs: Tensor) -> Tensor:
        """Drops the axis of the variable's states, which is the last but one, if the state is known."""
        return torch.where(self.known[name].T > 0, logs, 0).sum(-2) if name in self.known else logs

    def _select(self, table: Tensor, family: Scope) -> Tensor:
        """Trades the axes of the known variables for one axis of rows."""
        if self.known.keys().isdisjoint(family):
            return table.unsqueeze(-1)
        named = self._positions
        index: list[int | slice | None] = [named.get(name, slice(None)) for name in family]
        family = tuple([name for name in family if name not in named])
        known = [axis for axis, name in enumerate(family) if name in self.known]
        if not known:
            return table[(*index, None)]
        table = table[tuple(index)]
        table = table.movedim(known, list(range(-len(known), 0)))
        states: list[Tensor | EllipsisType] = [..., *(self.known[family[axis]].argmax(-1) for axis in known)]
        return table[tuple(states)]

    def _unfold(self, sources: Scope, worlds: Tensor) -> Tensor:
        return worlds.reshape(*(self.sizes[source] for source in sources), *worlds.shape[1:])

    def _tabulate(self, name: str) -> Tensor:
        """The prediction in a world for each combination of the sources' states."""
        return self._predict(name, self._worlds(self.sources[name]))

    def _worlds(self, sources: Scope) -> dict[str, Tensor]:
        like, worlds = self.network.empty, self.cells(sources)
        values, stride = {}, worlds
        for source in sources:
            stride //= self.sizes[source]
            states = torch.arange(worlds, device=like.device) // stride % self.sizes[source]
            values[source] = functional.one_hot(states, self.sizes[source]).to(like).unsqueeze(1)
        return values

    def _with_embeddings(self, names: Scope, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """All values, once the embeddings among these names have been computed."""
        for name in names:
            if name not in values and name not in self._constants:
                (values if self.sources[name] else self._constants)[name] = self._predict(name, values)
        return self._constants | values

    def _predict(self, name: str, values: dict[str, Tensor]) -> Tensor:
        readable = self._with_embeddings(self.question.parents(name), values)
        if name in self._constants and isinstance(self.network.variables[name], Embedding):
            return self._constants[name]
        prediction = self.question.predict(name, readable)
        if isinstance(self.network.variables[name], Embedding) and not self.sources[name]:
            self._constants[name] = prediction
        return prediction

    def needs(self, name: str) -> Scope:
        """The variables whose joint posterior gives this one's answer."""
        return () if name in self.known else (name,) if name in self.sizes else self.sources[name]

    def marginal(self, name: str, posterior: Tensor) -> Tensor:
        """A variable's answer, from the posterior over what it `needs`."""
        if name in self.known:
            value = self.known[name]
        elif name in self.sizes:
            value = posterior.T.to(self.network.empty.dtype).contiguous()
        else:
            means = mean(self.network.variables[name], self._tabulate(name))
            weights = posterior.reshape(len(means), posterior.shape[-1]).to(means)
            value = torch.einsum("wr,wr...->r...", weights, means)
            if name in self.question.evidence:
                value = self.question.evidence[name].over(value)
        return self.question.expand(name, value)


def align(tensor: Tensor, scope: Scope, target: Scope) -> Tensor:
    """A view with an axis for each variable of the target, of size one for those that the scope lacks."""
    if scope == target:
        return tensor
    sizes, axes, shape = tensor.shape, [], []
    for name in target:
        if name in scope:
            axes.append(scope.index(name))
            shape.append(sizes[axes[-1]])
        else:
            shape.append(1)
    if axes != sorted(axes):
        tensor = tensor.permute(*axes, len(scope))
    return tensor if len(scope) == len(target) else tensor.view(*shape, sizes[-1])


def sum_to(tensor: Tensor, scope: Scope, target: Scope) -> Tensor:
    """Sums over the variables that the target lacks, and puts the rest in its order."""
    others = [axis for axis, name in enumerate(scope) if name not in target]
    return align(tensor.sum(others) if others else tensor, tuple(name for name in scope if name in target), target)
