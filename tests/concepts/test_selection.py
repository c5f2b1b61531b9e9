import math

import pytest
import torch
from torch import nn

from fuseline import concepts
from fuseline.concepts import Answer, Binary, Continuous, Plate, abstain

CHANCES, LABELS = [0.99, 0.6, 0.05, 0.45, 0.8], {"y": ["yes", "no", "no", "yes", "no"]}


def answer_of(chances):
    yes = torch.as_tensor(chances, dtype=torch.float64)
    return Answer({"y": torch.stack([1 - yes, yes], -1)}, {"y": Binary("y"), "z": Binary("z")}, batch_axes=yes.ndim)


@pytest.mark.parametrize(
    ("coverage", "threshold", "states", "accuracy"),
    [
        (0.4, 0.95, ["yes", None, "no", None, None], 1),
        (0.5, 0.8, ["yes", None, "no", None, "yes"], 2 / 3),
        (1, 0.55, ["yes", "yes", "no", "no", "yes"], 2 / 5),
    ],
)
def test_the_most_confident_rows_are_accepted_and_scored(coverage, threshold, states, accuracy):
    chosen = abstain(answer_of(CHANCES), "y", LABELS, coverage=coverage)
    assert chosen.states == states and chosen.accepted.tolist() == [state is not None for state in states]
    assert (chosen.threshold, chosen.score.accuracy) == pytest.approx((threshold, accuracy))
    assert chosen.coverage == chosen.score.rows / 5 == math.ceil(5 * coverage) / 5
    assert abstain(answer_of(CHANCES), "y", threshold=chosen.threshold).states == states


def test_a_coverage_is_met_exactly_unless_rows_tie():
    assert abstain(answer_of(torch.linspace(0.5, 1, 100)), "y", coverage=0.07).coverage == 0.07
    assert abstain(answer_of([0.9, 0.9, 0.9, 0.6]), "y", coverage=0.25).coverage == 0.75


def test_rows_of_nan_are_declined_and_rows_without_a_label_are_not_scored():
    chosen = abstain(answer_of([0.9, math.nan, 0.2]), "y", {"y": ["yes", "yes", None]}, coverage=1)
    assert (chosen.states, chosen.score.rows, chosen.score.accuracy) == (["yes", None, "no"], 1, 1)


def test_a_threshold_may_accept_nothing():
    chosen = abstain(answer_of(CHANCES), "y", LABELS, threshold=1)
    assert chosen.coverage == 0 and math.isnan(chosen.score.accuracy)


def test_several_batch_axes_keep_their_shape():
    chosen = abstain(answer_of([[0.9, 0.6, 0.1], [0.5, 0.2, 0.7]]), "y", {"y": [["yes"], ["no"]]}, threshold=0.75)
    assert chosen.states == [["yes", None, "no"], [None, "no", None]]
    assert chosen.score.accuracy == pytest.approx(2 / 3)


def test_a_member_of_a_plate_takes_the_plates_labels():
    answer = concepts.ConceptBottleneck(nn.Identity(), 3, Plate("p", ["a", "b"]), "y")(torch.randn(20, 3))
    right = answer["b"].argmax(1)
    assert abstain(answer, "b", {"p": torch.stack([1 - right, right], 1)}, coverage=0.5).score.accuracy == 1
    with pytest.raises(ValueError, match="name one of 'a', 'b'"):
        abstain(answer, "p", coverage=0.5)


def test_a_threshold_carries_over_to_other_rows_and_raises_the_accuracy(lawn):
    def answer_and_labels():
        drawn = {name: rows[:, 0] for name, rows in concepts.AncestralInference(lawn, 2000).sample().items()}
        return concepts.ExactInference(lawn)("rain", {name: drawn[name] for name in ("sky", "wet")}), drawn

    chosen, (answer, labels) = abstain(answer_and_labels()[0], "rain", coverage=0.7), answer_and_labels()
    later = abstain(answer, "rain", labels, threshold=chosen.threshold)
    assert later.coverage == pytest.approx(chosen.coverage, abs=0.05)
    assert later.score.accuracy > concepts.score(answer, labels)["rain"].accuracy + 0.01


@pytest.mark.parametrize(
    ("name", "labels", "options", "error", "message"),
    [
        ("y", None, {}, TypeError, "give either coverage="),
        ("y", None, {"coverage": 0.5, "threshold": 0.5}, TypeError, "give either coverage="),
        ("y", None, {"coverage": 80}, ValueError, "from 0 to 1, such as 0.8, not 80"),
        ("y", None, {"threshold": math.nan}, ValueError, "not nan"),
        ("y", None, {"coverage": 0}, ValueError, "give one above 0"),
        ("z", None, {"coverage": 1}, ValueError, "'z' is not a variable that was asked for"),
        ("y", {"z": "no"}, {"coverage": 1}, ValueError, "none for 'y', only for 'z'"),
        ("y", {"y": ["no", "no"]}, {"coverage": 1}, ValueError, r"\[5\] predictions but \[2\] labels"),
    ],
)
def test_bad_input_is_refused(name, labels, options, error, message):
    with pytest.raises(error, match=message):
        abstain(answer_of(CHANCES), name, labels, **options)


def test_a_number_or_an_answer_without_rows_is_refused():
    with pytest.raises(ValueError, match="'size' has no states"):
        abstain(Answer({"size": torch.ones(3)}, {"size": Continuous("size")}), "size", coverage=1)
    with pytest.raises(ValueError, match="none of the 0 rows"):
        abstain(answer_of([]), "y", coverage=1)
