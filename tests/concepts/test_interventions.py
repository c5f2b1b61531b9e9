import math
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline import concepts
from fuseline.concepts import Answer, Binary, Categorical, Continuous, intervene, intervention_curve, score

NAMES = ["unsure", "steep", "telling"]
POLICIES = ["random", "uncertainty", "gradient", "information"]
X = torch.tensor([0.0, 9, 1]).expand(6, 3)


@pytest.fixture
def model():
    """The input holds the concepts' logits. On X, each concept is the first choice of one policy."""
    model = concepts.ConceptBottleneck(nn.Identity(), 3, NAMES, "task")
    for name, row in zip(NAMES, torch.eye(3), strict=True):
        model.network.node(name).conditional.load_state_dict({"weight": row[None], "bias": torch.zeros(1)})
    head = {"weight": torch.tensor([[0.1, 5, 3]]), "bias": torch.tensor([-6.5])}
    model.network.node("task").conditional.load_state_dict(head)
    return model.requires_grad_(False)


@pytest.mark.parametrize(("policy", "first"), list(zip(POLICIES[1:], NAMES, strict=True)))
def test_each_policy_chooses_by_its_own_measure(model, policy, first):
    with torch.inference_mode():
        assert intervene(model, X, dict.fromkeys(NAMES, "no"), budget=1, policy=policy).corrected == [[first]] * 6
    assert model.training


@pytest.mark.parametrize("policy", [*POLICIES, lambda model, do, names: torch.full((6, 3), -math.inf)])
@pytest.mark.parametrize("budget", range(4))
def test_the_budget_is_exact_under_ties_and_missing_values(model, policy, budget):
    x, values = torch.zeros(6, 3), {"unsure": ["yes", None] * 3, "steep": "no", "telling": 0.25, "task": "yes"}
    result = intervene(model, x, values, budget=budget, policy=policy)
    assert [len(set(row)) for row in result.corrected] == [budget, min(budget, 2)] * 3
    for name, value in zip(NAMES, [1, 0, 0.25], strict=True):
        expected = [value if name in row else 0.5 for row in result.corrected]
        assert result.answer.probability(name, "yes").tolist() == pytest.approx(expected)
    assert_close(model(x, result.do)["task"], result.answer["task"])


def test_random_choices_and_sampled_values_differ_by_row(model):
    values = dict.fromkeys(NAMES, torch.distributions.Bernoulli(0.2))
    result = intervene(model, torch.zeros(3000, 3), values, budget=1, policy="random")
    for name in NAMES:
        drawn = result.do[name][:, 1]
        assert (~drawn.isnan()).float().mean() == pytest.approx(1 / 3, abs=0.04)
        assert drawn.nanmean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 2}, "from 0 to 1, not 2"),
        ({"budget": 0.5}, "whole number"),
        ({"policy": "gradients"}, "did you mean 'gradient'"),
        ({"policy": lambda *_: torch.zeros(6)}, r"shape \[6, 1\]"),
        ({"values": {"step": "no"}}, "did you mean 'steep'"),
    ],
)
def test_a_bad_intervention_says_what_is_wrong(model, options, message):
    with pytest.raises(ValueError, match=message):
        intervene(model, X, **{"values": {"steep": "no"}, "budget": 1, **options})


def test_the_curve_runs_from_the_plain_score_to_the_fully_corrected_one(model):
    x = torch.randn(200, 3)
    labels = dict(zip(NAMES, (torch.rand(200, 3) < x.sigmoid()).T, strict=True))
    labels["task"] = labels["steep"] & labels["telling"]
    calls = []
    with model.backbone.register_forward_hook(lambda _, inputs, output: calls.append(len(output))):
        curve = intervention_curve(model, x.split(150), labels, policies=POLICIES, metric="auc")
    assert calls == [150, 50]
    for scores in curve.scores.values():
        assert len(scores) == 4 and scores[0] == pytest.approx(score(model(x), labels)["task"].auc) and scores[3] == 1
    assert curve.scores["information"][2] > curve.scores["random"][2]
    assert str(curve).splitlines()[-1].split() == ["3", *["1.000"] * 4]
    lines = ElementTree.fromstring(curve.to_svg()).findall("{*}polyline")
    heights = [[float(point.split(",")[1]) for point in line.get("points").split()] for line in lines]
    assert len(heights) == 4 and all(line[0] > line[-1] >= 0 for line in heights)
    with pytest.raises(ValueError, match="'task' has no rmse"):
        intervention_curve(model, x, labels, metric="rmse")


def test_scores_by_hand():
    variables = {"a": Binary("a"), "c": Categorical("c", list("xyz")), "m": Continuous("m")}
    chance = torch.tensor([0.15, 0.35, 0.35, 0.85, 0.99])
    predicted = {
        "a": torch.stack([1 - chance, chance], 1),
        "c": torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.5, 0.1, 0.4]]),
        "m": torch.tensor([1.0, 2, 3]),
    }
    scores = score(
        Answer(predicted, variables), {"a": torch.tensor([0, 0, 1, 1, -1]), "c": ["x", "y", "y"], "m": [2, None, 10]}
    )
    assert (scores["a"].rows, scores["a"].accuracy, scores["a"].auc) == (4, 0.75, 3.5 / 4)
    assert scores["a"].calibration_error == pytest.approx((2 * 0.15 + 2 * 0.15) / 4)
    assert scores["c"].auc == (1 + 0.5) / 2 and scores["c"].accuracy == 2 / 3
    assert scores["m"].rmse == 5 and math.isnan(scores["m"].accuracy)
    with pytest.raises(ValueError, match="uncertain"):
        score(Answer(predicted, variables), {"a": 0.5})
    assert concepts.completeness(0.8, 0.9) == pytest.approx(0.75)


def test_a_concept_vector_finds_a_planted_direction_and_its_effect():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 3)).requires_grad_(False)
    model[3].weight.copy_(torch.tensor([[1.0, 0, 0, 0], [-1, 0, 0, 0], [0, 1, 0, 0]]))
    present, absent = 50 + torch.randn(60, 4) + torch.tensor([4, 0, 0, 0]), 50 + torch.randn(140, 4)
    vector = concepts.ConceptVector(model, "0", present, absent)
    assert vector.direction[0] > 0.97 and vector.accuracy > 0.93
    assert vector.presence(present).median() > 1 and vector.presence(absent).median() < -1
    assert (vector.tcav(absent, 0), vector.tcav(absent, 1), vector.tcav(-absent, 0)) == (1, 0, 0)
    assert vector.p_value(absent, 0, shuffles=19) == 0.05 and vector.p_value(absent, 2, shuffles=19) > 0.3
    assert concepts.ConceptVector(model, "0", absent[:70], absent[70:]).accuracy < 0.65
    assert model.training and not model[0]._forward_hooks


def test_a_concept_vector_needs_a_layer_with_rows_first():
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(3, 1))
    with pytest.raises(ValueError, match="rows first"):
        concepts.ConceptVector(model, "0", torch.randn(6, 2, 3), torch.randn(6, 2, 3))
