import inspect
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline import concepts, record
from fuseline.concepts import Binary, Embedding, ExactInference, Lazy, Network, Node, Ordinal, Plate, Potential, rebuild

PARENTS = {"y": ["a", "b"]}
MODELS = {
    "hybrid": partial(concepts.ConceptBottleneck, residual=2, hidden=3),
    "CEM": partial(concepts.ConceptEmbeddingModel, size=3),
    "graph": partial(concepts.GraphBottleneck, parents=PARENTS),
    "C2BM": partial(concepts.CausalBottleneck, parents=PARENTS),
    "DCR": partial(concepts.DeepConceptReasoner, temperature=3),
    "CMR": partial(concepts.ConceptMemoryReasoner, rules=2),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def convolution():
    return nn.Sequential(nn.Conv1d(1, 4, 2), nn.Flatten())


def assert_same(rebuilt, model, x):
    assert type(rebuilt) is type(model) and not rebuilt.training
    assert len(list(rebuilt.parameters())) == len(list(model.parameters()))
    assert_close(dict(rebuilt(x)), dict(model.eval()(x)), rtol=0, atol=0)


@pytest.mark.parametrize("listed", [partial(Plate, "marks"), iter, numpy.array], ids=["plate", "iterator", "array"])
@pytest.mark.parametrize("kind", MODELS)
def test_each_model_comes_back_from_its_backbone_alone(kind, listed, path):
    model = MODELS[kind](convolution(), 4, listed(["a", "b"]), "y")
    model.concept_weight = 7
    record.save(path, model=model)
    assert_same(rebuilt := rebuild(path, convolution()), model, torch.randn(3, 1, 2))
    assert (rebuilt.concept_weight, rebuilt.teacher_forcing) == (7, model.teacher_forcing)
    record.save(path, model=rebuilt)
    assert_same(rebuild(path, convolution()), model, torch.randn(3, 1, 2))


def test_a_network_needs_nothing_for_tables_and_plain_layers(lawn, neural, path):
    shared = nn.Linear(1, 1, bias=False)
    nodes = [Node(Binary("a")), Node(Binary("b"), "a", shared), Node(Binary("c"), "b", nn.Sequential(shared, shared))]
    nodes.append(Node(concepts.MultivariateNormal("v", 2, independent=True), (), Lazy(nn.Linear)))
    markov = Network(nodes, potentials=[Potential(["a", "c"], [[0, 1], [2, 3]]), Potential("b", Lazy(nn.Linear))])
    for network, seen in ((lawn, {}), (neural, {"x": torch.randn(2, 3).double()}), (markov, {})):
        record.save(path, model=ExactInference(network), precision=record.DoublePrecisionSettings())
        rebuilt = rebuild(path)
        assert rebuilt.variables == network.variables and len(list(rebuilt.parameters())) == len(
            list(network.parameters())
        )
        assert_close(*(dict(ExactInference(each)(None, seen)) for each in (rebuilt, network)), rtol=0, atol=0)


class Squared(nn.Linear):
    def forward(self, x):
        return super().forward(x).square()


class Mine(concepts.ConceptModel):
    def __init__(self, backbone, names):
        super().__init__(backbone, 4, [Node(Binary(name), "features", nn.Linear(4, 1)) for name in names], names[-1])


def test_what_a_record_cannot_describe_is_asked_for_by_name(path):
    nodes = [Node(Binary("a"), "features", Squared(4, 1)), Node(Binary("y"), "a", Lazy(nn.Linear))]
    record.save(path, model=(model := concepts.ConceptModel(convolution(), 4, nodes, "y")))
    with pytest.raises(record.RecordError, match=r"holds a Conv1d.*backbone="):
        rebuild(path)
    with pytest.raises(record.RecordError, match=r"holds a Squared.*modules=\{'a': ...\}"):
        rebuild(path, convolution())
    with pytest.raises(ValueError, match="'yy' is not a module of this record; did you mean 'y'"):
        rebuild(path, convolution(), modules={"a": Squared(4, 1), "yy": nn.Identity()})
    assert_same(rebuild(path, convolution(), modules={"a": Squared(4, 1)}), model, torch.randn(3, 1, 2))


def test_a_subclass_or_a_replaced_conditional_is_never_taken_for_the_original(path):
    model, x = Mine(nn.Linear(2, 4), ["a", "y"]).double(), torch.randn(3, 2).double()
    model.network.node("a").conditional = Squared(4, 1).double()
    record.save(path, model=model, precision=record.DoublePrecisionSettings())
    with pytest.raises(record.RecordError, match="needs your class 'Mine'"):
        rebuild(path)
    with pytest.raises(record.RecordError, match="another conditional for 'a'"):
        rebuild(path, classes=[Mine])
    assert_same(rebuild(path, classes=[Mine], modules={"a": Squared(4, 1)}), model, x)


def test_a_model_inside_another_module_and_with_a_compiled_backbone_is_found(path):
    model = concepts.ConceptBottleneck(convolution(), 4, ["a"], "y")
    fuseline.compile(model.backbone)
    record.save(path, model=nn.ModuleDict({"model": model, "other": nn.Linear(2, 2)}))
    assert_close(list(rebuild(path, convolution()).parameters()), list(model.parameters()))
    record.save(
        path, model=nn.ModuleDict({"first": model, "second": concepts.ConceptBottleneck(convolution(), 4, "a", "y")})
    )
    with pytest.raises(record.RecordError, match=r"several, under 'first\.', 'second\.'"):
        rebuild(path, convolution())


def test_a_record_without_a_description_loads_as_before():
    path = Path(__file__).with_name("without-recipe.safetensors")
    model = concepts.ConceptEmbeddingModel(
        nn.Linear(2, 3), 3, ["left", Ordinal("grade", ["low", "mid", "high"])], "y", size=2
    )
    extra = record.load(path, model)
    assert_close(model.eval()(extra["x"])["y"], extra["y"])
    with pytest.raises(record.RecordError, match=r"no description.*call record\.load"):
        rebuild(path, nn.Linear(2, 3))


@pytest.mark.parametrize("damage", ["layer", "model", "class", "version", "shape"])
def test_a_damaged_description_is_refused_before_it_takes_memory(damage, path):
    model = concepts.ConceptBottleneck(nn.Linear(2, 4), 4, ["a"], "y")

    def spoil(module, state, *_):
        recipe = state["network._extra_state"][-1]
        made = recipe["model"]
        target, key, value = {
            "layer": (made["arguments"][0], "arguments", [10**6, 10**6]),
            "model": (made["arguments"], 1, 10**12),
            "class": (made, "class", "Popen"),
            "version": (recipe, "version", 2),
            "shape": (made, "arguments", None),
        }[damage]
        target[key] = value

    model.register_state_dict_post_hook(spoil)
    record.save(path, model=model)
    with pytest.raises(record.RecordError, match=r"is damaged|your class 'Popen'|upgrade Fuseline|cannot be rebuilt"):
        rebuild(path)


def test_an_input_keeps_its_size(path):
    record.save(path, model=Network([Node(Embedding("x", 3)), Node(Binary("a"), "x", Lazy(nn.Linear))]))
    assert rebuild(path).variable("x") == Embedding("x", 3)


def test_a_plate_keeps_the_layer_that_was_sized_for_it(path):
    nodes = [Node(Plate("marks", ["a", "b"]), "features", Lazy(nn.Linear)), Node(Binary("y"), "marks", Lazy(nn.Linear))]
    record.save(path, model=(model := concepts.ConceptModel(convolution(), 4, nodes, "y")))
    assert_same(rebuild(path, convolution()), model, torch.randn(3, 1, 2))
    second = concepts.ConceptModel(model.backbone, 4, nodes, "y")
    assert set(second.parameters()) == set(model.parameters())


@pytest.mark.parametrize("precision", [record.PrecisionSettings, record.DoublePrecisionSettings])
@pytest.mark.parametrize("whole", [True, False], ids=["model", "network"])
def test_each_part_comes_back_in_its_own_dtype(whole, precision, path):
    def backbone():
        return nn.Sequential(nn.Linear(2, 4), concepts.ConceptWhitening(4, ["a"]))

    model = concepts.ConceptBottleneck(backbone(), 4, ["a"], "y").bfloat16()
    model.backbone[1].float().measure(torch.randn(20, 4))
    saved = model if whole else model.network
    record.save(path, model=saved, precision=precision)
    rebuilt = rebuild(path, modules={"backbone" if whole else "features": backbone()})
    assert_close(*([*each.parameters(), *each.buffers()] for each in (rebuilt, saved)), rtol=0, atol=0)


def test_lightning_finds_the_arguments_of_every_subclass(path):
    import lightning

    class Parent(concepts.ConceptBottleneck, lightning.LightningModule):
        def __init__(self, width):
            super().__init__(nn.Linear(2, width), width, ["a"], "y")
            self.save_hyperparameters()

    class Child(Parent):
        def __init__(self, model, width):
            super().__init__(width)

    model = Child(model="small", width=3)
    assert model.hparams == {"model": "small", "width": 3}
    assert (
        inspect.getfullargspec(Child.__init__).args[1:]
        == list(inspect.signature(Child).parameters)
        == ["model", "width"]
    )
    record.save(path, model=model)
    assert_same(rebuild(path, classes=[Child]), model, torch.randn(3, 2))


def test_a_compiled_network_and_a_setting_from_numpy_are_saved(path):
    model = concepts.ConceptBottleneck(nn.Linear(2, 4), 4, ["a"], "y")
    model.network, model.teacher_forcing = torch.compile(model.network), numpy.linspace(0, 1, 5)[1]
    record.save(path, model=model)
    assert rebuild(path).teacher_forcing == 0.25
