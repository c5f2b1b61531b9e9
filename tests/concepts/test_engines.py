import copy
import io
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import (
    AncestralInference,
    Answer,
    BaseInference,
    BeliefPropagationInference,
    Binary,
    Continuous,
    Embedding,
    ExactInference,
    ForwardInference,
    ImportanceInference,
    ImpossibleEvidenceError,
    Network,
    Node,
    Question,
    RejectionInference,
    Table,
    read_bif,
)

SAMPLERS = [AncestralInference, ImportanceInference, RejectionInference]
ENGINES = [ExactInference, ForwardInference, BeliefPropagationInference, *SAMPLERS]
MIXED = {"wet": ["yes", "no", None], "sky": {"clear": 0.2, "cloudy": 0.9, "stormy": 0.5}}, {"sprinkler": [0.3, None, 1]}


def assert_within_sampling_error(answer, exact):
    for name, chances in exact.items():
        deviation = (chances * (1 - chances).abs() / answer.effective_samples[:, None]).sqrt()
        assert ((answer[name] - chances).abs() <= 4.5 * deviation + 1e-12).all(), name
    assert ((answer.log_evidence - exact.log_evidence).abs() <= 4.5 / answer.effective_samples.sqrt()).all()


@pytest.mark.parametrize("kind", ENGINES)
def test_engines_are_ordinary_modules(lawn, kind):
    def ask(engine):
        torch.manual_seed(1)
        return engine(["rain"], evidence={"sky": ["cloudy", "stormy"]}, do={"sprinkler": "on"})["rain"]

    engine, seen = kind(lawn), []
    with engine.register_forward_hook(lambda _, arguments, answer: seen.append(list(answer))):
        expected = ask(engine)
    assert seen == [["rain"]]
    assert_close(expected[:, 1], torch.tensor([0.4, 0.9]).double(), atol=0.02, rtol=0)
    assert_close(ask(pickle.loads(pickle.dumps(engine))), expected)
    assert_close(ask(copy.deepcopy(engine).float()), expected.float())

    other, file = copy.deepcopy(engine), io.BytesIO()
    for weight in other.parameters():
        nn.init.zeros_(weight)
    torch.save(engine.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(ask(other), expected)


@pytest.mark.parametrize("kind", [ExactInference, partial(ImportanceInference, samples=100)])
def test_engines_compile(kind):
    engine = kind(Network([Node(Embedding("x")), Node(Binary("a"), "x", nn.Linear(2, 1))]))
    traced = []

    def backend(graph, inputs):
        traced.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(engine, backend=backend)
    for seen in (torch.tensor([1, -1]), torch.tensor([-1, 0])):
        evidence, answers = {"x": torch.randn(2, 2), "a": seen}, []
        for run in (engine, compiled):
            torch.manual_seed(1)
            answers.append(run("a", evidence)["a"])
        assert_close(*answers)
    # Reading evidence, eliminating and averaging stay out of the graphs.
    assert traced
    assert not {"long", "amax"} & set(traced)


def test_a_query_does_not_load_the_tracer():
    script = (
        "import sys; from fuseline.concepts import *\n"
        "ExactInference(Network([Node(Binary('a'), (), Table([0.5, 0.5]))]))('a', {'a': 'yes'})\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", ENGINES)
def test_an_empty_batch_gets_an_empty_answer(lawn, kind):
    assert kind(lawn)("wet", {"sky": []})["wet"].shape == (0, 2)


def test_a_users_engine(lawn):
    class Uniform(BaseInference):
        def query(self, variables=None, evidence=None, do=None):
            question = Question(self.network, variables, evidence, do)
            sizes = {name: len(self.network.states(name)) for name in question.variables}
            return Answer({n: torch.full((question.rows, k), 1 / k) for n, k in sizes.items()}, self.network.variables)

    assert Uniform(lawn)("wet", {"rain": ["yes", "no"]}).probability("wet", "yes").tolist() == [0.5, 0.5]
    with pytest.raises(TypeError, match="abstract"):
        BaseInference(lawn)


@pytest.mark.parametrize("kind", [ImportanceInference, RejectionInference])
def test_samplers_converge(lawn, kind):
    exact = ExactInference(lawn)(None, *MIXED)
    answer = kind(lawn, 100_000)(None, *MIXED)
    assert answer.effective_samples.min() > 10_000
    assert_within_sampling_error(answer, exact)


def test_ancestral_sampling_converges(lawn):
    question = None, {"sky": MIXED[0]["sky"]}, MIXED[1]
    answer = AncestralInference(lawn, 50_000)(*question)
    assert answer.effective_samples.tolist() == pytest.approx([50_000] * 3)
    assert_within_sampling_error(answer, ExactInference(lawn)(*question))


def test_importance_sampling_converges_with_modules_and_continuous_evidence(neural):
    evidence = {"x": torch.randn(2, 3).double(), "size": [0.4, None], "y": [None, "q"]}
    calls = []
    neural.node("h").conditional.register_forward_hook(lambda _, inputs, output: calls.append(len(output)))
    answer = ImportanceInference(neural, 50_000)(["a", "b", "y"], evidence)
    assert calls == [2]
    assert_within_sampling_error(answer, ExactInference(neural)(["a", "b", "y"], evidence))
    with pytest.raises(ValueError, match="continuous 'size'; use ImportanceInference"):
        RejectionInference(neural)("a", evidence)


def test_importance_sampling_finds_a_gaussian_posterior():
    layers = [nn.Linear(1, 2), nn.Linear(1, 2)]
    for layer in layers:
        layer.load_state_dict({"weight": torch.tensor([[1.0], [0]]), "bias": torch.zeros(2)})
    network = Network(
        [Node(Continuous("a")), Node(Continuous("b"), "a", layers[0]), Node(Continuous("c"), "b", layers[1])]
    )
    answer = ImportanceInference(network, 100_000)("b", {"a": 1.0, "c": 3.0}, {"b": [None, 5.0]})
    assert answer["b"].tolist() == pytest.approx([2, 5], abs=0.02)
    expected = [-1 - math.log(4 * math.pi) / 2, -2 - math.log(2 * math.pi) / 2]
    assert answer.log_evidence.tolist() == pytest.approx(expected, abs=0.02)


def test_the_estimate_of_the_evidence_is_unbiased_with_two_samples(lawn):
    evidence = {"wet": torch.tensor([[0.1, 0.9]]).expand(40_000, 2)}
    estimates = ImportanceInference(lawn, 2)([], evidence).log_evidence.exp()
    exact = ExactInference(lawn)([], {"wet": evidence["wet"][:1]}).log_evidence.exp().item()
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / 200


def test_samplers_say_when_they_have_little_or_nothing(lawn):
    with pytest.warns(UserWarning, match="rows 1 rest on as few as"):
        RejectionInference(lawn, 1000)("wet", {"sky": [None, "stormy"], "sprinkler": [None, "on"]})
    for kind in (ImportanceInference, RejectionInference):
        with pytest.raises(ImpossibleEvidenceError, match=r"row 0.*too rare for 100 samples"):
            kind(lawn, 100)("wet", {"sky": "clear", "rain": "yes"})


def test_draws_follow_the_joint(lawn):
    draws = AncestralInference(lawn, 40_000).sample(["rain", "sprinkler"])
    counts = torch.bincount((2 * draws["rain"] + draws["sprinkler"]).flatten()).view(1, 2, 2)
    assert_close(counts.double() / 40_000, ExactInference(lawn).joint(["rain", "sprinkler"]), atol=0.01, rtol=0)


def test_a_temperature_gives_gradients_and_leaves_the_draws_whole(lawn):
    answers = []
    for temperature in (None, 0.3):
        torch.manual_seed(0)
        answers.append(AncestralInference(lawn, 20_000, temperature)("rain")["rain"])
    assert_close(*answers)
    assert not answers[0].requires_grad
    logits = lawn.node("rain").conditional.logits
    slopes = [torch.autograd.grad(p[0, 1], logits)[0] for p in (answers[1], ExactInference(lawn)("rain")["rain"])]
    assert_close(*slopes, atol=0.01, rtol=0)


@pytest.mark.parametrize("kind", [ForwardInference, AncestralInference])
def test_forward_engines_refuse_evidence_that_should_flow_back(lawn, kind):
    for evidence in (
        {"rain": "yes"},
        {"rain": "yes", "sky": ["stormy", None]},
        {"rain": "yes", "sky": MIXED[0]["sky"]},
    ):
        with pytest.raises(ValueError, match=r"evidence on 'rain' inform 'sky'.*do= if you mean to set"):
            kind(lawn)("sprinkler", evidence)


def test_forward_is_exact_where_parents_are_certain_or_independent(lawn):
    evidence = {"sky": ["stormy", "cloudy"], "rain": torch.tensor([[0.5, 0.25], [math.nan] * 2])}
    answer, exact = (
        kind(lawn)(None, evidence, {"sprinkler": [None, 0.5]}) for kind in (ForwardInference, ExactInference)
    )
    assert_close(dict(answer), dict(exact))
    assert_close(answer.log_evidence, exact.log_evidence)


def test_teacher_forcing_is_drawn_for_each_row_and_variable():
    coin = partial(Table, [0.5, 0.5])
    network = Network(
        [
            Node(Binary("a"), (), coin()),
            Node(Binary("b"), (), coin()),
            Node(Embedding("seen", 2), ["a", "b"], nn.Identity()),
        ]
    )
    labels = {"a": torch.ones(8000, dtype=torch.long), "b": torch.arange(8000) % 2 * 2 - 1}
    answer = ForwardInference(network)(["a", "seen"], labels=labels, teacher_forcing=0.25)
    forced = (answer["seen"] == 1).float()
    assert (answer["a"] == 0.5).all() and not forced[::2, 1].any()
    assert forced[1::2].mean(0).tolist() == pytest.approx([0.25, 0.25], abs=0.03)
    assert forced[1::2].prod(1).mean() == pytest.approx(1 / 16, abs=0.015)
    assert answer.log_likelihoods["b"][:2].tolist() == pytest.approx([0, math.log(0.5)])


@pytest.mark.parametrize("damping", [0, 0.3])
def test_belief_propagation_is_exact_on_a_tree_gradients_included(lawn, damping):
    engines = BeliefPropagationInference(lawn, damping=damping, tolerance=1e-10), ExactInference(lawn)
    answer, exact = (engine(None, MIXED[0], {"sprinkler": 0.3}) for engine in engines)
    assert answer.converged.tolist() == [True] * 3 and answer.log_evidence is None
    assert_close(dict(answer), dict(exact))
    logits = lawn.node("wet").conditional.logits
    assert_close(*(torch.autograd.grad(one["sky"][:, 0].sum(), logits) for one in (answer, exact)))


def test_belief_propagation_reports_rows_that_have_not_settled(lawn):
    with pytest.warns(UserWarning, match="not converged in rows 0, 1 after 2 iterations"):
        answer = BeliefPropagationInference(lawn, iterations=2)(None, {"wet": ["yes", None]})
    assert answer.converged.tolist() == [False, False]
    with pytest.raises(ImpossibleEvidenceError, match="row 1"):
        BeliefPropagationInference(lawn)("wet", {"sky": ["stormy", "clear", None], "rain": ["yes", "yes", None]})


def test_all_engines_that_take_it_give_evidence_one_meaning(networks):
    network = read_bif(networks / "asia.bif")
    for engine in (
        BeliefPropagationInference(network),
        ImportanceInference(network, 10**5),
        RejectionInference(network, 10**5),
    ):
        assert engine("lung", {"xray": "yes"}).probability("lung", "yes").item() == pytest.approx(0.4887, abs=0.015)


@pytest.mark.parametrize("kind", [ExactInference, ForwardInference, AncestralInference])
def test_nan_from_a_module_reaches_its_row_alone(neural, kind):
    x = torch.tensor([[0, 1, 2], [0, math.nan, 2]]).double()
    answer = kind(neural)("y", {"x": x})
    assert answer["y"].isnan().all(1).tolist() == [False, True] and answer.likeliest("y")[1] is None


@pytest.mark.parametrize("kind", ENGINES)
def test_a_float32_module_reads_a_float64_table(kind):
    prior = Table([0.0, 1.0], torch.float64)
    network = Network([Node(Binary("a"), (), prior), Node(Binary("b"), "a", nn.Linear(1, 1))])
    assert kind(network)("b")["b"].dtype == torch.float32


@pytest.mark.parametrize("kind", ENGINES)
def test_evidence_is_not_taken_for_names_nor_a_set_for_rows(lawn, kind):
    with pytest.raises(TypeError, match="values go in evidence= or do="):
        kind(lawn)({"sky": "clear"})
    with pytest.raises(TypeError, match="To see one of several states"):
        kind(lawn)("wet", {"sky": {"clear", "cloudy"}})


def test_a_set_is_refused_only_where_order_matters(lawn):
    assert set(ExactInference(lawn)({"wet", "rain"})) == {"wet", "rain"}
    with pytest.raises(TypeError, match="a set has none"):
        ExactInference(lawn).joint({"wet", "rain"})
    with pytest.raises(TypeError, match="a set has none"):
        Node(Binary("c"), {"a", "b"}, nn.Linear(2, 1))


def test_counts_are_whole_numbers(lawn):
    assert BeliefPropagationInference(lawn, iterations=1e2)("wet").converged.all()
    with pytest.raises(ValueError, match="whole number above zero"):
        ImportanceInference(lawn, 0.5)
