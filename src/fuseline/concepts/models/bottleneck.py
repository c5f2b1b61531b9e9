"""Concept bottleneck models (Koh et al., 2020), and the hybrid ones of Mahinpei et al. (2021)."""

from torch import nn

from fuseline.concepts.models.base import (
    FEATURES,
    ConceptModel,
    Variables,
    as_variables,
    feature_layer,
    linear_node,
    names_of,
)
from fuseline.concepts.variables import Embedding


class ConceptBottleneck(ConceptModel):
    """Concepts are linear in the features, and tasks read the concepts alone.

    Training is joint by default. `teacher_forcing=1` makes it independent: tasks learn from the true concepts.
    `residual` unsupervised units beside the concepts make a hybrid model, which fits better and heeds corrections
    less. `hidden` gives each task a hidden layer.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        *,
        residual: int = 0,
        hidden: int = 0,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.0,
    ) -> None:
        bottleneck = [linear_node(concept, [Embedding(FEATURES, features)]) for concept in as_variables(concepts)]
        if residual:
            bottleneck.append(feature_layer("residual", features, residual))
        targets = as_variables(tasks)
        heads = [linear_node(task, [node.variable for node in bottleneck], hidden) for task in targets]
        super().__init__(
            backbone,
            features,
            bottleneck + heads,
            names_of(targets),
            concept_weight=concept_weight,
            teacher_forcing=teacher_forcing,
        )
