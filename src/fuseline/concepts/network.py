"""A directed acyclic graph of variables, each with a conditional, and any undirected potentials among them."""

import graphlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Lazy, Table
from fuseline.concepts.drawing import Parents, graph_dot, graph_svg
from fuseline.concepts.names import require_distinct, unknown
from fuseline.concepts.nodes import Node, Potential, size_lazy_module, unfold_plate
from fuseline.concepts.plates import Plate
from fuseline.concepts.recipes import RECIPE, Recipe, network_recipe
from fuseline.concepts.variables import Discrete, Embedding, Normal, Variable


class Network(nn.Module):
    """A Bayesian network of nodes, given in any order.

    With `potentials` it is a Markov network: its distribution is the product of all conditionals and potentials, scaled
    to add up to one for each input.

    Its state dict holds the structure and the state names beside the weights, and loading checks them.
    """

    empty: Tensor
    # These defaults are for networks that were pickled whole before there were plates and potentials.
    plates: Mapping[str, Plate] = MappingProxyType({})
    sealed_plates: tuple[Plate, ...] = ()
    _has_potentials = False

    def __init__(self, nodes: Iterable[Node], *, potentials: Iterable[Potential] = ()) -> None:
        super().__init__()
        nodes, potentials = list(nodes), list(potentials)
        if not nodes or not all(isinstance(node, Node) for node in nodes):
            raise TypeError("a network takes a list of at least one Node, and any Potential in potentials=")
        if not all(isinstance(potential, Potential) for potential in potentials):
            raise TypeError("potentials= takes a list of Potential")
        layered = [node for node in nodes if isinstance(node.variable, Plate) and isinstance(node.conditional, Lazy)]
        nodes = [part for node in nodes for part in unfold_plate(node)]
        self.names = tuple(node.variable.name for node in nodes)
        require_distinct(self.names, "the names of a network's variables")
        self.variables = {node.variable.name: node.variable for node in nodes}
        self.plates = {name: variable for name, variable in self.variables.items() if isinstance(variable, Plate)}
        read = {parent for node in nodes if not isinstance(node.variable, Plate) for parent in node.parents}
        self.sealed_plates = tuple(
            p for p in self.plates.values() if p.layer in self.variables and read.isdisjoint(p.names)
        )
        """Those with one layer, whose members no node reads on their own."""
        weighed = {name for potential in potentials for name in self.members(potential.scope)}
        self.inputs = tuple(
            name
            for name, node in zip(self.names, nodes, strict=True)
            if node.conditional is None and not (name in weighed and isinstance(node.variable, Discrete))
        )
        self.embeddings = tuple(name for name, variable in self.variables.items() if isinstance(variable, Embedding))
        self._parents = {node.variable.name: node.parents for node in nodes}
        for node in nodes:
            self._check(node)
        try:
            self.order = tuple(graphlib.TopologicalSorter(self._parents).static_order())
        except graphlib.CycleError as error:
            raise ValueError(f"the network has the cycle {' -> '.join(error.args[1])}; remove one edge") from None
        # A module's name may hold no dot, and may not be one of its container's attributes.
        keys = [f"{place}_" + re.sub(r"\W", "_", name) for place, name in enumerate(self.names)]
        self.nodes = nn.ModuleDict(dict(zip(keys, nodes, strict=True)))
        self._keys = dict(zip(self.names, keys, strict=True))
        # Like any other node, one of a plate keeps the layer that was sized for it.
        for node in layered:
            node.conditional = self.node(self.plates[node.variable.name].layer).conditional
        if potentials:
            self.factors, self._has_potentials = nn.ModuleList(potentials), True
        for potential in potentials:
            self._check_potential(potential)
        # It follows `.to()`, and so knows the dtype and device of values. Tables take any dtype; other modules do not.
        weights = [weight for weight in self.parameters() if weight.is_floating_point()]
        narrowest = min(weights, key=lambda weight: weight.itemsize, default=torch.empty(0))
        self.register_buffer("empty", narrowest.new_empty(0), persistent=False)

    def _check(self, node: Node) -> None:
        name = node.variable.name
        for parent in node.parents:
            if parent not in self.variables:
                raise unknown(f"variable, so it cannot be a parent of {name!r}", parent, self.names)
        size_lazy_module(node, [self.variables[parent] for parent in node.parents])
        if isinstance(node.conditional, Table):
            self._check_shape(f"the table of {name!r}", node.conditional.logits, (*node.parents, name))

    def _check_potential(self, potential: Potential) -> None:
        size_lazy_module(potential, [self.variable(name) for name in potential.scope])
        if potential.module is None:
            self._check_shape(potential.title, potential.logits, potential.scope)
        above = set(potential.scope)
        for name in self.order[::-1]:
            if name in above:
                above.update(self._parents[name])
                if isinstance(self.variables[name], Normal) and name not in self.inputs:
                    raise ValueError(
                        f"{potential.title} depends on the continuous {name!r}, so its weights cannot be added up; "
                        f"make {name!r} an input, or give it states"
                    )

    def _check_shape(self, title: str, table: Tensor, family: Sequence[str]) -> None:
        if list(table.shape) != (shape := [len(self.states(member)) for member in family]):
            raise ValueError(
                f"{title} has the shape {list(table.shape)}, but the states of {', '.join(family)} need {shape}"
            )

    @property
    def potentials(self) -> tuple[Potential, ...]:
        return tuple(cast(Iterable[Potential], self.factors)) if self._has_potentials else ()

    def require_directed(self, user: str) -> None:
        if self.potentials:
            raise ValueError(
                f"{user} needs a directed network, and this one has potentials. ExactInference and "
                "BeliefPropagationInference take those"
            )

    def members(self, names: Iterable[str]) -> tuple[str, ...]:
        """The names, with that of a plate replaced by its members'."""
        names, plates = tuple(names), self.plates
        if not set(names).difference(self.variables) and not (plates and set(names).intersection(plates)):
            return names
        listed = (plates[name].names if name in plates else [self.variable(name).name] for name in names)
        return tuple(itertools.chain.from_iterable(listed))

    def variable(self, name: str) -> Variable:
        """The variable of that name. An unknown one raises an error that offers the nearest names."""
        if name not in self.variables:
            raise unknown("variable of this network", name, self.names)
        return self.variables[name]

    def node(self, name: str) -> Node:
        """The node that gives the variable its distribution."""
        return cast(Node, self.nodes[self._keys[self.variable(name).name]])

    def parents(self, name: str) -> tuple[str, ...]:
        """The names of the variables that it depends on directly."""
        return self._parents[name if name in self._parents else self.variable(name).name]

    def states(self, name: str) -> tuple[str, ...]:
        """The names of a discrete variable's states, in the order of its probabilities."""
        variable = self.variable(name)
        if not isinstance(variable, Discrete):
            raise ValueError(f"this needs a variable with states, but {name!r} is {type(variable).__name__}")
        return tuple(variable.states)

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return graph_dot(*self._picture())

    def to_svg(self) -> str:
        """A drawing of the graph, which notebooks show by themselves."""
        return graph_svg(*self._picture(self.order))

    _repr_svg_ = to_svg

    def _picture(self, order: Sequence[str] = ()) -> tuple[dict[str, Variable], Parents, list[tuple[str, ...]]]:
        variables = {name: self.variables[name] for name in order or self.names}
        return variables, self._parents, [potential.scope for potential in self.potentials]

    def recipe(self) -> Recipe:
        """What `rebuild` needs. A plate's members and their stack are left out, as they follow from its layer."""
        nodes = {name: self.node(name) for name in self.names}
        for plate in self.plates.values():
            if layer := nodes.get(plate.layer):
                nodes[plate.layer] = Node(plate, layer.parents, layer.conditional)
                nodes = {name: node for name, node in nodes.items() if name != plate.name and name not in plate.names}
            else:
                nodes[plate.name] = Node(plate)
        return network_recipe(self, nodes.values(), self.potentials, self.empty.dtype)

    def get_extra_state(self) -> list[dict[str, Any]]:
        return [*self._structure(), self.recipe()]

    def _structure(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "kind": type(variable).__name__,
                "states": list(variable.states) if isinstance(variable, Discrete) else None,
                "parents": list(self._parents[name]),
            }
            for name, variable in self.variables.items()
        ] + [{"kind": Potential.__name__, "scope": list(potential.scope)} for potential in self.potentials]

    def set_extra_state(self, state: list[dict[str, Any]]) -> None:
        # Weights of the right shape for states in another order would load, and then answer for the wrong state.
        structure = [entry for entry in state if entry.get("kind") != RECIPE]
        for saved, own in itertools.zip_longest(structure, self._structure()):
            if saved != own:
                raise ValueError(
                    f"the weights belong to another network: it has {saved or 'nothing'} where this one has "
                    f"{own or 'nothing'}. Build the network as it was saved"
                )
