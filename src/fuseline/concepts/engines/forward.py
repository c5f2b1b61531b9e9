"""The engine that concept models train and predict with."""

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.engines.base import BaseInference, require_possible
from fuseline.concepts.engines.sweep import masked_log_density, mean, require_downstream, sweep
from fuseline.concepts.evidence import Values
from fuseline.concepts.question import Names, Question
from fuseline.concepts.variables import Discrete, Embedding, Variable


class ForwardInference(BaseInference):
    """Passes probabilities and means from parents to children, as the layers of a neural network would.

    That gives f(E[parents]), which is the marginal E[f(parents)] only for tables with independent parents. Evidence is
    refused unless the seen variable's parents are certain.
    """

    def query(
        self,
        variables: Names = None,
        evidence: Values | None = None,
        do: Values | None = None,
        *,
        labels: Values | None = None,
        teacher_forcing: float = 1.0,
    ) -> Answer:
        """With `labels`, the answer also holds their `log_likelihoods`.

        Children then see a label in place of the prediction with the probability `teacher_forcing`, drawn for each row
        and variable. The answer still holds the predictions.
        """
        return run_forward(Question(self.network, variables, evidence, do, labels), teacher_forcing)[0]


def run_forward(question: Question, teacher_forcing: float = 0.0) -> tuple[Answer, dict[str, Tensor]]:
    """The answer, and the value that each variable passed on to its children."""
    require_chance(teacher_forcing)
    require_downstream(question, "ForwardInference")
    for name in question.labels:
        if name in question.evidence or name in question.do or isinstance(question.network.variables[name], Embedding):
            raise ValueError(f"{name!r} is seen, set or an embedding, so there is no prediction of it to label")
    predicted: dict[str, Tensor] = {}
    log_likelihoods: dict[str, Tensor] = {}

    def choose(variable: Variable, prediction: Tensor) -> Tensor:
        value, label = mean(variable, prediction), question.labels.get(variable.name)
        if label is None:
            return value
        if isinstance(variable, Discrete):
            counted = label.present.unsqueeze(-1) & (label.value > 0)
            log_likelihood = (label.value * torch.where(counted, prediction, 0)).sum(-1)
        else:
            log_likelihood = masked_log_density(prediction, label.value, label.present)
        predicted[variable.name], log_likelihoods[variable.name] = value, log_likelihood[0].expand(question.rows)
        if teacher_forcing in (0, 1):
            return label.over(value) if teacher_forcing else value
        forced = torch.rand(question.rows, 1, device=value.device) < teacher_forcing
        return torch.where(forced, label.over(value), value)

    values, log_weight = sweep(question, choose, {})
    require_possible(question, log_weight[0])
    marginals = {name: question.expand(name, predicted.get(name, values[name])[0]) for name in question.variables}
    log_evidence = log_weight[0].expand(question.rows)
    answer = Answer(marginals, question.network.variables, log_evidence, log_likelihoods=log_likelihoods)
    return answer, {name: value[0] for name, value in values.items()}


def require_chance(teacher_forcing: float) -> None:
    if not 0 <= teacher_forcing <= 1:
        raise ValueError(f"the chance that a label replaces a prediction is from 0 to 1, not {teacher_forcing!r}")
