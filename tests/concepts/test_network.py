import math
from xml.etree import ElementTree

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import (
    Binary,
    Categorical,
    Embedding,
    ExactInference,
    ForwardInference,
    Network,
    Node,
    Ordinal,
    Table,
)


def coin(name, parents=()):
    return Node(Binary(name), parents, Table(torch.full((2,) * (len(parents) + 1), 0.5)))


@pytest.mark.parametrize(
    "value",
    [
        ["no", "yes", None],
        numpy.array(["no", "yes", None]),
        [False, True, None],
        torch.tensor([0, 1, -1]),
        torch.tensor([[0], [1], [-1]], dtype=torch.int8),
        numpy.array([0, 1, -1]),
        torch.tensor([0, 1, math.nan]),
        torch.tensor([[1, 0], [0, 1], [math.nan, math.nan]]),
        {"no": torch.tensor([1, 0, math.nan]), "yes": torch.tensor([0, 1, math.nan])},
    ],
)
def test_every_form_of_a_value_means_the_same(lawn, value):
    engine = ExactInference(lawn)
    assert engine("sky", {"rain": value})["sky"][:, 2].tolist() == pytest.approx([0.02 / 0.7, 0.6, 0.2])
    assert engine("rain", do={"rain": value})["rain"][:, 1].tolist() == pytest.approx([0, 1, 0.3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": ["rian"]}, "'rian' is not a variable of this network; did you mean 'rain'"),
        ({"evidence": {"Sprinkler": "on"}}, "did you mean 'sprinkler'"),
        ({"do": {"sky": "storm"}}, "'storm' is not a state of 'sky'; did you mean 'stormy'"),
        ({"evidence": {"sprinkler": ["on", "yes"]}}, "choose from 'off', 'on'"),
        ({"evidence": {"sky": 1}}, "cannot take 1. Give a state's name"),
        ({"evidence": {"sky": torch.tensor([True])}}, "not Binary"),
        ({"evidence": {"sky": torch.tensor([0, 3])}}, "no state at position 3"),
        ({"evidence": {"sky": torch.tensor([-2])}}, "no state at position -2"),
        ({"evidence": {"sky": torch.tensor([0.0, 1, 2])}}, r"shape \[rows, 3\]"),
        ({"evidence": {"sky": torch.eye(3).long()}}, "one value for each row"),
        ({"evidence": {"sky": {"clear": 0.7}}}, "needs a likelihood for each"),
        ({"evidence": {"sky": torch.tensor([[0.5, math.nan, 0.5]])}}, "from 0 to 1"),
        ({"do": {"rain": 2.5}}, "never logits"),
        ({"do": {"sky": {"clear": 0.7}}}, "add up to 1"),
        ({"evidence": {"rain": ["no"] * 2}, "do": {"wet": ["no"] * 3}}, "'rain' has 2 rows but 'wet' has 3"),
        ({"evidence": ["rain"]}, "evidence is a dict"),
    ],
)
def test_a_bad_question_says_what_is_wrong(lawn, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ExactInference(lawn).query(**arguments)


def test_inputs_and_embeddings(neural):
    engine, x = ForwardInference(neural), torch.randn(2, 3).double()
    h = engine("h", {"x": x})["h"]
    assert_close(engine("y", do={"h": h})["y"], engine("y", {"x": x})["y"])
    with pytest.raises(ValueError, match="'x' is an input"):
        engine("y")
    with pytest.raises(ValueError, match=r"'h' is computed.*do="):
        engine("y", {"h": h})
    with pytest.raises(ValueError, match="both seen and set"):
        engine("y", {"x": x, "size": 1.0}, {"size": 2.0})
    with pytest.raises(ValueError, match=r"'h' takes 4 numbers a row.*\[2, 3\]"):
        engine("y", do={"h": x})


def test_an_answer_reads_by_name(lawn):
    answer = ExactInference(lawn)(["rain", "sky"], {"sky": ["clear", "stormy"]})
    assert answer.likeliest("rain") == ["no", "yes"] and "wet" not in answer
    assert str(answer).splitlines()[0] == "rain: no 1, yes 0 | no 0.1, yes 0.9"
    with pytest.raises(KeyError, match="did you mean 'rain'"):
        answer["rains"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Network([coin("a", ["b"]), coin("b", ["a"])]), "cycle a -> b -> a"),
        (lambda: Network([coin("a"), coin("a")]), "stand twice: 'a'"),
        (lambda: Network([coin("rain"), coin("wet", ["rian"])]), "did you mean 'rain'"),
        (lambda: Network([coin("a"), Node(Binary("b"), "a", Table([0.5, 0.5]))]), r"need \[2, 2\]"),
        (lambda: Node(Binary("b"), "a"), "needs a conditional"),
        (lambda: Node(Binary("b"), (), [0.5, 0.5]), "give a Table"),
        (lambda: Node(Embedding("h"), "x", nn.Identity()), "needs its size"),
        (lambda: Table([[0.5, 0.5], [0.5, 0.6]]), r"at \[1\] it holds"),
        (lambda: Table([1.5, -0.5]), "add up to 1"),
        (lambda: Categorical("c", "abc"), "list of strings"),
        (lambda: Ordinal("c", ["a", "a"]), "must differ"),
        (lambda: Binary("c", ["a", "b", "c"]), "Categorical or Ordinal"),
        (
            lambda: ForwardInference(Network([coin("a"), Node(Binary("b"), "a", nn.Linear(1, 2))]))(),
            r"'b' returned the shape \[1, 2\]",
        ),
    ],
)
def test_a_bad_network_says_what_is_wrong(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_any_string_is_a_name():
    names = ["type", "a.b", "a_b", "größe > 5"]
    assert list(ExactInference(Network(map(coin, names)))()) == names


def test_weights_do_not_load_into_a_network_with_other_states():
    saved = Network([Node(Binary("a", ["yes", "no"]), (), Table([0.9, 0.1]))])
    network = Network([coin("a")])
    with pytest.raises(ValueError, match=r"another network.*\['yes', 'no'\].*\['no', 'yes'\]"):
        network.load_state_dict(saved.state_dict())
    assert network.node("a").conditional.probabilities.tolist() == [0.5, 0.5]


def test_zeros_survive_training_with_weight_decay(lawn):
    optimizer, table = torch.optim.AdamW(lawn.parameters(), 0.1), lawn.node("wet").conditional
    ExactInference(lawn)([], {"wet": "yes"}).log_evidence.backward()
    optimizer.step()
    assert table.probabilities[0, 0].tolist() == [1, 0] and table.probabilities[1, 0, 0] > 0.21


def test_the_drawing_has_every_variable_once_and_parents_on_the_left():
    network = Network([coin("<c> & co", ["a", "b"]), coin("b", ["a"]), coin("a")])
    labels = ElementTree.fromstring(network.to_svg()).findall(".//{*}text")
    assert [label.text for label in sorted(labels, key=lambda label: float(label.get("x")))] == ["a", "b", "<c> & co"]
    assert '"a" -> "<c> & co";' in network.to_dot() and network.to_dot().count("->") == 3
