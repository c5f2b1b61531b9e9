"""To and from pgmpy's networks, and through them its file formats. pgmpy is imported only on use."""

import importlib
import itertools
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fuseline.concepts.conditionals import Table
from fuseline.concepts.frames import is_number
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node, Potential
from fuseline.concepts.variables import Categorical


def to_pgmpy(network: Network) -> Any:
    """A `DiscreteBayesianNetwork` with a copy of the tables, or with potentials a `DiscreteMarkovNetwork`."""
    if not isinstance(network, Network):
        raise TypeError(f"to_pgmpy takes a Network, not a {type(network).__name__}")
    models, discrete = _pgmpy("models"), _pgmpy("factors.discrete")
    factors = _factors(network)
    model = models.DiscreteMarkovNetwork() if network.potentials else models.DiscreteBayesianNetwork()
    model.add_nodes_from(name for name in network.names if name not in network.plates)
    for scope, table in factors:
        states, values = {name: list(network.states(name)) for name in scope}, table.cpu().numpy()
        if network.potentials:
            model.add_edges_from(itertools.combinations(scope, 2))
            model.add_factors(discrete.DiscreteFactor(list(scope), values.shape, values, states))
        else:
            (*parents, child), (*sizes, size) = scope, values.shape
            model.add_edges_from((parent, child) for parent in parents)
            model.add_cpds(discrete.TabularCPD(child, size, values.reshape(-1, size).T, parents, sizes, states))
    return model


def _factors(network: Network) -> list[tuple[tuple[str, ...], Tensor]]:
    factors = []
    for name in network.names:
        table = network.node(name).conditional
        if isinstance(table, Table):
            logits = table.logits.detach().double().masked_fill(table.forbidden, -torch.inf)
            factors.append(((*network.parents(name), name), logits.softmax(-1)))
        elif name not in network.plates and (table is not None or name in network.inputs):
            raise ValueError(f"pgmpy takes only tables, and {name!r} has none; save this network with fuseline.record")
    for potential in network.potentials:
        if potential.module is not None:
            raise ValueError(f"pgmpy takes only tables, and {potential.title} is a module")
        factors.append((potential.scope, potential.log_weights.detach().double().exp()))
    return factors


def from_pgmpy(model: Any, *, dtype: torch.dtype = torch.float64) -> Network:
    """A network of categorical variables, from a `DiscreteBayesianNetwork` or a `DiscreteMarkovNetwork`.

    Names become strings. Where pgmpy's states are numbers, a column of those numbers names them.
    """
    models = _pgmpy("models")
    directed = isinstance(model, models.DiscreteBayesianNetwork)
    if not directed and not isinstance(model, models.DiscreteMarkovNetwork):
        raise TypeError(
            f"from_pgmpy takes a DiscreteBayesianNetwork or a DiscreteMarkovNetwork, not a {type(model).__name__}"
        )
    factors = model.get_cpds() if directed else model.get_factors()
    covered = {name for factor in factors for name in factor.variables[: 1 if directed else None]}
    if bare := [name for name in model.nodes if name not in covered]:
        raise ValueError(f"the model has no table for {listing(bare)}; add one, or fit the model first")
    model.check_model()
    states = {name: factor.state_names[name] for factor in factors[::-1] for name in factor.variables}
    variables = {name: _variable(name, states[name]) for name in model.nodes}
    tables = [(list(map(str, factor.variables)), _values(factor, states)) for factor in factors]
    if not directed:
        potentials = [Potential(scope, table) for scope, table in tables]
        return Network(map(Node, variables.values()), potentials=potentials).to(dtype)
    # pgmpy lets rounded probabilities pass, and holds a variable's own states first.
    parts = {child: (parents, Table((table / table.sum(0)).movedim(0, -1))) for (child, *parents), table in tables}
    return Network(Node(variable, *parts[variable.name]) for variable in variables.values()).to(dtype)


def _variable(name: Hashable, states: Sequence[Hashable]) -> Categorical:
    return Categorical(str(name), list(map(str, states)), numbered=all(map(is_number, states)))


def _values(factor: Any, states: dict[Hashable, list[Hashable]]) -> Tensor:
    """Two factors of a Markov network may list a variable's states in different orders."""
    values = torch.as_tensor(factor.values, dtype=torch.float64)
    for axis, name in enumerate(factor.variables):
        own = list(factor.state_names[name])
        if set(own) != set(states[name]):
            raise ValueError(f"{name!r} has the states {states[name]} in one factor and {own} in another")
        values = values.index_select(axis, torch.tensor(list(map(own.index, states[name])), device=values.device))
    return values


def _pgmpy(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"pgmpy.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs pgmpy 1.0 or later: pip install pgmpy", name="pgmpy") from error
