import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline import concepts
from fuseline.concepts import Binary, Categorical, ConceptBottleneck, Continuous, MultivariateNormal, Ordinal, Plate

NAMES, ROWS = ["a", "b", "c"], 6
KINDS = {
    "binary": (Binary, lambda: torch.randint(-1, 2, (ROWS, 3))),
    "soft": (Binary, lambda: torch.rand(ROWS, 3)),
    "ordinal": (lambda name: Ordinal(name, ["low", "mid", "high"]), lambda: torch.randint(-1, 3, (ROWS, 3))),
    "categorical": (lambda name: Categorical(name, ["p", "q"]), lambda: torch.rand(ROWS, 3, 2).softmax(-1)),
    "continuous": (Continuous, lambda: torch.randn(ROWS, 3).index_fill(0, torch.tensor(1), torch.nan)),
    "vector": (lambda name: MultivariateNormal(name, 2), lambda: torch.randn(ROWS, 3, 2)),
}


def twins(kind=Binary, **options):
    """A model with a plate, and the same with a layer for each concept."""
    backbone, members = nn.Linear(2, 4), list(map(kind, NAMES))
    plated, plain = (ConceptBottleneck(backbone, 4, c, "y", **options) for c in (Plate("marks", members), members))
    layer = plated.network.node("marks outputs").conditional
    for name, weight, bias in zip(NAMES, layer.weight.chunk(3), layer.bias.chunk(3), strict=True):
        plain.network.node(name).conditional.load_state_dict({"weight": weight, "bias": bias})
    plain.network.node("y").load_state_dict(plated.network.node("y").state_dict())
    return plated, plain


@pytest.mark.parametrize("teacher_forcing", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_plate_is_its_members_in_every_form_of_labels(kind, teacher_forcing):
    plated, plain = twins(KINDS[kind][0], teacher_forcing=teacher_forcing)
    x, matrix, task = torch.randn(ROWS, 2), KINDS[kind][1](), {"y": torch.randint(2, (ROWS,))}
    columns = dict(zip(NAMES, matrix.unbind(1), strict=True))
    arrays, some = {name: column.numpy() for name, column in columns.items()}, {"b": columns["b"]}
    cases = [({"marks": matrix}, columns), ({"marks": matrix.numpy()}, columns), (arrays, columns), (some, some)]
    for given, meant in [(columns, columns), ({}, {}), *cases]:
        ours, theirs = (m(x, labels=labels | task, weights={"b": 3}) for m, labels in ((plated, given), (plain, meant)))
        assert list(ours) == list(theirs)
        assert_close((dict(ours), ours.log_likelihoods, ours.loss), (dict(theirs), theirs.log_likelihoods, theirs.loss))
        assert_close(
            *(
                torch.autograd.grad(answer.loss, plain.backbone.weight, materialize_grads=True)
                for answer in (ours, theirs)
            )
        )
    assert_close(ours["marks"], torch.stack([theirs[name] for name in NAMES], 1))
    assert_close(plated(x, {"marks": matrix})["y"], plain(x, columns)["y"])


def test_a_training_step_takes_no_more_operators_for_more_members():
    def operators(count):
        names = [f"c{index}" for index in range(count)]
        model = ConceptBottleneck(nn.Identity(), 4, Plate("marks", names), "y", teacher_forcing=0.25)
        labels = {name: torch.randint(2, (ROWS,)) for name in [*names, "y"]}
        assert len(list(model.parameters())) == 4
        nodes, pending = set(), [model.loss(torch.randn(ROWS, 4), labels).grad_fn]
        while pending:
            nodes.add(node := pending.pop())
            pending += [each for each, _ in node.next_functions if each and each not in nodes]
        return len(nodes)

    assert operators(112) == operators(3)


def test_engines_questions_and_corrections_reach_each_member():
    plated, plain = twins()
    x, labels = torch.randn(ROWS, 2), {name: torch.randint(2, (ROWS,)) for name in NAMES}
    seen = {"input": x, "y": "yes", "b": labels["b"]}
    exact = concepts.ExactInference(plain.network)(NAMES, seen)
    for engine, tolerance in ((concepts.ExactInference, 1e-6), (concepts.ImportanceInference, 0.04)):
        assert_close(dict(engine(plated.network)("marks", seen)), dict(exact), atol=tolerance, rtol=0)
    imagined = (concepts.counterfactual(m.network, "y", seen, {"a": "no"}, noise="gumbel") for m in (plated, plain))
    assert_close(*map(dict, imagined))
    for policy in ("gradient", "information"):
        ours, theirs = (concepts.intervene(m, x, labels, budget=2, policy=policy) for m in (plated, plain))
        assert ours.corrected == theirs.corrected
    assert plated(x[:2], {"marks": [["yes", "no", None], ["no", "no", "yes"]]}).likeliest("marks")[1] == [
        "no",
        "no",
        "yes",
    ]
    assert plated(x[:1], {"marks": "yes"}).probability("marks", "yes").tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("model", ["ConceptEmbeddingModel", "DeepConceptReasoner", "ConceptMemoryReasoner"])
def test_other_models_take_plates_of_concepts_and_of_tasks(model):
    model = getattr(concepts, model)(
        nn.Linear(2, 4), 4, [Plate("marks", NAMES), "d"], Plate("tasks", ["y", "z"])
    ).eval()
    x = torch.randn(ROWS, 2)
    assert (model.concepts, model.tasks) == ((*NAMES, "d"), ("y", "z"))
    # Setting a member in no row takes the plate apart, and changes nothing.
    assert_close(dict(model(x)), dict(pickle.loads(pickle.dumps(model))(x, {"a": [None] * ROWS})))
    assert not torch.allclose(model(x, {"a": "yes"})["y"], model(x, {"a": "no"})["y"], rtol=0, atol=1e-9)
    model.loss(x, {"marks": torch.randint(2, (ROWS, 3)), "tasks": torch.randint(2, (ROWS, 2))}).backward()


@pytest.mark.parametrize("model", [concepts.GraphBottleneck, concepts.CausalBottleneck])
def test_a_node_may_read_single_members(model):
    model, x = model(nn.Linear(2, 4), 4, Plate("marks", NAMES), "y", {"y": ["a", "c"]}), torch.randn(ROWS, 2)
    assert_close(model(x, {"b": "yes"})["y"], model(x)["y"])
    assert not torch.allclose(model(x, {"a": "yes"})["y"], model(x)["y"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"marks": torch.zeros(ROWS, 2)}, r"shape \[rows, 3\], not \[6, 2\]"),
        ({"marks": torch.tensor([[0, 1, 0], [0, 0, 2]] * 3)}, "'c' has no state at position 2"),
        ({"marks": torch.zeros(ROWS, 3), "b": "yes"}, "'b' has a value of its own"),
    ],
)
def test_wrong_labels_name_the_member(labels, message):
    with pytest.raises(ValueError, match=message):
        twins()[0].loss(torch.randn(ROWS, 2), labels)


def test_members_must_be_alike():
    with pytest.raises(ValueError, match="give it another plate"):
        Plate("marks", ["a", Binary("b", ["off", "on"])])


def test_lightning_can_move_an_answer():
    from lightning.fabric.utilities import move_data_to_device

    model = ConceptBottleneck(nn.Linear(2, 4), 4, Plate("marks", NAMES), "y")
    answer = model(torch.randn(ROWS, 2), labels={"marks": torch.randint(2, (ROWS, 3))})
    moved = move_data_to_device(answer, torch.device("cpu"))
    assert_close((dict(moved), moved["marks"]), (dict(answer), answer["marks"]))
    assert_close(dict(moved.log_likelihoods), dict(answer.log_likelihoods))
    elsewhere = answer.to("meta")
    assert elsewhere["a"].is_meta and elsewhere.loss.is_meta and not answer.loss.is_meta
