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
    """What each variable passed on to its children."""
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
        if isinstance(kind, Discrete):
            counted = label.present.unsqueeze(-1) & (label.value > 0)
            log_likelihood = (label.value * torch.where(counted, prediction, 0)).sum(-1)
        else:
            log_likelihood = masked_log_density(kind, prediction, label.value, label.present)
        shape = question.rows, *log_likelihood.shape[2:]
        predicted[name], log_likelihoods[name] = value, log_likelihood[0].expand(shape)
        if teacher_forcing in (0, 1):
            return label.over(value) if teacher_forcing else value
        forced = torch.rand(*shape, 1, device=value.device) < teacher_forcing
        return torch.where(forced, label.over(value), value)

    values, log_weight = sweep(question, choose, {})
    require_possible(question, log_weight[0])
    shown = [name for name in (*question.variables, *question.whole) if name in values]
    means = {name: question.expand(name, predicted.get(name, values[name]).squeeze(0)) for name in shown}
    answer = question.answer(
        _by_member(question, means, question.variables),
        log_weight[0].expand(question.rows),
        log_likelihoods=_by_member(question, log_likelihoods),
        predictions=_by_member(question, normals),
    )
    return Pass(answer, {name: value[0] for name, value in values.items()}, log_likelihoods)


def _by_member(question: Question, tensors: dict[str, Tensor], names: tuple[str, ...] | None = None) -> Any:
    names = question.network.members(tensors) if names is None else names
    if question.whole.keys().isdisjoint(tensors):
        return {name: tensors[name] for name in names}
    return ByMember(question.unfold(tensors), question.whole.values(), names, len(question.batch_shape))


def require_chance(teacher_forcing: float) -> None:
    if not 0 <= teacher_forcing <= 1:
        raise ValueError(f"the chance that a label replaces a prediction is from 0 to 1, not {teacher_forcing!r}")
