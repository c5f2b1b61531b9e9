"""The concept-based memory reasoner (Debot et al., 2024)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.concepts.conditionals import Conditional
from fuseline.concepts.models.base import (
    FEATURES,
    ConceptModel,
    Variables,
    as_variables,
    linear_node,
    names_of,
    perceptron,
    plate_names,
)
from fuseline.concepts.models.rules import Rule, binary_variables, log_truth, presence, read_rules
from fuseline.concepts.nodes import Node
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Embedding


class ConceptMemoryReasoner(ConceptModel):
    """CMR: each task has a memory of `rules` rules, of which the input picks one to evaluate on the concepts.

    Concepts and tasks are binary. In evaluation mode the rules are exactly those that `rules()` lists, so a task is
    never predicted for any other reason. `prototype_weight` makes rules resemble the positive cases that they serve.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        tasks: Variables,
        *,
        rules: int = 8,
        size: int = 64,
        prototype_weight: float = 1.0,
        concept_weight: float = 1.0,
        teacher_forcing: float = 1.0,
    ) -> None:
        listed = as_variables(concepts), as_variables(tasks)
        premises, targets = map(binary_variables, listed)
        nodes = [linear_node(concept, [Embedding(FEATURES, features)]) for concept in premises]
        for task in targets:
            choice = Embedding(f"{task.name} choice", rules)
            selector = nn.Sequential(perceptron(features, size, rules), nn.Softmax(-1))
            memory = Memory(rules, len(premises), size)
            nodes += [Node(choice, FEATURES, selector), Node(task, names_of([choice, *premises]), memory)]
        nodes += plate_names(*listed)
        super().__init__(
            backbone, features, nodes, names_of(targets), concept_weight=concept_weight, teacher_forcing=teacher_forcing
        )
        self.prototype_weight = prototype_weight

    def _memory(self, task: str) -> "Memory":
        memory = self.network.node(task).conditional
        assert isinstance(memory, Memory)
        return memory

    @torch.no_grad()
    def rules(self, x: Tensor | None = None) -> dict[str, list[Rule]]:
        """For each task, its whole memory; or, given an input, the rule that each row relies on most."""
        found = {task: read_rules(task, self.concepts, self._memory(task).roles().argmax(-1)) for task in self.tasks}
        if x is None:
            return found
        choices = self._compute([f"{task} choice" for task in self.tasks], x)
        return {task: [found[task][i] for i in choices[f"{task} choice"].argmax(-1).tolist()] for task in self.tasks}

    def _penalty(self, question: Question, values: Mapping[str, Tensor]) -> Tensor | float:
        """A rule counts for a positive case only as far as it resembles that case."""
        cases = presence([values[name][0].expand(question.rows, -1) for name in self.concepts]).detach()
        penalty: Tensor | float = 0.0
        for task, label in question.labels.items():
            if task in self.tasks:
                unlike = self._memory(task).unlikeness(values[f"{task} choice"][0], cases, self.prototype_weight)
                penalty = penalty + self._weight(task) * (label.present * label.value[:, 1] * unlike).mean()
        return penalty


class Memory(Conditional):
    def __init__(self, rules: int, concepts: int, size: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(torch.randn(rules, size))
        self.decoder = perceptron(size, size, 3 * concepts)

    def roles(self) -> Tensor:
        """The weights of each concept's three roles in each rule, which are whole in evaluation mode."""
        logits: Tensor = self.decoder(self.codes).unflatten(1, (-1, 3))
        return logits.softmax(-1) if self.training else functional.one_hot(logits.argmax(-1), 3).to(logits)

    def forward(self, choice: Tensor, *concepts: Tensor) -> Tensor:
        return log_truth((choice * self._agreement(presence(concepts), irrelevant_counts=1).prod(-1)).sum(-1))

    def unlikeness(self, choice: Tensor, holds: Tensor, weight: float) -> Tensor:
        """How much a positive row's log-likelihood falls when each rule is weighed by its resemblance to the row."""
        tiny = torch.finfo(choice.dtype).tiny
        served = (choice + tiny).log() + (self._agreement(holds, irrelevant_counts=1) + tiny).log().sum(-1)
        resemblance = (self._agreement(holds, irrelevant_counts=0.5) + tiny).log().sum(-1)
        return -(served.log_softmax(-1) + weight * resemblance).logsumexp(-1)

    def _agreement(self, holds: Tensor, irrelevant_counts: float) -> Tensor:
        """Of each concept with its role, as [rows, rules, concepts]."""
        present, absent, irrelevant = self.roles().unbind(-1)
        return irrelevant_counts * irrelevant + present * holds.unsqueeze(1) + absent * (1 - holds.unsqueeze(1))
