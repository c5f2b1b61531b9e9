"""Models whose concepts depend on each other along a graph that the user gives."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Conditional
from fuseline.concepts.models.base import (
    FEATURES,
    ConceptModel,
    Variables,
    as_variables,
    feature_layer,
    linear_node,
    names_of,
    perceptron,
    plate_names,
)
from fuseline.concepts.names import as_names, require_order, unknown
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import members_of
from fuseline.concepts.variables import Discrete, Embedding, Variable

Parents = Mapping[str, str | Iterable[str]]


class GraphBottleneck(ConceptModel):
    """A variable is linear in its `parents`, or in the features if it has none. `hidden` adds a layer to the former.

    A correction reaches the concepts downstream of it.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        parents: Parents,
        *,
        hidden: int = 0,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.0,
    ) -> None:
        targets = as_variables(tasks)
        nodes = [
            linear_node(variable, causes, hidden) if causes else linear_node(variable, [Embedding(FEATURES, features)])
            for variable, causes in _families(as_variables(concepts) + targets, parents)
        ]
        super().__init__(
            backbone, features, nodes, names_of(targets), concept_weight=concept_weight, teacher_forcing=teacher_forcing
        )


class CausalBottleneck(ConceptModel):
    """C2BM (De Felice et al., 2025): a variable is linear in its `parents`, with weights that depend on the input.

    Each variable has an embedding of `size` numbers. It predicts a root directly, and any other variable's weights.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        parents: Parents,
        *,
        size: int = 16,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.25,
    ) -> None:
        listed, targets = as_variables(concepts), as_variables(tasks)
        nodes, families = plate_names(listed, targets), _families(listed + targets, parents)
        for variable, causes in ((each, members_of(above)) for own, above in families for each in members_of([own])):
            context = feature_layer(f"{variable.name} context", features, size)
            if causes:
                node = Node(variable, names_of([context.variable, *causes]), VaryingLinear(variable, causes, size))
            else:
                node = linear_node(variable, [context.variable])
            nodes += [context, node]
        super().__init__(
            backbone, features, nodes, names_of(targets), concept_weight=concept_weight, teacher_forcing=teacher_forcing
        )


class VaryingLinear(Conditional):
    def __init__(self, variable: Variable, causes: Sequence[Variable], size: int) -> None:
        super().__init__()
        self.variable = variable
        columns = sum(len(cause.states) if isinstance(cause, Discrete) else cause.width for cause in causes)
        self.weights = perceptron(size, size, variable.outputs * columns)

    def forward(self, context: Tensor, *causes: Tensor) -> Tensor:
        weights = self.weights(context).unflatten(1, (self.variable.outputs, -1))
        return self.variable.decode((weights * torch.cat(causes, 1).unsqueeze(1)).sum(-1))


def _families(variables: Sequence[Variable], parents: Parents) -> list[tuple[Variable, list[Variable]]]:
    by_name = {variable.name: variable for variable in (*variables, *members_of(variables))}
    listed = {child: as_names(names) for child, names in parents.items()}
    for child, names in listed.items():
        require_order(parents[child], f"the parents of {child!r}")
        if child in by_name and by_name[child] not in variables:
            raise ValueError(f"{child!r} has the parents of its plate; give them under the plate's name")
        for name in (child, *names):
            if name not in by_name:
                raise unknown("concept or task of this model", name, by_name)
    return [(variable, [by_name[name] for name in listed.get(variable.name, ())]) for variable in variables]
