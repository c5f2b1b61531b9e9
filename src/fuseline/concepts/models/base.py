"""What all concept models have in common."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fuseline.concepts.answer import Answer
from fuseline.concepts.engines.forward import require_chance, run_forward
from fuseline.concepts.evidence import Values
from fuseline.concepts.names import as_names, listing, require_order
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import Plate
from fuseline.concepts.question import Question
from fuseline.concepts.recipes import remembering_arguments
from fuseline.concepts.variables import Binary, Embedding, Variable

INPUT, FEATURES = "input", "features"

Variables = str | Variable | Iterable[str | Variable]
"""A bare name stands for a binary variable."""


class ConceptModel(nn.Module):
    """A network in which a backbone turns the variable "input" into "features", and nodes predict from those.

    `features` is how many numbers the backbone gives for a row. In training mode, `loss` lets a concept's children see
    its label with the probability `teacher_forcing`. Any engine can be built on `model.network`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = remembering_arguments(cls.__init__)  # type: ignore[method-assign]

    @remembering_arguments
    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        nodes: Iterable[Node],
        tasks: str | Iterable[str],
        *,
        concept_weight: float = 1.0,
        teacher_forcing: float = 0.0,
    ) -> None:
        super().__init__()
        require_chance(teacher_forcing)
        self.network = Network([Node(Embedding(INPUT)), Node(Embedding(FEATURES, features), INPUT, backbone), *nodes])
        self.tasks = self.network.members(as_names(tasks))
        self.concepts = tuple(
            name
            for name, variable in self.network.variables.items()
            if name not in self.tasks and not isinstance(variable, Embedding)
        )
        if not self.tasks or not self.concepts:
            raise ValueError(f"a concept model needs concepts and tasks, but has {self.concepts} and {self.tasks}")
        self.concept_weight, self.teacher_forcing = concept_weight, teacher_forcing

    @property
    def backbone(self) -> nn.Module:
        """The module that `fuseline.compile` speeds up."""
        return self.network.node(FEATURES).get_submodule("conditional")

    def forward(
        self,
        x: Tensor | None,
        do: Values | None = None,
        *,
        labels: Values | None = None,
        weights: Mapping[str, float] | None = None,
        batch_axes: int = 1,
    ) -> Answer:
        """Every concept and task, and with `labels` also `answer.loss`.

        With `do={"features": ...}` the backbone does not run, and `x` may be None.
        """
        names = self.concepts + self.tasks
        question = Question(self.network, names, {INPUT: x}, do, labels, batch_axes=batch_axes, whole_plates=True)
        if labels is not None and not question.labels:
            raise ValueError(f"the loss needs labels for some of {listing(names)}")
        answer, values, log_likelihoods = run_forward(question, self.teacher_forcing if self.training else 0.0)
        if labels is not None:
            factors = self._factors(weights) if weights else {}
            loss: Any = self._penalty(question, values)
            for name, rows in log_likelihoods.items():
                loss = loss - self._weighted(rows, question.network.members([name]), factors)
            answer.loss = loss
        return answer

    def loss(
        self, x: Tensor, labels: Values, *, weights: Mapping[str, float] | None = None, batch_axes: int = 1
    ) -> Tensor:
        """The tasks' mean negative log-likelihood, plus `concept_weight` times the concepts'.

        Labels take the forms of `do`. One that is missing, for a variable or in some rows, adds nothing. `weights`
        multiply the terms of the variables that they name, as those of `depth_weights` do.
        """
        # A subclass may have a `forward` without these options.
        options = {"weights": weights, "batch_axes": batch_axes} if weights or batch_axes != 1 else {}
        loss: Tensor = self(x, labels={} if labels is None else labels, **options).loss
        return loss

    def depth_weights(self, decay: float) -> dict[str, float]:
        """For each concept and task, `decay` to the power of the longest chain of others that leads to it."""
        if not 0 < decay < math.inf:
            raise ValueError(f"the decay is a number above zero, such as 0.5, not {decay!r}")
        network, counted, depths = self.network, {*self.concepts, *self.tasks}, dict[str, int]()
        for name in network.order:
            depths[name] = max((depths[parent] + (parent in counted) for parent in network.parents(name)), default=0)
        return {name: decay ** depths[name] for name in self.concepts + self.tasks}

    def _factors(self, weights: Mapping[str, float]) -> dict[str, float]:
        for name, weight in weights.items():
            if not 0 <= weight < math.inf:
                raise ValueError(f"the weight of {name!r} is a number from zero up, not {weight!r}")
        return {member: weight for name, weight in weights.items() for member in self.network.members([name])}

    def _weighted(self, rows: Tensor, names: tuple[str, ...], factors: Mapping[str, float]) -> Tensor:
        """The weighted sum of the variables' means."""
        if len(names) == 1 or (not factors and set(names).isdisjoint(self.tasks)):
            return rows.mean() * (len(names) * self._weight(names[0]) * factors.get(names[0], 1))
        return rows.mean(0) @ rows.new_tensor([self._weight(name) * factors.get(name, 1) for name in names])

    def _weight(self, name: str) -> float:
        return 1 / len(self.tasks) if name in self.tasks else self.concept_weight / len(self.concepts)

    def _penalty(self, question: Question, values: Mapping[str, Tensor]) -> Tensor | float:
        """What a model adds to the loss, given `Pass.values`."""
        return 0.0

    def _compute(self, names: Sequence[str], x: Tensor | None, do: Values | None = None) -> Answer:
        return run_forward(Question(self.network, names, {INPUT: x}, do, whole_plates=True)).answer

    def encode(self, x: Tensor) -> Tensor:
        """The features, with which `do` can spare the backbone in later calls."""
        return self._compute([FEATURES], x)[FEATURES]


def as_variables(variables: Variables) -> list[Variable]:
    if isinstance(variables, Mapping):
        raise TypeError("concepts and tasks go in a list, not a dict; give states as in Categorical(name, states)")
    require_order(variables, "concepts and tasks")
    listed = [variables] if isinstance(variables, str | Variable) else list(variables)
    for variable in listed:
        if not isinstance(variable, str | Variable) or (
            isinstance(variable, Embedding) and not isinstance(variable, Plate)
        ):
            raise TypeError(
                f"a concept or task is a name, a Plate or a variable other than an Embedding, not {variable!r}"
            )
    if not listed:
        raise ValueError("a concept model needs at least one concept and one task")
    return [Binary(variable) if isinstance(variable, str) else variable for variable in listed]


def names_of(variables: Iterable[Variable]) -> list[str]:
    return [variable.name for variable in variables]


def plate_names(*groups: list[Variable]) -> list[Node]:
    """Nodes that keep the names of plates, in a model that gives each member layers of its own."""
    return [Node(variable) for group in groups for variable in group if isinstance(variable, Plate)]


def linear_node(variable: Variable, parents: Sequence[Variable], hidden: int = 0) -> Node:
    """A node that is linear in its parents, or has one hidden layer."""
    inputs = sum(parent.width for parent in parents)
    if hidden:
        return Node(variable, names_of(parents), perceptron(inputs, hidden, variable.outputs))
    return Node(variable, names_of(parents), nn.Linear(inputs, variable.outputs))


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LeakyReLU(), nn.Linear(hidden, outputs))


def feature_layer(name: str, features: int, size: int) -> Node:
    """An embedding of the backbone's features."""
    return Node(Embedding(name, size), FEATURES, nn.Sequential(nn.Linear(features, size), nn.LeakyReLU()))
