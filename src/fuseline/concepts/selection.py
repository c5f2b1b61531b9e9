"""Selective prediction: answering only in the rows where a model is most confident."""

import math
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor

from fuseline.concepts.answer import Answer
from fuseline.concepts.batches import fold_batch
from fuseline.concepts.evidence import Values, as_values, read_value
from fuseline.concepts.members import member_values
from fuseline.concepts.metrics import Score, score_variable
from fuseline.concepts.names import listing
from fuseline.concepts.plates import Plate


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows in which a variable is predicted, and how well."""

    threshold: float
    """The least confidence that is accepted. Pass it on to decide other rows in the same way."""
    coverage: float
    """The share of all rows that is accepted."""
    score: Score
    """Of the accepted rows that have a label."""
    accepted: Tensor = field(repr=False)
    """A mask with the batch's shape."""
    states: list[object] = field(repr=False)
    """The likeliest state in each accepted row, and None in the others."""


def abstain(
    answer: Answer,
    name: str,
    labels: Values | None = None,
    *,
    coverage: float | None = None,
    threshold: float | None = None,
) -> Selection:
    """Declines the rows in which the likeliest state of `name` has a probability below a threshold.

    Give the `threshold`, or the `coverage` for which to choose it: the highest that accepts at least this share of the
    rows. Rows that tie are accepted together. A row of NaN counts as a row and is never accepted. Labels only give the
    score, and do not move the threshold.
    """
    if (coverage is None) == (threshold is None):
        raise TypeError("give either coverage=, to choose a threshold on these rows, or a threshold= chosen on others")
    for option, value in {"coverage": coverage, "threshold": threshold}.items():
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"the {option} is a number from 0 to 1, such as 0.8, not {value!r}")
    if isinstance(plate := answer.variables.get(name), Plate):
        raise ValueError(
            f"each member of the plate {name!r} needs its own threshold; name one of {listing(plate.names)}"
        )
    predicted = answer[name].detach().double()
    likeliest = numpy.array(answer.likeliest(name), dtype=object)
    confidence = predicted.amax(-1)
    if threshold is None:
        assert coverage is not None
        threshold = _choose_threshold(confidence.flatten(), coverage, name)
    accepted = confidence >= threshold
    states = numpy.where(accepted.cpu().numpy(), likeliest, numpy.array(None)).tolist()
    score = _score(answer, name, labels, predicted, accepted) if labels is not None else Score(0)
    return Selection(float(threshold), float(accepted.double().mean()), score, accepted, states)


def _choose_threshold(confidence: Tensor, coverage: float, name: str) -> float:
    ranked = confidence[~confidence.isnan()].sort(descending=True).values
    if not len(ranked):
        raise ValueError(f"none of the {len(confidence)} rows predicts {name!r}; choose the threshold on rows that do")
    if not coverage:
        raise ValueError("a coverage of 0 accepts nothing, so it has no threshold; give one above 0")
    # Rounded first, because 0.07 * 100 is a little more than 7.
    needed = max(1, math.ceil(round(coverage * len(confidence), 6)))
    return float(ranked[:needed][-1])


def _score(answer: Answer, name: str, labels: Values, predicted: Tensor, accepted: Tensor) -> Score:
    values, shape = as_values(labels, answer.variables, "labels"), None
    if answer.batch_axes > 1:
        shape, (values,) = fold_batch([values], answer.batch_axes)
    if name not in (own := member_values(values, answer.variables, "labels")):
        raise ValueError(f"the labels have none for {name!r}, only for {listing(list(values))}; add or omit them")
    given = read_value(answer.variables[name], own[name], predicted)
    shape = shape or tuple(given.present.shape)
    if any(size not in (1, wanted) for size, wanted in zip(shape, accepted.shape, strict=True)):
        raise ValueError(f"{name!r} has {list(accepted.shape)} predictions but {list(shape)} labels")
    truth = torch.unflatten(given.over(predicted.new_tensor(math.nan)), 0, shape).expand_as(predicted)
    return score_variable(answer.variables[name], predicted[accepted], truth[accepted])
