"""A directed acyclic graph of variables, each with a conditional."""

import graphlib
import itertools
import re
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Conditional, Table
from fuseline.concepts.drawing import graph_dot, graph_svg
from fuseline.concepts.names import as_names, require_distinct, require_order, unknown
from fuseline.concepts.variables import Discrete, Embedding, Variable


class Node(nn.Module):
    """A variable, its parents' names, and the conditional that predicts it from them.

    The conditional is a `Table`, a `Conditional`, or any other module. Such a module receives one parent as it is, or
    several flattened and joined in this order, and returns `variable.outputs` numbers a row. A node without a
    conditional is an input, which every query that depends on it must give.
    """

    def __init__(
        self, variable: Variable, parents: str | Iterable[str] = (), conditional: nn.Module | None = None
    ) -> None:
        super().__init__()
        if not isinstance(variable, Variable):
            raise TypeError(f"a node starts with a variable, such as Binary('smoker'), not with {variable!r}")
        if not isinstance(conditional, nn.Module | None):
            raise TypeError(
                f"the conditional of {variable.name!r} is a {type(conditional).__name__}; give a Table or an nn.Module"
            )
        require_order(parents, f"the parents of {variable.name!r}")
        self.variable, self.parents, self.conditional = variable, as_names(parents), conditional
        require_distinct(self.parents, f"the parents of {variable.name!r}")
        if self.parents and conditional is None:
            raise ValueError(f"{variable.name!r} has parents, so it needs a conditional")
        if conditional is not None and variable.outputs < 1:
            raise ValueError(f"{variable} has nothing to predict; give it a size of at least 1")

    def forward(self, parents: list[Variable], values: list[Tensor]) -> Tensor:
        """The prediction from the parents' values, all of which have the same rows."""
        variable, conditional = self.variable, self.conditional
        assert conditional is not None
        if isinstance(conditional, Conditional):
            if isinstance(variable, Discrete):
                return self._checked(conditional(*values), len(variable.states), values).log_softmax(-1)
            return self._checked(conditional(*values), variable.outputs, values)
        inputs = [parent.encode(value) for parent, value in zip(parents, values, strict=True)]
        if len(inputs) > 1:
            inputs = [torch.cat([part.unsqueeze(-1).flatten(1) for part in inputs], 1)]
        return variable.decode(self._checked(conditional(*inputs), variable.outputs, values))

    def _checked(self, output: Tensor, size: int, values: list[Tensor]) -> Tensor:
        name, rows = self.variable.name, values[0].shape[0] if values else 1
        if not isinstance(output, Tensor):
            raise TypeError(f"the conditional of {name!r} returned a {type(output).__name__}, not a tensor")
        if output.numel() != rows * size or (values and output.shape[:1] != (rows,)):
            raise ValueError(
                f"the conditional of {name!r} returned the shape {list(output.shape)}, but {self.variable} takes "
                f"{size} numbers for each of {rows} rows"
            )
        return output.reshape(rows, size)

    def extra_repr(self) -> str:
        return f"{self.variable}, parents={self.parents}"


class Network(nn.Module):
    """A Bayesian network of nodes, given in any order.

    Its state dict holds the structure and the state names beside the weights, and loading checks them.
    """

    empty: Tensor

    def __init__(self, nodes: Iterable[Node]) -> None:
        super().__init__()
        nodes = list(nodes)
        if not nodes or not all(isinstance(node, Node) for node in nodes):
            raise TypeError("a network takes a list of at least one Node")
        self.names = tuple(node.variable.name for node in nodes)
        require_distinct(self.names, "the names of a network's variables")
        self.variables = {node.variable.name: node.variable for node in nodes}
        self.inputs = tuple(node.variable.name for node in nodes if node.conditional is None)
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
        # It follows `.to()`, and so knows the dtype and device of values. Tables take any dtype; other modules do not.
        weights = [weight for weight in self.parameters() if weight.is_floating_point()]
        narrowest = min(weights, key=lambda weight: weight.itemsize, default=torch.empty(0))
        self.register_buffer("empty", narrowest.new_empty(0), persistent=False)

    def _check(self, node: Node) -> None:
        name = node.variable.name
        for parent in node.parents:
            if parent not in self.variables:
                raise unknown(f"variable, so it cannot be a parent of {name!r}", parent, self.names)
        if isinstance(node.conditional, Table):
            family = (*node.parents, name)
            shape = [len(self.states(member)) for member in family]
            if list(node.conditional.logits.shape) != shape:
                raise ValueError(
                    f"the table of {name!r} has the shape {list(node.conditional.logits.shape)}, but the states of "
                    f"{', '.join(family)} need {shape}"
                )

    def variable(self, name: str) -> Variable:
        if name not in self.variables:
            raise unknown("variable of this network", name, self.names)
        return self.variables[name]

    def node(self, name: str) -> Node:
        return cast(Node, self.nodes[self._keys[self.variable(name).name]])

    def parents(self, name: str) -> tuple[str, ...]:
        return self._parents[self.variable(name).name]

    def states(self, name: str) -> tuple[str, ...]:
        variable = self.variable(name)
        if not isinstance(variable, Discrete):
            raise ValueError(f"this needs a variable with states, but {name!r} is {type(variable).__name__}")
        return tuple(variable.states)

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return graph_dot(self.variables, self._parents)

    def to_svg(self) -> str:
        """A drawing of the graph, which notebooks show by themselves."""
        return graph_svg({name: self.variables[name] for name in self.order}, self._parents)

    _repr_svg_ = to_svg

    def get_extra_state(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "kind": type(variable).__name__,
                "states": list(variable.states) if isinstance(variable, Discrete) else None,
                "parents": list(self._parents[name]),
            }
            for name, variable in self.variables.items()
        ]

    def set_extra_state(self, state: list[dict[str, Any]]) -> None:
        # Weights of the right shape for states in another order would load, and then answer for the wrong state.
        for saved, own in itertools.zip_longest(state, self.get_extra_state()):
            if saved != own:
                raise ValueError(
                    f"the weights belong to another network: it has {saved or 'nothing'} where this one has "
                    f"{own or 'nothing'}. Build the network as it was saved"
                )
