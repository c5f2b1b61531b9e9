import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import Binary, ExactInference, ImpossibleEvidenceError, Network, Node, Table, read_bif
from fuseline.concepts.engines import cliques, exact, flat_tree


@pytest.fixture
def eliminations(monkeypatch):
    calls, original = [], exact.sum_product
    monkeypatch.setattr(exact, "sum_product", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("merged", [1, 400])
def test_answers_and_gradients_are_those_of_elimination(networks, monkeypatch, eliminations, rows, merged):
    monkeypatch.setattr(cliques, "MERGED_CELLS", merged)
    network = read_bif(networks / "alarm.bif")
    soft = torch.rand(rows, 3, dtype=torch.float64).index_fill(1, torch.tensor(0), 0).requires_grad_()
    evidence = {"BP": soft, "HR": "HIGH", "CVP": torch.arange(rows) % 3 - 1}
    do = {"VENTLUNG": torch.arange(rows) % 3 - 1, "SHUNT": {"NORMAL": 0.25, "HIGH": 0.75}}
    names = ["LVFAILURE", "HR", "VENTLUNG", "SAO2", "SHUNT", "DISCONNECT"]

    def run():
        answer = ExactInference(network)(names, evidence, do)
        outputs = [*answer.values(), answer.log_evidence]
        total = sum(output.square().sum() for output in outputs)
        return outputs, torch.autograd.grad(total, [soft, *network.parameters()], allow_unused=True)

    quick = run()
    with torch.no_grad():
        answer = ExactInference(network)(names, evidence, do)
    assert_close([*answer.values(), answer.log_evidence], quick[0], atol=1e-13, rtol=0)
    assert not eliminations
    monkeypatch.setattr(flat_tree, "MOST_ROWS", 0)
    assert_close(quick, run(), atol=1e-11, rtol=0)
    assert eliminations


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_it_follows_every_change_of_a_table(lawn, eliminations, mode):
    mode()(follow_changes)(lawn, eliminations)


def follow_changes(lawn, eliminations):
    engine = ExactInference(lawn)
    with torch.inference_mode():
        assert engine("sky")["sky"][0, 0] == pytest.approx(0.5)
    lawn.node("sky").conditional.logits.data.zero_()
    assert engine("sky")["sky"][0, 0].item() == pytest.approx(1 / 3)
    lawn.node("sky").conditional.forbidden[0] = True
    assert engine("sky")["sky"].tolist() == [[0, pytest.approx(0.5), pytest.approx(0.5)]]
    lawn.node("sky").conditional.logits.data = torch.tensor([0, 0, math.log(3)], dtype=torch.float64)
    assert engine("sky")["sky"][0, 2].item() == pytest.approx(0.75)
    with torch.enable_grad():
        engine("sky", {"wet": "yes"}).log_evidence.backward()
    lawn.node("sky").conditional = Table([0.0, 0.0, 1.0])
    assert engine("rain").probability("rain", "yes").item() == pytest.approx(0.9)
    assert copy.deepcopy(engine).float()("rain")["rain"].dtype == torch.float32
    assert not eliminations
    lawn.node("rain").conditional = nn.Linear(3, 1).double()
    engine("rain")
    assert eliminations


def test_evidence_too_rare_for_plain_products_is_left_to_logarithms():
    rare = [[1, 1e-200], [1, 3e-200]]
    signs = [Node(Binary(f"sign {n}"), "cause", Table(rare, torch.float64)) for n in range(3)]
    engine = ExactInference(Network([Node(Binary("cause"), (), Table([0.5, 0.5], torch.float64)), *signs]))
    answer = engine("cause", {node.variable.name: "yes" for node in signs})
    assert answer.probability("cause", "yes").item() == pytest.approx(27 / 28)
    assert answer.log_evidence.item() == pytest.approx(math.log(14) - 600 * math.log(10))


def test_impossible_evidence_is_still_named(lawn):
    with pytest.raises(ImpossibleEvidenceError, match="row 1"):
        ExactInference(lawn)("wet", {"sky": ["cloudy", "clear"], "rain": "yes"})


def test_gradients_of_chained_answers_and_of_gradients_are_those_of_elimination(lawn, monkeypatch):
    engine, calls = ExactInference(lawn), []
    lawn.node("sky").conditional.logits.register_hook(lambda _: calls.append(1))

    def run():
        chained = engine("sky", {"wet": engine("wet")["wet"]})["sky"]
        first = torch.autograd.grad(chained.square().sum(), list(lawn.parameters()), create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), list(lawn.parameters()))

    quick = run()
    assert len(calls) == 2
    monkeypatch.setattr(flat_tree, "MOST_ROWS", 0)
    assert_close(quick, run(), atol=1e-11, rtol=0)


def test_a_table_that_changed_before_backward_is_refused(lawn):
    answer = ExactInference(lawn)("sky", {"wet": "yes"})
    with torch.no_grad():
        lawn.node("sky").conditional.logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        answer.log_evidence.backward()


def test_a_network_may_be_frozen_before_backward(lawn):
    scale = torch.ones((), requires_grad=True)
    chance = ExactInference(lawn)("sky", {"wet": "yes"})["sky"][0, 0]
    lawn.requires_grad_(False)
    (scale * chance).backward()
    assert_close(scale.grad, chance.float())
    assert all(weight.grad is None for weight in lawn.parameters())
