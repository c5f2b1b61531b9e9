"""Vectors, several batch axes, conditionals that size themselves, and answers as columns."""

import pandas
import polars
import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

from fuseline import concepts
from fuseline.concepts import Binary, Continuous, Embedding, Lazy, MultivariateNormal, Network, Node, Ordinal, Table


def mixture(independent=False):
    vector = MultivariateNormal("place", 3, independent=independent)
    kind = Node(Binary("kind"), (), Table([0.3, 0.7]))
    return Network(
        [kind, Node(vector, "kind", Lazy(nn.Linear)), Node(Continuous("sum"), "place", Lazy(nn.Linear))]
    ).double()


def component(network, state):
    """Built from the documented layout of a module's outputs."""
    outputs = network.node("place").conditional(torch.tensor([float(state)], dtype=torch.float64)).detach()
    factor = outputs[3:6].exp().diag()
    if len(outputs) > 6:
        factor[1, 0], factor[2, 0], factor[2, 1] = outputs[6:]
    return distributions.MultivariateNormal(outputs[:3], scale_tril=factor)


@pytest.mark.parametrize("independent", [False, True])
def test_a_normal_vector_has_its_density_draws_and_distribution(independent):
    network, places = mixture(independent), torch.randn(4, 3, dtype=torch.float64)
    logs = torch.stack([component(network, state).log_prob(places) for state in (0, 1)], 1)
    logs += torch.tensor([0.3, 0.7]).log()
    answer = concepts.ExactInference(network)(["kind", "place"], {"place": [*places.tolist(), None]})
    assert_close(answer["kind"][:4], logs.softmax(1))
    assert_close(answer.log_evidence[:4], logs.logsumexp(1))
    assert_close(answer["place"][4], 0.3 * component(network, 0).mean + 0.7 * component(network, 1).mean)
    forward = concepts.ForwardInference(network)("place", do={"kind": "yes"}, labels={"place": places})
    for found in (forward.log_likelihoods["place"], forward.distribution("place").log_prob(places)):
        assert_close(found, component(network, 1).log_prob(places))
    draws = concepts.AncestralInference(network, 100_000).sample("place", do={"kind": "yes"})["place"][:, 0]
    assert_close(draws.T.cov(), component(network, 1).covariance_matrix, rtol=0.03, atol=0.1)


def test_a_vector_can_be_set_in_some_rows_and_keeps_its_noise_in_a_counterfactual():
    network, place = mixture(), torch.tensor([0.5, -1, 2], dtype=torch.float64)
    drawn = concepts.AncestralInference(network, 2).sample("place", do={"place": [place.tolist(), None]})["place"]
    assert_close(drawn[:, 0], place.expand(2, 3))
    assert (drawn[0, 1] != drawn[1, 1]).all()
    seen = {"kind": "no", "place": place}
    real, imagined = component(network, 0), component(network, 1)
    expected = imagined.mean + imagined.scale_tril @ real.scale_tril.inverse() @ (place - real.mean)
    assert_close(concepts.counterfactual(network, "place", seen, {"kind": "yes"}, noise="gumbel")["place"][0], expected)
    with pytest.raises(ValueError, match="row 0 has some that are NaN"):
        concepts.ExactInference(network)("kind", {"place": [[1, torch.nan, 2]]})
    with pytest.raises(ValueError, match=r"takes 3 numbers a row.*\[5, 2\]"):
        concepts.ExactInference(network)("kind", {"place": torch.zeros(5, 2)})


@pytest.mark.parametrize("engine", ["Exact", "BeliefPropagation", "Importance", "Rejection", "Ancestral", "Forward"])
def test_batch_axes_broadcast_and_come_back(neural, engine):
    engine, x = getattr(concepts, f"{engine}Inference")(neural), torch.randn(2, 3, 3, dtype=torch.float64)
    torch.manual_seed(0)
    answer = engine(["a", "y"], {"x": x}, {"a": [["yes"], [None]], "b": torch.tensor([[0, 2, -1]])}, batch_axes=2)
    torch.manual_seed(0)
    rows = engine(
        ["a", "y"], {"x": x.flatten(0, 1)}, {"a": ["yes"] * 3 + [None] * 3, "b": torch.tensor([0, 2, -1] * 2)}
    )
    assert_close(answer["y"], rows["y"].view(2, 3, 3))
    assert answer.probability("a", "yes").shape == (2, 3)
    assert answer.likeliest("y") == [rows.likeliest("y")[:3], rows.likeliest("y")[3:]]
    assert repr(answer) == repr(rows)
    assert pandas.DataFrame(answer.to_columns()).equals(pandas.DataFrame(rows.to_columns()))
    assert {each.shape for each in (answer.log_evidence, answer.converged) if each is not None} == {(2, 3)}


def test_a_model_takes_the_frames_of_videos():
    model = concepts.ConceptBottleneck(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), 4, ["a"], "y")
    x, a, y = torch.randn(2, 5, 1, 3, 3), torch.rand(2, 5), torch.tensor([[0], [1]])
    flat = {"a": a.flatten(), "y": y.repeat_interleave(5)}
    assert_close(model.loss(x, {"a": {"no": 1 - a, "yes": a}, "y": y}, batch_axes=2), model.loss(x.flatten(0, 1), flat))
    with pytest.raises(ValueError, match=r"'y' has the shape \[2\], and the batch so far \[2, 5\]"):
        model.loss(x, {"y": y[:, 0]}, batch_axes=2)


def test_lazy_conditionals_get_their_sizes_from_the_network():
    def deep(inputs, outputs, hidden):
        return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

    network = Network(
        [
            Node(Continuous("size"), ["h", "grade"], Lazy(deep, hidden=7)),
            Node(Ordinal("grade", ["1", "2", "3"]), "a", Lazy(Table, dtype=torch.float64)),
            Node(Binary("a"), (), Lazy(nn.Linear)),
            Node(Embedding("h", 4)),
        ]
    )
    shapes = [tuple(parameter.shape) for parameter in network.parameters()]
    assert shapes == [(7, 6), (7,), (2, 7), (2,), (2, 3), (1,)]
    assert_close(concepts.ExactInference(network)("grade")["grade"], torch.full((1, 3), 1 / 3))
    with pytest.raises(ValueError, match="'h' needs its size"):
        Network([Node(Embedding("h")), Node(Binary("a"), "h", Lazy(nn.Linear))])
    with pytest.raises(ValueError, match=r"'h' has none; use Lazy\(nn.Linear\)"):
        Network([Node(Embedding("h", 2)), Node(Binary("a"), "h", Lazy(Table))])


@pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame])
def test_an_answer_becomes_a_frame(frame):
    answer = concepts.ForwardInference(mixture())(do={"kind": [0.25, 1]})
    table = frame(answer.to_columns())
    assert list(table.columns) == ["kind", "kind=no", "kind=yes", "place[0]", "place[1]", "place[2]", "sum"]
    assert list(table["kind"]) == ["no", "yes"] and list(table["kind=yes"]) == pytest.approx([0.25, 1])
    assert list(table["place[1]"]) == answer["place"][:, 1].tolist() and list(table["sum"]) == answer["sum"].tolist()


def test_losses_are_weighted_by_depth():
    parents = {"b": "a", "y": ["b", "c"]}
    model, x = concepts.CausalBottleneck(nn.Identity(), 2, ["a", "b", "c"], "y", parents).eval(), torch.randn(5, 2)
    weights, labels = model.depth_weights(0.5), {name: torch.randint(2, (5,)) for name in "abcy"}
    assert weights == {"a": 1, "b": 0.5, "c": 1, "y": 0.25}
    terms = {name: -rows.mean() for name, rows in model(x, labels=labels).log_likelihoods.items()}
    assert_close(
        model.loss(x, labels, weights=weights), (terms["a"] + terms["b"] / 2 + terms["c"]) / 3 + terms["y"] / 4
    )
    with pytest.raises(ValueError, match="'d' is not a variable"):
        model.loss(x, labels, weights={"d": 1})
