"""The deep concept reasoner (Barbiero et al., 2023)."""

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Conditional
from fuseline.concepts.evidence import Values
from fuseline.concepts.models.base import ConceptModel, Variables, as_variables, names_of, perceptron, plate_names
from fuseline.concepts.models.embedding import embedded_concepts
from fuseline.concepts.models.rules import (
    ABSENT,
    IRRELEVANT,
    PRESENT,
    Rule,
    binary_variables,
    log_truth,
    presence,
    read_rules,
)
from fuseline.concepts.nodes import Node
from fuseline.concepts.variables import Embedding


class DeepConceptReasoner(ConceptModel):
    """DCR: for each row and task, the concepts' embeddings write a rule, which is evaluated on their probabilities.

    Concepts and tasks are binary, and the logic is Gödel's. Concepts compete to be relevant; a lower `temperature`
    gives shorter rules.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        *,
        size: int = 16,
        temperature: float = 100.0,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.25,
    ) -> None:
        listed = as_variables(concepts), as_variables(tasks)
        premises, targets = map(binary_variables, listed)
        nodes, mixtures = embedded_concepts(premises, features, size)
        for task in targets:
            rule = Embedding(f"{task.name} rule", 2 * len(premises))
            nodes += [
                Node(rule, names_of(mixtures), RuleWriter(size, temperature)),
                Node(task, names_of([rule, *premises]), FuzzyRule()),
            ]
        nodes += plate_names(*listed)
        super().__init__(
            backbone, features, nodes, names_of(targets), concept_weight=concept_weight, teacher_forcing=teacher_forcing
        )

    @torch.no_grad()
    def rules(self, x: Tensor, do: Values | None = None) -> dict[str, list[Rule]]:
        """For each task, the rule of each row, rounded to whole roles. A row where the task fails breaks its rule."""
        written = self._compute([f"{task} rule" for task in self.tasks], x, do)
        found = {}
        for task, rule in zip(self.tasks, written.values(), strict=True):
            polarity, relevance = rule.chunk(2, 1)
            roles = torch.where(relevance > 0.5, torch.where(polarity > 0.5, PRESENT, ABSENT), IRRELEVANT)
            found[task] = read_rules(task, self.concepts, roles)
        return found


class RuleWriter(Conditional):
    """Gives each concept a polarity and a relevance, all polarities first."""

    def __init__(self, size: int, temperature: float) -> None:
        super().__init__()
        self.polarity, self.relevance = perceptron(size, size, 1), perceptron(size, size, 1)
        self.temperature = temperature

    def forward(self, *mixtures: Tensor) -> Tensor:
        embeddings = torch.stack(mixtures, 1)
        shares = self.relevance(embeddings).log_softmax(1)
        relevance = shares - self.temperature * shares.mean(1, keepdim=True)
        return torch.cat([self.polarity(embeddings), relevance], 1).sigmoid()


class FuzzyRule(Conditional):
    def forward(self, rule: Tensor, *concepts: Tensor) -> Tensor:
        polarity, relevance = rule.chunk(2, 1)
        holds = presence(concepts)
        agrees = torch.minimum(torch.maximum(1 - polarity, holds), torch.maximum(polarity, 1 - holds))
        return log_truth(torch.maximum(agrees, 1 - relevance).amin(1))
