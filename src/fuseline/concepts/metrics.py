"""Scores for predicted concepts and tasks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.batches import fold_batch
from fuseline.concepts.evidence import Value, Values, as_values, read_value
from fuseline.concepts.members import member_values
from fuseline.concepts.variables import Discrete, Variable

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Score:
    """How well one variable is predicted. What does not apply to it, or to its labels, is NaN."""

    rows: int
    """How many have a label."""
    accuracy: float = math.nan
    auc: float = math.nan
    """The area under the ROC curve: the mean over the states that occur, each against the rest. A tie counts half."""
    calibration_error: float = math.nan
    """The mean gap between the likeliest state's probability and its frequency, over ten bins of equal width."""
    rmse: float = math.nan
    """The root mean square error of a continuous variable."""


def score(answer: Answer, labels: Values) -> dict[str, Score]:
    """The scores of each variable that has both an answer and labels. Rows without a label are left out."""
    values, predictions = as_values(labels, answer.variables, "labels"), dict(answer)
    if answer.batch_axes > 1:
        _, (values, predictions) = fold_batch([values, predictions], answer.batch_axes)
    values = member_values(values, answer.variables, "labels")
    return {
        name: score_variable(answer.variables[name], predicted, values[name])
        for name, predicted in predictions.items()
        if name in values
    }


def score_variable(variable: Variable, predicted: Tensor, labels: Value) -> Score:
    predicted = predicted.detach().double()
    given = read_value(variable, labels, predicted)
    if len(given.value) not in (1, len(predicted)):
        raise ValueError(f"{variable.name!r} has {len(predicted)} predictions but {len(given.value)} labels")
    present = given.present.expand(len(predicted))
    predicted, truth = predicted[present], given.value.expand(len(present), -1)[present]
    if not len(truth) or predicted.isnan().any():
        return Score(len(truth))
    if not isinstance(variable, Discrete):
        return Score(len(truth), rmse=float((predicted.view_as(truth) - truth).square().mean().sqrt()))
    if (truth.amax(-1) < 1).any():
        raise ValueError(f"scores need one true state in each row, but the labels of {variable.name!r} are uncertain")
    confidence, guess = predicted.max(-1)
    right = (guess == truth.argmax(-1)).double()
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = right.new_zeros(CALIBRATION_BINS).index_add(0, bins, right - confidence)
    areas = torch.stack([_area(column, holds > 0) for column, holds in zip(predicted.T, truth.T, strict=True)])
    return Score(len(truth), float(right.mean()), float(areas.nanmean()), float(gaps.abs().sum() / len(truth)))


def _area(scores: Tensor, positive: Tensor) -> Tensor:
    negatives = scores[~positive].sort().values
    below, not_above = (torch.searchsorted(negatives, scores[positive], right=right) for right in (False, True))
    return (below + not_above).double().mean() / (2 * len(negatives))


def completeness(concept_score: float, black_box_score: float, chance: float = 0.5) -> float:
    """The share of a black box's lead over chance that a model keeps when it must go through the concepts.

    Give the same score of both, such as the AUC. With `chance=0` it is their plain ratio.
    """
    if not black_box_score > chance:
        raise ValueError(f"the black box scores {black_box_score:g}, which is no lead over chance at {chance:g}")
    return (concept_score - chance) / (black_box_score - chance)
