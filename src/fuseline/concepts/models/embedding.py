"""The concept embedding model (Espinosa Zarlenga et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Conditional
from fuseline.concepts.models.base import ConceptModel, Variables, as_variables, feature_layer, linear_node, names_of
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Discrete, Embedding, Variable


class ConceptEmbeddingModel(ConceptModel):
    """Each state of each concept has a vector of `size` numbers, and tasks are linear in their mixtures.

    A concept's probabilities weigh its vectors, so a correction swaps one vector for another. `teacher_forcing` is the
    rate of the random interventions that teach the tasks to heed corrections.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        *,
        size: int = 16,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.25,
    ) -> None:
        nodes, mixtures = embedded_concepts(as_variables(concepts), features, size)
        targets = as_variables(tasks)
        super().__init__(
            backbone,
            features,
            nodes + [linear_node(task, mixtures) for task in targets],
            names_of(targets),
            concept_weight=concept_weight,
            teacher_forcing=teacher_forcing,
        )


class Mixture(Conditional):
    def forward(self, probabilities: Tensor, vectors: Tensor) -> Tensor:
        """A plate's probabilities have an axis for its members."""
        return (probabilities.unsqueeze(-1) * torch.unflatten(vectors, 1, (*probabilities.shape[1:], -1))).sum(-2)


def embedded_concepts(concepts: Sequence[Variable], features: int, size: int) -> tuple[list[Node], list[Embedding]]:
    """The nodes from the features to the concepts' mixtures, and those mixtures."""
    nodes, mixtures = [], []
    # Concepts of one kind share the layer that scores their vectors.
    scorers: dict[tuple[int, int], nn.Module] = {}
    for concept in concepts:
        kind, count = (concept.kind, len(concept.members)) if isinstance(concept, Plate) else (concept, 1)
        if not isinstance(kind, Discrete):
            raise TypeError(f"{kind.name!r} has no states to embed; make it Ordinal, or use ConceptBottleneck")
        shape = len(kind.states) * size, kind.outputs
        vectors = feature_layer(f"{concept.name} vectors", features, count * shape[0])
        if shape not in scorers:
            scorers[shape] = nn.Linear(*shape)
        scorer = (
            scorers[shape] if kind is concept else nn.Sequential(nn.Unflatten(1, (count, shape[0])), scorers[shape])
        )
        mixtures.append(Embedding(f"{concept.name} mixture", count * size))
        nodes += [
            vectors,
            Node(concept, vectors.variable.name, scorer),
            Node(mixtures[-1], [concept.name, vectors.variable.name], Mixture()),
        ]
    return nodes, mixtures
