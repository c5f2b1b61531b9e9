"""Guides, in the variational engine and as proposals. Exact inference and closed forms are the references."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn
from torch.testing import assert_close

from fuseline import record
from fuseline.concepts import (
    Binary,
    Categorical,
    Continuous,
    Embedding,
    ExactInference,
    ImportanceInference,
    ImpossibleEvidenceError,
    Lazy,
    MultivariateNormal,
    Network,
    Node,
    Plate,
    Potential,
    Table,
    VariationalInference,
)

LINEAR = Lazy(nn.Linear)
table = partial(Table, dtype=torch.float64)


def proposing(network, guide, samples=100):
    return ImportanceInference(network, samples, proposal=guide)


BOTH = pytest.mark.parametrize("kind", [VariationalInference, proposing])


def linear(weight, bias):
    weight = torch.as_tensor(weight, dtype=torch.float64)
    layer = nn.Linear(weight.shape[1], len(weight), dtype=torch.float64)
    layer.load_state_dict({"weight": weight, "bias": torch.as_tensor(bias, dtype=torch.float64)})
    return layer


def random_node(variable, parents, sharpness=1.0):
    logits = sharpness * torch.randn(*(len(each.states) for each in (*parents, variable)), dtype=torch.float64)
    return Node(variable, [parent.name for parent in parents], Table(logits.softmax(-1)))


A, B, C, D = Categorical("a", list("pqr")), Binary("b"), Binary("c"), Categorical("d", list("xyz"))
SEEN = {"d": ["x", "y", "z"]}


@pytest.fixture
def diamond():
    return Network([random_node(A, []), random_node(B, [A]), random_node(C, [A]), random_node(D, [B, C])])


def backwards(last=(B, C)):
    """Its edges run against the diamond's, and by default it can hold the posterior given d."""
    return [random_node(C, [D]), random_node(B, [C, D]), random_node(A, last)]


def posterior_guide(network):
    joint, nodes = ExactInference(network).joint, []
    for variable, parents in [(C, ["d"]), (B, ["c", "d"]), (A, ["b", "c"])]:
        chances = joint([*parents, variable.name])[0]
        nodes.append(Node(variable, parents, Table(chances / chances.sum(-1, keepdim=True))))
    return nodes


def enumerated(network, guide):
    """The bound given each state of d, its standard deviation in one draw, and the guide's marginal of a."""
    joint = ExactInference(network).joint(list("dabc"))[0]
    guessed = ExactInference(guide).joint(list("abc"), SEEN)
    terms = joint.log() - guessed.log()
    bound = (guessed * terms).sum((1, 2, 3))
    return bound, ((guessed * terms.square()).sum((1, 2, 3)) - bound.square()).sqrt(), guessed.sum((2, 3))


def fit(engine, evidence, steps, rate):
    optimizer = torch.optim.Adam(engine.guide.parameters(), rate, betas=(0.8, 0.99))
    for _ in range(steps):
        optimizer.zero_grad()
        (-engine([], evidence).bound.mean()).backward()
        optimizer.step()


def assert_converged(answer, exact):
    for name, chances in exact.items():
        deviation = (chances * (1 - chances).abs() / answer.effective_samples[:, None]).sqrt()
        assert ((answer[name] - chances).abs() <= 4.5 * deviation + 1e-12).all(), name
    assert ((answer.log_evidence - exact.log_evidence).abs() <= 4.5 / answer.effective_samples.sqrt()).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gradients", [False, True])
def test_the_bound_is_that_of_enumeration_and_below_the_evidence(diamond, seed, gradients):
    torch.manual_seed(seed)
    engine = VariationalInference(diamond, backwards(), samples=20_000)
    with torch.set_grad_enabled(gradients):
        answer = engine("a", SEEN)
    bound, deviation, marginal = enumerated(diamond, engine.guide)
    error = 4.5 * deviation / math.sqrt(engine.samples)
    assert ((answer.bound - bound).abs() < error).all()
    assert (answer.bound + error < ExactInference(diamond)([], SEEN).log_evidence).all()
    assert_close(answer["a"], marginal, atol=4.5 * 0.5 / math.sqrt(engine.samples), rtol=0)


@pytest.mark.parametrize("temperature", [None, 0.5])
def test_one_draw_from_the_posterior_meets_the_evidence(diamond, temperature):
    engine = VariationalInference(diamond, posterior_guide(diamond), samples=1, temperature=temperature)
    assert_close(engine([], SEEN).bound, ExactInference(diamond)([], SEEN).log_evidence, atol=1e-12, rtol=0)


def test_training_closes_the_gap_only_where_the_family_holds_the_posterior(diamond):
    evidence, gaps = ExactInference(diamond)([], SEEN).log_evidence, []
    for guide in (backwards(), backwards(last=[D])):
        engine = VariationalInference(diamond, guide, samples=64)
        fit(engine, SEEN, 120, 0.15)
        gaps.append(evidence - enumerated(diamond, engine.guide)[0])
    assert gaps[0].min() >= 0 and gaps[0].max() < 1e-3 and gaps[1].min() > 1e-2


@pytest.mark.parametrize("samples", [1, 2])
def test_gradients_of_the_bound_and_of_marginals_are_unbiased(diamond, samples):
    engine, repeats = VariationalInference(diamond, backwards(), samples=samples), 40_000
    answer, weights = engine("a", {"d": torch.arange(3).repeat(repeats)}), list(engine.parameters())
    bound, _, marginal = enumerated(diamond, engine.guide)
    for drawn, exact in [(answer.bound, bound), (answer["a"][:, 0], marginal[:, 0])]:
        found, expected = (
            torch.autograd.grad(each.mean(), weights, retain_graph=True, materialize_grads=True)
            for each in (drawn, exact)
        )
        assert max(gradient.abs().max() for gradient in expected) > 0.03
        assert_close(found, expected, atol=0.01, rtol=0)


def test_a_variable_that_the_guide_leaves_out_is_drawn_from_the_network_and_trains(diamond):
    engine = VariationalInference(diamond, [random_node(B, [A, D])], samples=50_000)
    whole = Network([Node(D), diamond.node("a"), diamond.node("c"), engine.guide.node("b")])
    found, expected = engine([], SEEN).bound, enumerated(diamond, whole)[0]
    assert_close(found, expected, atol=0.03, rtol=0)
    gradients = [torch.autograd.grad(each.mean(), list(engine.parameters())) for each in (found, expected)]
    assert_close(*gradients, atol=0.01, rtol=0)


@pytest.fixture
def factors():
    """A linear normal model, its posterior as a guide, rows of data, and their evidence and posterior mean."""
    z, x = MultivariateNormal("z", 2, independent=True), MultivariateNormal("x", 3, independent=True)
    loadings, seen = torch.tensor([[1, 0.8], [0.5, 1], [1, 1]]).double(), torch.randn(4, 3).double()
    noise = linear(torch.cat([loadings, torch.zeros(3, 2)]), [0] * 3 + [math.log(0.5)] * 3)
    network = Network([Node(z, (), LINEAR), Node(x, "z", noise)]).double()
    covariance = (torch.eye(2) + 4 * loadings.T @ loadings).inverse()
    gain, factor = 4 * covariance @ loadings.T, torch.linalg.cholesky(covariance)
    layer = linear(torch.cat([gain, torch.zeros(3, 3)]), [0, 0, *factor.diag().log(), factor[1, 0]])
    marginal = distributions.MultivariateNormal(torch.zeros(3).double(), loadings @ loadings.T + torch.eye(3) / 4)
    return network, [Node(MultivariateNormal("z", 2), "x", layer)], seen, marginal.log_prob(seen), seen @ gain.T


def test_a_normal_posterior_meets_the_evidence_in_the_rows_that_have_some(factors):
    network, guide, seen, evidence, means = factors
    seen[1] = math.nan
    answer, rest = VariationalInference(network, guide, samples=3)("z", {"x": seen}), [0, 2, 3]
    assert_close(answer.bound[rest], evidence[rest], atol=1e-12, rtol=0)
    assert_close(answer["z"][rest], means[rest])
    assert answer.log_likelihoods["x"][1] == 0
    answer.bound.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in guide[0].parameters())


@pytest.mark.parametrize("independent", [False, True])
def test_a_trained_normal_guide_leaves_the_gap_that_its_family_must(factors, independent):
    network, _, seen, evidence, _ = factors
    guide = [Node(MultivariateNormal("z", 2, independent=independent), "x", LINEAR)]
    engine, data = VariationalInference(network, guide, samples=8), {"x": torch.randn(32, 3)}
    fit(engine, data, 150, 0.05)
    fit(engine, data, 50, 0.005)
    engine.samples = 20_000
    gap = evidence - engine([], {"x": seen}).bound
    # The best independent guide has the diagonal of the posterior's precision, [[10, 9.2], [9.2, 11.56]].
    least = -0.5 * math.log(1 - 9.2**2 / (10 * 11.56)) if independent else 0
    assert_close(gap, torch.full_like(gap, least), atol=0.03, rtol=0)


def test_a_normal_proposal_converges_and_beats_the_prior(factors):
    network, guide, seen, evidence, means = factors
    answer, plain = (ImportanceInference(network, 20_000, proposal=each)("z", {"x": seen}) for each in (guide, None))
    assert_close(answer.log_evidence, evidence, atol=0.01, rtol=0)
    assert_close(answer["z"], means, atol=0.02, rtol=0)
    # Nine draws in ten come from the posterior itself.
    assert plain.effective_samples.max() < 0.9 * 20_000 < answer.effective_samples.min()


def test_numbers_that_are_seen_or_set_in_some_rows():
    z, x = Continuous("z"), Continuous("x")
    network = Network([Node(z, (), LINEAR), Node(x, "z", linear([[1], [0]], [0, 0]))]).double()
    guide = [Node(z, "x", linear([[0.5], [0]], [0, math.log(0.5) / 2]))]
    evidence, do = {"x": 1.0, "z": [None, 2.0, None]}, {"z": [None, None, 3.0]}
    expected = -torch.tensor([0.25 + math.log(2) / 2, 2.5 + math.log(math.tau) / 2, 2], dtype=torch.float64)
    expected -= math.log(math.tau) / 2
    answer = VariationalInference(network, guide, samples=2)("z", evidence, do)
    assert_close((answer.bound, answer["z"]), (expected, torch.tensor([0.5, 2, 3]).double()))
    answer.bound.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in [*network.parameters(), *guide[0].parameters()])
    weighed = proposing(network, guide, 20_000)("z", evidence, do)
    assert_close((weighed.log_evidence, weighed["z"]), (expected, answer["z"]), atol=0.02, rtol=0)


@given(st.integers(0, 10_000))
def test_any_guide_bounds_and_proposes_for_any_mixture_of_evidence_and_do(seed):
    def some(variables):
        return [each for each in variables if torch.rand(()) < 0.5]

    def values(variables):
        """Whole states, soft ones and gaps."""
        found = {}
        for each in variables:
            soft = torch.randn(4, len(each.states), dtype=torch.float64).softmax(-1)
            found[each.name] = [
                torch.randint(-1, len(each.states), (4,)),
                soft.masked_fill(torch.rand(4, 1) < 0.3, math.nan),
                each.states[0],
            ][torch.randint(3, ())]
        return found

    torch.manual_seed(seed)
    variables = [A, B, C, D, Binary("e")]
    network = Network([random_node(each, some(variables[:place])) for place, each in enumerate(variables)])
    shuffled = [variables[place] for place in torch.randperm(5)]
    # A sharp guide gives some worlds so few draws that the spread of the weights cannot be estimated.
    guide = [random_node(each, some(shuffled[:place]), 0.4) for place, each in enumerate(shuffled)][
        torch.randint(5, ()) :
    ]
    do = values(some(some(variables)))
    evidence = values(each for each in some(variables) if each.name not in do)
    exact = ExactInference(network)(None, evidence, do)
    assert_converged(proposing(network, guide, 4000)(None, evidence, do), exact)
    # With one draw a row, the bound is the logarithm of an unbiased estimate of the evidence.
    rows, engine = len(exact.log_evidence), VariationalInference(network, guide, samples=1)
    many = [{n: v if isinstance(v, str) else torch.cat([v] * 4000) for n, v in each.items()} for each in (evidence, do)]
    if rows > 1:
        ratios = (engine([], *many).bound.view(-1, rows) - exact.log_evidence).exp()
        assert ((ratios.mean(0) - 1).abs() <= 6 * ratios.std(0) / math.sqrt(4000) + 1e-12).all()


def test_a_proposal_finds_evidence_that_is_too_rare_without_one():
    cause, sign = Binary("cause"), Binary("sign")
    network = Network(
        [Node(cause, (), table([1 - 1e-6, 1e-6])), Node(sign, "cause", table([[1 - 1e-6, 1e-6], [0, 1]]))]
    )
    exact = ExactInference(network)("cause", {"sign": "yes"})
    assert ImportanceInference(network)("cause", {"sign": "yes"})["cause"][0, 1] == 0
    # The last never proposes the cause.
    for chance in (0.5, 0.99, 0):
        guide = [Node(cause, (), table([1 - chance, chance]))]
        assert_converged(proposing(network, guide, 10_000)("cause", {"sign": "yes"}), exact)


def test_a_normal_proposal_in_the_wrong_place_still_converges(factors):
    network, _, seen, evidence, means = factors
    guide = [Node(network.variables["z"], "x", linear(torch.zeros(4, 3), [9, 9, -5, -5]))]
    answer = proposing(network, guide, 100_000)("z", {"x": seen})
    error = 4.5 / answer.effective_samples.sqrt()
    assert ((answer.log_evidence - evidence).abs() < error).all() and error.max() < 0.25
    assert ((answer["z"] - means).abs() < error[:, None]).all()


def test_zeros_in_the_network_suit_a_proposal_and_are_explained_by_the_bound(lawn):
    guide = [Node(lawn.variables[name], "wet", Lazy(Table)) for name in ("sky", "rain")]
    evidence = {"wet": ["yes", "no", None]}
    assert_converged(proposing(lawn, guide, 10_000)(None, evidence), ExactInference(lawn)(None, evidence))
    with pytest.raises(ValueError, match=r"minus infinity in rows 0.*rules out.*ImportanceInference"):
        VariationalInference(lawn, guide)(None, evidence)


@BOTH
def test_impossible_rows_are_named(lawn, kind):
    engine = kind(lawn, [Node(lawn.variables["sprinkler"], (), Lazy(Table))])
    with pytest.raises(ImpossibleEvidenceError) as caught:
        engine([], {"sky": ["stormy", "clear"], "rain": "yes"})
    assert caught.value.rows == [1]


def test_plates_are_predicted_and_read_by_a_guide():
    causes, signs = Plate("causes", ["u", "v"]), Plate("signs", ["s", "t"])
    effect = linear([[3, 0], [0, -2]], [-1, 1])
    network = Network([Node(causes, (), LINEAR), Node(signs, "causes", effect)]).double()
    evidence = {"signs": torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])}
    engine = VariationalInference(network, [Node(causes, "signs", LINEAR)], samples=32)
    fit(engine, evidence, 100, 0.2)
    answer, exact = engine("causes", evidence), ExactInference(network)("causes", evidence)
    assert_close((answer.bound, answer["causes"]), (exact.log_evidence, exact["causes"]), atol=2e-3, rtol=0)
    evidence["signs"][1, 0] = -1
    assert_converged(proposing(network, engine.guide, 4000)(None, evidence), ExactInference(network)(None, evidence))


def test_a_guide_reads_inputs_and_embeddings_and_has_its_own(neural):
    a, b = neural.variables["a"], neural.variables["b"]
    guide = [Node(Embedding("summary", 3), ["h", "z", "y", "size"], LINEAR)]
    guide += [Node(a, "summary", LINEAR), Node(b, ["summary", "a"], LINEAR)]
    evidence, runs = {"x": torch.randn(3, 3).double(), "y": ["p", None, "r"], "size": [0.5, 1.0, None]}, []
    exact, engine = (
        ExactInference(neural)(["a", "b", "y"], evidence),
        VariationalInference(neural, guide, samples=20_000),
    )
    assert_converged(proposing(neural, engine.guide, 5000)(["a", "b", "y"], evidence), exact)
    with neural.node("h").conditional.register_forward_hook(lambda _, inputs, __: runs.append(len(inputs[0]))):
        bound = engine([], evidence).bound
    assert (bound < exact.log_evidence).all() and runs == [3]
    bound.sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in engine.parameters())


@BOTH
def test_several_batch_axes_and_no_rows(diamond, kind):
    engine, seen = kind(diamond, backwards(), samples=2000), torch.tensor([[0, 1, -1], [2, -1, 0]])
    torch.manual_seed(1)
    flat = engine("a", {"d": seen.flatten()}, {"b": torch.tensor([0, 0, 0, -1, -1, -1])})
    torch.manual_seed(1)
    folded = engine("a", {"d": seen}, {"b": torch.tensor([[0], [-1]])}, batch_axes=2)
    total = "log_evidence" if kind is proposing else "bound"
    assert_close((folded["a"], getattr(folded, total)), (flat["a"].view(2, 3, 3), getattr(flat, total).view(2, 3)))
    assert engine("a", {"d": seen[0, :0]})["a"].shape == (0, 3)


@BOTH
def test_an_engine_keeps_its_guide_in_copies_records_and_other_dtypes(diamond, kind, tmp_path):
    def ask(engine):
        torch.manual_seed(1)
        return engine("a", SEEN)["a"]

    engine, fresh = (kind(copy.deepcopy(diamond), backwards(), samples=1000) for _ in range(2))
    assert not torch.equal(ask(fresh), ask(engine))
    record.save(tmp_path / "engine.safetensors", model=engine)
    record.load(tmp_path / "engine.safetensors", model=fresh)
    for other in (fresh, copy.deepcopy(engine), pickle.loads(pickle.dumps(engine))):
        assert torch.equal(ask(other), ask(engine))
    assert_close(ask(fresh.float()), ask(engine).float())


def test_an_engine_without_a_proposal_keeps_its_keys_and_old_pickles(lawn):
    engine = ImportanceInference(lawn, 100)
    assert list(engine.state_dict()) == [f"network.{key}" for key in lawn.state_dict()]
    del engine.proposal
    assert engine("rain", {"sky": "clear"})["rain"].tolist() == [[pytest.approx(1), 0]]


@BOTH
@pytest.mark.parametrize(
    ("guide", "error", "message"),
    [
        ([], TypeError, "at least one Node"),
        (nn.Linear(1, 1), TypeError, "a guide is a Network or a list"),
        ({"a": nn.Linear(1, 1)}, TypeError, "a guide is a Network or a list"),
        ([Node(Binary("aa"), (), LINEAR)], ValueError, "'aa' is not a variable of the network.*did you mean 'a'"),
        ([Node(Binary("a"), "sizes", LINEAR)], ValueError, "did you mean 'size'"),
        ([Node(Binary("a", ["yes", "no"]), (), LINEAR)], ValueError, "but the network has.*use that one"),
        ([Node(MultivariateNormal("size", 2), (), LINEAR)], ValueError, "but the network has Continuous"),
        ([Node(Embedding("a", 2), "y", LINEAR)], ValueError, "name of a random variable; rename it"),
        ([Node(Binary("a"), "a", LINEAR)], ValueError, "cycle"),
        ([Node(Binary("a"))], ValueError, "predicts no variable"),
    ],
)
def test_a_guide_that_does_not_fit_is_refused(neural, kind, guide, error, message):
    with pytest.raises(error, match=message):
        kind(neural, guide)


@BOTH
def test_inputs_and_potentials_are_refused(kind):
    nodes, guide = [Node(B), Node(C, "b", Lazy(Table))], [Node(B, (), Lazy(Table))]
    with pytest.raises(ValueError, match="'b' is an input, which is never drawn"):
        kind(Network(nodes), guide)
    with pytest.raises(ValueError, match="needs a directed network"):
        kind(Network(nodes, potentials=[Potential("b", [1, 2])]), guide)
