import itertools
import random

import numpy
import pytest
import torch
from scipy import optimize, special
from torch import nn

from fuseline import concepts
from fuseline.concepts import (
    Binary,
    Categorical,
    Continuous,
    MultivariateNormal,
    Network,
    Node,
    Ordinal,
    Plate,
    Potential,
    equivalence_class,
    graph_distance,
    learn_graph,
)
from fuseline.concepts.structure.families import Column, fit_family

MIXED = [
    Binary("smoker"),
    Continuous("age"),
    Categorical("site", ["upper", "middle", "lower"]),
    MultivariateNormal("shape", 2),
    Ordinal("grade", ["low", "mid", "high"]),
    Binary("cancer"),
]
MIXED_GRAPH = {"shape": ["smoker", "age"], "grade": ["age", "site"], "cancer": ["shape", "site"]}


def draw(network, rows):
    return {name: drawn[:, 0] for name, drawn in concepts.AncestralInference(network, rows).sample().items()}


def mixed_labels(rows):
    smoker, age, site = torch.randint(2, (rows,)), torch.randn(rows), torch.randint(3, (rows,))
    shape = torch.stack([2 * smoker - 1 + age, age], 1) + torch.randn(rows, 2)
    grade = torch.bucketize(age + (site == 1) * 2 + 2 * torch.randn(rows), torch.tensor([-0.5, 1.5]))
    cancer = torch.rand(rows) < (shape[:, 0] + 2 * (site == 2) - 1).sigmoid()
    return {"smoker": smoker, "age": 1e6 + age.double(), "site": site, "shape": shape, "grade": grade, "cancer": cancer}


def noisy(bits, chance=0.1):
    return bits ^ (torch.rand(len(bits)) < chance)


def chain(rows=1000):
    a = torch.rand(rows) < 0.5
    b = noisy(a)
    return {"a": a, "b": b, "c": noisy(b)}


def with_gaps(labels, share):
    return {name: column.long().masked_fill(torch.rand(len(column)) < share, -1) for name, column in labels.items()}


def classes_apart(first, second):
    return graph_distance(equivalence_class(first), equivalence_class(second)).count


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_a_known_graph_is_found(lawn, gaps):
    learned = learn_graph(lawn.variables.values(), with_gaps(draw(lawn, 3000), gaps))
    assert classes_apart(lawn, learned) == 0
    assert learned["wet"] == ["rain", "sprinkler"]


def test_a_graph_of_twenty_variables_is_found(networks):
    child = concepts.read_bif(networks / "child.bif")
    assert classes_apart(child, learn_graph(child.variables.values(), draw(child, 10_000))) == 0


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_graph_of_all_kinds_of_variable_is_found(gaps):
    labels = mixed_labels(2000)
    for name in ("age", "shape"):
        labels[name][torch.rand(2000) < gaps] = torch.nan
    labels |= with_gaps({"site": labels["site"]}, gaps)
    assert graph_distance(MIXED_GRAPH, learn_graph(MIXED, labels)).count == 0


@pytest.mark.parametrize("gaps", [0, 0.5])
def test_independent_and_constant_variables_get_no_edges(gaps):
    # Every combination equally often, since a random sample shows an edge by chance about one time in twenty.
    columns = torch.cartesian_prod(*[torch.tensor([0, 0, 1])] * 4).repeat(12, 1).T
    labels = dict(zip("abcd", columns, strict=True)) | {"e": torch.ones_like(columns[0])}
    learned = learn_graph([*"abcde", Continuous("f")], with_gaps(labels, gaps) | {"f": labels["e"].float()})
    assert learned == {name: [] for name in "abcdef"}


def test_variables_that_are_never_labelled_together_get_no_edge():
    same = torch.randint(2, (600,))
    first = torch.arange(600) < 300
    labels = {"a": same.masked_fill(first, -1), "b": same.masked_fill(~first, -1)}
    assert learn_graph(["a", "b"], labels) == {"a": [], "b": []}


def test_an_exclusive_or_is_found_though_no_input_tells_anything_alone():
    a, b = torch.rand(2, 500) < 0.5
    learned = learn_graph(["y", "a", "b"], {"a": a, "b": b, "y": noisy(a ^ b)}, priorities={"y": 1})
    assert learned == {"a": [], "b": [], "y": ["a", "b"]}


@pytest.mark.parametrize("order", ["abc", "cba"])
def test_priorities_direct_what_the_labels_leave_open(order):
    learned = learn_graph(list("abc"), chain(), priorities={name: place for place, name in enumerate(order)})
    assert list(learned.items()) == [(order[0], []), ("b", [order[0]]), (order[2], ["b"])]


def test_a_larger_penalty_keeps_fewer_edges():
    a = torch.rand(2000) < 0.5
    labels = {"a": a, "b": noisy(a, 0.05), "c": noisy(a, 0.35)}
    edges = [sum(map(len, learn_graph(list("abc"), labels, penalty=each).values())) for each in (1, 60, 1000)]
    assert edges == [2, 1, 0]


def test_names_and_probabilities_are_labels_too_and_other_labels_are_ignored():
    labels, order = chain(), {"b": 1, "c": 2}
    named = {name: ["yes" if row else "no" for row in column] for name, column in labels.items()}
    soft = {name: 0.05 + 0.9 * column for name, column in labels.items()}
    assert learn_graph(list("abc"), named, priorities=order) == {"a": [], "b": ["a"], "c": ["b"]}
    assert learn_graph(list("ab"), soft, priorities={"b": 1}) == {"a": [], "b": ["a"]}


def test_the_seed_alone_decides_and_the_labels_are_left_as_they_were():
    labels = with_gaps(chain(300), 0.3)
    before, state = {name: column.clone() for name, column in labels.items()}, torch.get_rng_state()
    first = learn_graph(list("abc"), labels)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert list(learn_graph(list("abc"), labels).items()) == list(first.items())
    torch.testing.assert_close(labels, before)


@pytest.mark.parametrize("kind", [concepts.GraphBottleneck, concepts.CausalBottleneck])
def test_a_learned_graph_builds_a_model_that_trains(kind):
    labels = mixed_labels(2000)
    parents = learn_graph(MIXED, labels, priorities={"cancer": 1})
    model = kind(nn.Identity(), 3, MIXED[:-1], "cancer", parents)
    assert graph_distance(MIXED_GRAPH, model).count == 0
    model.loss(torch.randn(2000, 3), labels | {"age": labels["age"] - 1e6}).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_a_logistic_family_reaches_the_largest_likelihood():
    generator = numpy.random.default_rng(0)
    x, every = generator.normal(size=(400, 2)), numpy.ones(400, bool)
    states = (x @ [[0, 1, -2], [0, 2, 1]] + generator.gumbel(size=(400, 3))).argmax(1)

    def loss(weights):
        logits = numpy.c_[every, x] @ weights.reshape(3, 3)
        return -special.log_softmax(logits, 1)[numpy.arange(400), states].sum()

    fitted = fit_family(Column(states, every, 3), [Column(x, every)])
    assert fitted.log_likelihood == pytest.approx(-optimize.minimize(loss, numpy.zeros(9)).fun, abs=0.01)


@pytest.mark.parametrize(
    ("variables", "changes", "options", "error", "message"),
    [
        (["a", "bb"], {}, {}, ValueError, "no row has a label for 'bb'"),
        (["a", "b"], {"b": [None] * 20}, {}, ValueError, "no row has a label for 'b'"),
        (["a", "b"], {"b": ["yes"] * 3}, {}, ValueError, "'a' has 20 labels but 'b' has 3"),
        (["a", "b"], {"a": "yes", "b": "no"}, {}, ValueError, "learned from many rows"),
        (["a", "a"], {}, {}, ValueError, "stand twice: 'a'"),
        ([Plate("p", ["a", "b"])], {}, {}, TypeError, "plate 'p'.*plate.members"),
        (["a", "b"], {}, {"penalty": 0}, ValueError, "above zero, such as 1, not 0"),
        (["a", "b"], {}, {"priorities": {"z": 1}}, ValueError, "'z' is not a variable of this graph"),
        (["a", "b"], {}, {"priorities": {"a": "last"}}, ValueError, "priority of 'a'.*'last'"),
        (["a", "b"], {}, {"priorities": ["a", "b"]}, TypeError, "dict from names to numbers"),
    ],
)
def test_learning_refuses_bad_input(variables, changes, options, error, message):
    with pytest.raises(error, match=message):
        learn_graph(variables, chain(20) | changes, **options)


NONE, FORWARD, BACKWARD, UNDIRECTED = {}, {"b": "a"}, {"a": "b"}, {"a": "b", "b": "a"}


@pytest.mark.parametrize(
    ("first", "second", "cost"),
    [
        (NONE, FORWARD, 1),
        (NONE, UNDIRECTED, 1 / 2),
        (FORWARD, BACKWARD, 1 / 3),
        (FORWARD, NONE, 1 / 4),
        (UNDIRECTED, NONE, 1 / 4),
        (UNDIRECTED, BACKWARD, 1 / 4),
        (FORWARD, UNDIRECTED, 1 / 5),
    ],
)
def test_each_difference_counts_once_and_has_its_cost(first, second, cost):
    distance = graph_distance(first | {"d": "c"}, second | {"d": "c", "e": "d"})
    assert (distance.count, distance.cost) == (2, pytest.approx(1 + cost))


def test_networks_are_compared_without_their_embeddings_and_potentials_are_undirected(neural):
    assert graph_distance(neural, {"b": "a", "y": ["a", "b"], "size": ["a", "b"]}).count == 0
    markov = Network([Node(Binary("a")), Node(Binary("b"))], potentials=[Potential(["a", "b"], [[2, 1], [1, 2]])])
    assert [graph_distance(markov, graph).count for graph in (UNDIRECTED, FORWARD)] == [0, 1]
    with pytest.raises(ValueError, match="needs a directed network"):
        equivalence_class(markov)


def test_a_plate_stands_for_its_members():
    model = concepts.GraphBottleneck(nn.Identity(), 3, Plate("p", ["a", "b"]), "y", {"y": "p"})
    assert [graph_distance(model, {"y": own}).count for own in ("p", ["a", "b"], "a")] == [0, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_an_equivalence_class_joins_all_graphs_with_the_same_colliders(seed):
    generator = random.Random(seed)
    names = generator.sample("abcde", 5)
    edges = {pair for pair in itertools.combinations(names, 2) if generator.random() < 0.55}

    def colliders(own):
        return {(a, b, c) for a, c in own for b, d in own if c == d and a < b and not {(a, b), (b, a)} & own}

    turned = ({tuple(sorted(edge, key=order.index)) for edge in edges} for order in itertools.permutations(names))
    expected = set().union(*(own for own in turned if colliders(own) == colliders(edges)))
    found = equivalence_class({name: [parent for parent, child in sorted(edges) if child == name] for name in names})
    assert {(parent, child) for child, own in found.items() for parent in own} == expected


def test_comparisons_refuse_bad_graphs(lawn):
    with pytest.raises(ValueError, match=r"'rian' is not a variable.*'rain'"):
        graph_distance(lawn, {"wet": "rian"})
    with pytest.raises(ValueError, match="'a' is listed as its own parent"):
        graph_distance({"a": "a"}, {})
    with pytest.raises(TypeError, match=r"dict of parents.*not a Tensor"):
        graph_distance(torch.eye(2), {})
    with pytest.raises(ValueError, match="has the cycle"):
        equivalence_class(UNDIRECTED)
