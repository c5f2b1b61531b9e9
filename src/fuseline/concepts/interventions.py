"""Corrects a model's concepts one at a time, within a budget."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from fuseline.concepts.answer import Answer
from fuseline.concepts.evidence import Value
from fuseline.concepts.frames import Frame
from fuseline.concepts.members import member_values
from fuseline.concepts.models.base import FEATURES, ConceptModel
from fuseline.concepts.modes import evaluating
from fuseline.concepts.names import unknown
from fuseline.concepts.plates import Plate
from fuseline.concepts.policies import Policy, as_policy
from fuseline.concepts.question import Question

Corrections = Mapping[str, Value | Distribution]


@dataclass(frozen=True)
class Intervention:
    """The outcome of correcting some concepts."""

    answer: Answer
    corrected: list[list[str]]
    """For each row, the concepts that were corrected, in the order in which they were chosen."""
    do: dict[str, Tensor]
    """The corrections, with NaN in the rows that were left alone. The model and any engine take them."""


@torch.no_grad()
def intervene(
    model: ConceptModel, x: Tensor, values: Corrections | Frame, *, budget: int, policy: str | Policy = "uncertainty"
) -> Intervention:
    """Sets exactly `budget` concepts in each row, or all that have a value there if those are fewer.

    A value is a label for each row, one state or probability for all rows, or a `torch.distributions.Distribution` to
    draw from. Values for tasks are left out. The policy is "random", "uncertainty", "gradient", "information" or a
    function, and chooses anew after each correction. The model runs in evaluation mode.
    """
    values = concept_values(model, values, "values")
    with evaluating(model):
        steps = corrections(model, model.encode(x), values, policy)
        count = len(candidates(model, values))
        if not isinstance(budget, int) or not 0 <= budget <= count:
            raise ValueError(f"the budget is a whole number of concepts from 0 to {count}, not {budget!r}")
        return next(itertools.islice(steps, budget, None))


def concept_values(model: ConceptModel, values: Corrections | Frame, argument: str) -> dict[str, Value]:
    """By the names of the model's concepts and tasks."""
    variables = {
        name: variable
        for name, variable in model.network.variables.items()
        if name not in model.network.embeddings or isinstance(variable, Plate)
    }
    for name in values if isinstance(values, Mapping) else ():
        if name not in variables:
            raise unknown("concept of this model", name, model.concepts)
    return member_values(values, variables, argument)


def candidates(model: ConceptModel, values: Corrections) -> list[str]:
    return [name for name in model.concepts if values.get(name) is not None]


def corrections(
    model: ConceptModel, features: Tensor, values: Corrections, policy: str | Policy
) -> Iterator[Intervention]:
    """The state of affairs after none, one, two and in the end all of the corrections."""
    rank, names, rows = as_policy(policy), candidates(model, values), len(features)
    drawn = {name: _draw(values[name], rows) for name in names}
    question = Question(model.network, [], do={FEATURES: features, **drawn})
    if question.rows != rows:
        raise ValueError(f"the input has {rows} rows but the values have {question.rows}")
    pending = torch.zeros(rows, len(names), dtype=torch.bool, device=features.device)
    for column, name in enumerate(names):
        pending[:, column] = question.do[name].present
    done, corrected = torch.zeros_like(pending), [list[str]() for _ in range(rows)]
    for step in range(len(names) + 1):
        do = {
            name: torch.where(done[:, [column]], question.do[name].value, math.nan) for column, name in enumerate(names)
        }
        state = {FEATURES: features, **do}
        yield Intervention(model(None, state), [list(row) for row in corrected], do)
        if step == len(names):
            return
        scores = rank(model, state, names)
        if scores.shape != pending.shape or scores.isnan().any():
            raise ValueError(f"a policy returns scores of shape {list(pending.shape)} without NaN, not {scores}")
        # Even a score of minus infinity must beat a concept that cannot be corrected.
        best = scores.double().nan_to_num().masked_fill(~pending, -math.inf).argmax(1, keepdim=True)
        chosen = torch.zeros_like(pending).scatter(1, best, True) & pending
        done, pending = done | chosen, pending & ~chosen
        for row, column in chosen.nonzero().tolist():
            corrected[row].append(names[column])


def _draw(value: Value | Distribution, rows: int) -> Value:
    if not isinstance(value, Distribution):
        return value
    drawn: Tensor = value.expand(torch.Size([rows])).sample()
    return drawn
