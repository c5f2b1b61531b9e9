import itertools
import math
import pickle
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from support import Ran
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import fuseline
from fuseline import concepts, record
from fuseline.concepts import Categorical, Continuous, ExactInference, Ordinal
from fuseline.runtime.runner import recording

NAMES, PARENTS = ["left", "up"], {"both": ["left", "up"]}
MODELS = {
    "joint": concepts.ConceptBottleneck,
    "independent": partial(concepts.ConceptBottleneck, teacher_forcing=1),
    "hybrid": partial(concepts.ConceptBottleneck, residual=2, hidden=8),
    "CEM": concepts.ConceptEmbeddingModel,
    "graph": partial(concepts.GraphBottleneck, parents=PARENTS),
    "C2BM": partial(concepts.CausalBottleneck, parents=PARENTS),
    "DCR": concepts.DeepConceptReasoner,
    "CMR": concepts.ConceptMemoryReasoner,
}


def build(kind, names=NAMES, tasks="both", **options):
    return MODELS[kind](nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU()), 16, names, tasks, **options)


def quadrants(rows, task=torch.logical_and):
    x = torch.randn(rows, 2)
    x = x + 0.3 * x.sign()
    return x, {"left": x[:, 0] < 0, "up": x[:, 1] > 0, "both": task(x[:, 0] < 0, x[:, 1] > 0)}


def trained(model, task=torch.logical_and, steps=120):
    optimizer = torch.optim.Adam(model.parameters(), 0.03, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(*quadrants(64, task)).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_learns_and_survives_pickle_and_a_record(kind, tmp_path):
    model, (x, labels) = trained(build(kind)), quadrants(300)
    assert min(result.accuracy for result in concepts.score(model(x), labels).values()) > 0.97
    record.save(tmp_path / "model.safetensors", model=model)
    fresh = build(kind).eval()
    record.load(tmp_path / "model.safetensors", model=fresh)
    for copy in (fresh, pickle.loads(pickle.dumps(model))):
        assert_close(dict(copy(x)), dict(model(x)), atol=0, rtol=0)


def test_a_record_of_other_concepts_is_refused_and_changes_nothing(tmp_path):
    record.save(tmp_path / "model.safetensors", model=build("joint", [concepts.Binary("left", ["yes", "no"]), "up"]))
    model, x = build("joint"), torch.randn(3, 2)
    before = model(x)
    with pytest.raises(ValueError, match=r"another network.*\['yes', 'no'\]"):
        record.load(tmp_path / "model.safetensors", model=model)
    assert_close(dict(model(x)), dict(before), atol=0, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_exact_inference_on_a_model_averages_its_corrected_predictions(kind):
    model, x = build(kind).double().eval(), torch.randn(4, 2).double()
    prior, expected = model(x), 0
    for left, up in itertools.product(["no", "yes"], repeat=2):
        chance = prior.probability("left", left) * prior.probability("up", up)
        expected += chance[:, None] * model(x, do={"left": left, "up": up})["both"]
    assert_close(ExactInference(model.network)("both", {"input": x})["both"], expected)


@pytest.mark.parametrize("kind", ["joint", "CEM", "graph", "C2BM"])
def test_all_kinds_of_variable_and_missing_labels(kind):
    names = [Categorical("left", list("abc")), Ordinal("up", list("wxyz"))] + [Continuous("mass")] * (kind != "CEM")
    options = {"parents": {"both": [name.name for name in names], "up": "left"}} if kind in ("graph", "C2BM") else {}
    model, x = build(kind, names, Continuous("both"), **options), torch.randn(3, 2)
    labels = {"left": ["a", None, "c"], "up": torch.tensor([3, 0, -1]), "both": [0.5, None, 1.0]}
    model.loss(x, labels).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
    assert [list(model(x)[name].shape) for name in labels] == [[3, 3], [3, 4], [3]]


def test_the_bottlenecks_loss_is_the_papers():
    model, (x, labels) = build("joint", concept_weight=3), quadrants(5)
    layer = {name: model.network.node(name).conditional for name in labels}
    logits = torch.cat([layer[name](model.backbone(x)) for name in NAMES], 1)
    truths = torch.stack([labels[name] for name in NAMES], 1).float()

    def loss(bottleneck):
        task = functional.binary_cross_entropy_with_logits(layer["both"](bottleneck)[:, 0], labels["both"].float())
        return task + 3 * functional.binary_cross_entropy_with_logits(logits, truths)

    assert_close(model.loss(x, labels), loss(logits.sigmoid()))
    model.teacher_forcing = 1
    assert_close(model.loss(x, labels), loss(truths))
    assert_close(model.eval().loss(x, labels), loss(logits.sigmoid()))


def test_a_confident_mistake_still_has_a_gradient():
    model = concepts.ConceptBottleneck(nn.Identity(), 1, "a", "task")
    layer = model.network.node("a").conditional
    layer.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([300.0])})
    loss = model.loss(torch.zeros(1, 1), {"a": "no"})
    loss.backward()
    assert loss.item() == 300 and layer.bias.grad.item() == 1


def test_a_correction_travels_down_the_graph_only():
    model, x = build("graph", parents={"up": "left", "both": "up"}), torch.randn(3, 2)
    before, upstream, midway = model(x), model(x, do={"left": "yes"}), model(x, do={"up": "yes"})
    assert (upstream["up"] != before["up"]).all() and (upstream["both"] != before["both"]).all()
    assert torch.equal(midway["left"], before["left"])
    with pytest.raises(ValueError, match="did you mean 'left'"):
        build("graph", parents={"both": "lfet"})


@pytest.mark.parametrize("kind", ["DCR", "CMR"])
def test_the_reasoners_find_the_rules_of_xor(kind):
    model, (x, labels) = trained(build(kind), torch.logical_xor, 150), quadrants(100, torch.logical_xor)
    rules = model.rules(x[labels["both"]])["both"]
    expected = [
        "both <- left and not up" if left else "both <- up and not left" for left in labels["left"][labels["both"]]
    ]
    assert list(map(str, rules)) == expected


def test_the_memorys_listed_rules_are_those_that_decide():
    model, (x, labels) = build("CMR", rules=1).eval(), quadrants(30)
    (rule,) = model.rules()["both"]
    holds = [
        all(labels[name][row] for name in rule.present) and not any(labels[name][row] for name in rule.absent)
        for row in range(30)
    ]
    answer = model(x, do={name: labels[name] for name in NAMES})
    assert_close(answer.probability("both", "yes"), torch.tensor(holds).float())
    assert 0 < sum(holds) < 30
    with pytest.raises(TypeError, match="one Binary for each state"):
        build("CMR", [Categorical("colour", ["red", "blue"])])


@pytest.mark.parametrize("kind", ["joint", "CEM"])
def test_a_model_is_one_graph_to_the_tracer(kind):
    model, x = build(kind), torch.randn(3, 2)
    assert_close(dict(torch.compile(model, backend="eager", fullgraph=True)(x)), dict(model(x)))


def test_so_is_one_with_a_plate():
    model, x = concepts.ConceptBottleneck(nn.Identity(), 2, concepts.Plate("both", NAMES), "task"), torch.randn(3, 2)
    assert_close(dict(torch.compile(model, backend="eager", fullgraph=True)(x)), dict(model(x)))


def test_a_compiled_backbone_runs_our_kernels():
    backbone = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Flatten())
    model, x = concepts.ConceptBottleneck(backbone, 32, NAMES, "both"), torch.randn(4, 2, 6)
    labels = quadrants(4)[1]
    expected = torch.autograd.grad(model.loss(x, labels), list(model.parameters()))
    fuseline.compile(model.backbone)
    with recording() as events:
        assert_close(torch.autograd.grad(model.loss(x, labels), list(model.parameters())), expected)
    assert Ran(events).kernels()


def test_the_example_solves_xor_with_embeddings():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "concept_embeddings.py"))
    assert example["accuracy"](example["xor"], example["MODELS"]["CEM"], seed=0, epochs=10) > 95
    for data in example["DATA"].values():
        assert math.isclose(data()[2].float().mean(), 0.45, abs_tol=0.1)


def test_concepts_keep_their_states_and_their_order():
    with pytest.raises(TypeError, match=r"Categorical\(name, states\)"):
        concepts.ConceptBottleneck(nn.Identity(), 2, {"colour": ["red", "green", "blue"]}, "both")
    with pytest.raises(TypeError, match="a set has none"):
        concepts.ConceptBottleneck(nn.Identity(), 2, set(NAMES), "both")
    with pytest.raises(TypeError, match="a set has none"):
        concepts.GraphBottleneck(nn.Identity(), 2, NAMES, "both", {"both": set(NAMES)})
