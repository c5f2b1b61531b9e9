"""The engine that concept models train and predict with."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.engines.base import BaseInference, require_network, require_possible
from fuseline.concepts.engines.sweep import masked_log_density, mean, require_downstream, sweep
from fuseline.concepts.evidence import Values
from fuseline.concepts.network import Network
from fuseline.concepts.plates import ByMember, Plate
from fuseline.concepts.question import Names, Question
from fuseline.concepts.variables import Discrete, Variable


class ForwardInference(BaseInference):
    """Passes probabilities and means from parents to children, as the layers of a neural network would.

    That gives f(E[parents]), which is the marginal E[f(parents)] only for tables with independent parents. Evidence is
    refused unless the seen variable's parents are certain.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(require_network(network))

    def query(
        self,
        variables: Names = None,
        evidence: Values | None = None,
        do: Values | None = None,
        *,
        labels: Values | None = None,
        teacher_forcing: float = 1.0,
        batch_axes: int = 1,
    ) -> Answer:
        """With `labels`, the answer also holds their `log_likelihoods`.

        Children then see a label in place of the prediction with the probability `teacher_forcing`, drawn for each row
        and variable. The answer still holds the predictions.
        """
        question = Question(self.network, variables, evidence, do, labels, batch_axes=batch_axes, whole_plates=True)
        return run_forward(question, teacher_forcing).answer


class Pass(NamedTuple):
    """Beside the answer, tensors have rows first, and a plate that stayed whole has one for all its members."""

    answer: Answer
    values: dict[str, Tensor]
    """What each variable passed on to its children, with an axis of one before the rows."""
    log_likelihoods: dict[str, Tensor]


def run_forward(question: Question, teacher_forcing: float = 0.0) -> Pass:
    require_chance(teacher_forcing)
    require_downstream(question, "ForwardInference")
    for name in question.labels:
        if name in question.evidence or name in question.do or not question.is_random(name):
            raise ValueError(f"{name!r} is seen, set or an embedding, so there is no prediction of it to label")
    predicted: dict[str, Tensor] = {}
    normals: dict[str, Tensor] = {}
    log_likelihoods: dict[str, Tensor] = {}

    def choose(variable: Variable, prediction: Tensor) -> Tensor:
        name, kind = variable.name, variable.kind if isinstance(variable, Plate) else variable
        value, label = mean(kind, prediction), question.labels.get(name)
        if not isinstance(kind, Discrete):
            normals[name] = prediction[0].expand(question.rows, *prediction.shape[2:])
        if label is None:
            return value
        rows = prediction.squeeze(0)
        rows = rows if rows.shape[0] == question.rows else rows.expand(question.rows, *rows.shape[1:])
        is_discrete = isinstance(kind, Discrete)
        log_likelihood = (
            label.expected(rows) if is_discrete else masked_log_density(kind, rows, label.value, label.present)
        )
        predicted[name], log_likelihoods[name] = value, log_likelihood
        if teacher_forcing in (0, 1):
            return label.over(value) if teacher_forcing else value
        forced = torch.rand(*log_likelihood.shape, 1, device=value.device) < teacher_forcing
        return torch.where(forced, label.over(value), value)

    values, log_weight = sweep(question, choose, {})
    require_possible(question, log_weight[0])
    asked = set(question.variables)
    shown = [name for name in values if name in question.whole or name in asked]
    means = {name: question.expand(name, predicted.get(name, values[name]).squeeze(0)) for name in shown}
    answer = question.answer(
        _by_member(question, means, question.variables),
        log_weight[0].expand(question.rows),
        log_likelihoods=_by_member(question, log_likelihoods),
        predictions=_by_member(question, normals),
    )
    return Pass(answer, values, log_likelihoods)


def _by_member(question: Question, tensors: dict[str, Tensor], names: tuple[str, ...] | None = None) -> Any:
    names = question.network.members(tensors) if names is None else names
    if not any(name in tensors for name in question.whole):
        return {name: tensors[name] for name in names}
    return ByMember(question.unfold(tensors), question.whole.values(), names, len(question.batch_shape))


def require_chance(teacher_forcing: float) -> None:
    if not 0 <= teacher_forcing <= 1:
        raise ValueError(f"the chance that a label replaces a prediction is from 0 to 1, not {teacher_forcing!r}")
