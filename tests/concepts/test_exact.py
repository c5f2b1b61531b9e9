import itertools
import json
import math

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import (
    Binary,
    Categorical,
    ConceptBottleneck,
    Continuous,
    ExactInference,
    ImpossibleEvidenceError,
    Network,
    Node,
    Table,
    read_bif,
)

ROWS = 3
pytestmark = pytest.mark.usefixtures("each_exact_way")


def close(actual, expected):
    assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", ["asia", "cancer", "survey", "sachs", "child", "alarm", "hepar2", "andes", "pigs"])
@torch.no_grad()
def test_reference_posteriors_alone_and_in_one_batch(networks, name):
    network = read_bif(networks / f"{name}.bif")
    engine, cases = ExactInference(network), json.loads((networks / "expected" / f"{name}.json").read_text())

    def columns(key):
        return {name: [case[key].get(name) for case in cases] for one in cases for name in one[key]}

    batch = engine.query(None, columns("evidence"), columns("do"))
    for row, case in enumerate(cases):
        alone = engine.query(list(case["posteriors"]), evidence=case["evidence"], do=case["do"])
        expected = [chances[state] for name, chances in case["posteriors"].items() for state in network.states(name)]
        for answer, at in ((alone, 0), (batch, row)):
            close(torch.cat([answer[name][at] for name in case["posteriors"]]), expected)
            close(answer.log_evidence[at], case["log_evidence"])


def random_problem(random):
    """A network with zeros, every form of evidence and do, and each row's joint table by plain multiplication."""
    sizes = random.integers(1, 4, random.integers(1, 7)).tolist()
    nodes, evidence, do, joint = [], {}, {}, numpy.ones((ROWS, *sizes))

    def distributions(*shape):
        weights = random.random(shape) * (random.random(shape) > 0.2)
        weights[..., -1] += weights.sum(-1) == 0
        return weights / weights.sum(-1, keepdims=True)

    def say(into, name, size):
        """Per row, a weight for each state, or NaN."""
        form = random.choice(["nothing", "nothing", "nothing", "name", "all rows", "some rows", "soft"])
        states = random.integers(-(form == "some rows"), size, 1 if form == "name" else ROWS)
        weights = numpy.where(states[:, None] < 0, math.nan, numpy.eye(size)[states])
        if form == "soft":
            weights = distributions(ROWS, size) * (0.7 if into is evidence else 1)
            weights[random.random(ROWS) < 0.3] = math.nan
        if form == "nothing":
            return numpy.full((ROWS, size), math.nan)
        into[name] = str(states[0]) if form == "name" else torch.tensor(weights if form == "soft" else states)
        return numpy.broadcast_to(weights, (ROWS, size))

    for index, size in enumerate(sizes):
        parents = random.permutation(index)[: random.integers(0, 4)].tolist()
        table = distributions(*(sizes[parent] for parent in parents), size)
        variable = Categorical(f"v{index}", [str(state) for state in range(size)])
        nodes.append(Node(variable, [f"v{parent}" for parent in parents], Table(torch.tensor(table))))
        seen = numpy.nan_to_num(say(evidence, variable.name, size), nan=1)
        setting = say(do if random.random() < 0.5 else {}, variable.name, size)
        for row, *states in numpy.ndindex(joint.shape):
            own = table[tuple(states[parent] for parent in parents)]
            own = setting[row] if variable.name in do and not numpy.isnan(setting[row, 0]) else own
            joint[(row, *states)] *= own[states[index]] * seen[row, states[index]]
    return Network(nodes[::-1]), evidence, do, torch.tensor(joint)


@settings(max_examples=80)
@given(st.integers(0, 2**32))
def test_every_kind_of_answer_equals_brute_force(seed):
    random = numpy.random.default_rng(seed)
    network, evidence, do, joint = random_problem(random)
    engine, names = ExactInference(network, impossible="nan"), sorted(network.names)
    total = joint.flatten(1).sum(1)

    def check(actual, expected):
        assert_close(actual.expand_as(expected), expected, atol=1e-12, rtol=0, equal_nan=True)

    def posterior(axes):
        kept = torch.einsum(joint, range(joint.ndim), [0, *(axis + 1 for axis in axes)])
        return kept / total.view(-1, *[1] * len(axes))

    answer = engine(None, evidence, do)
    check(answer.log_evidence, total.log())
    for axis, name in enumerate(names):
        check(answer[name], posterior([axis]))
    with torch.no_grad():
        for name, marginal in engine(None, evidence, do).items():
            check(marginal, answer[name])
    axes = random.permutation(len(names))[:3].tolist()
    check(engine(names[axes[0]], evidence, do)[names[axes[0]]], posterior(axes[:1]))
    check(engine.joint([names[axis] for axis in axes], evidence, do), posterior(axes))

    best = engine.most_probable(evidence, do)
    check(best.log_probability, joint.flatten(1).amax(1).log())
    for row in range(len(best.log_probability)):
        states = [best.states[name][row] for name in names]
        if total[row] == 0:
            assert set(states) == {None}
        else:
            check(joint[(row, *map(int, states))], joint[row].max())

    (
        answer.log_evidence.nan_to_num(neginf=0).sum()
        + sum(p.nan_to_num()[:, 0].sum() for p in answer.values())
        + sum(0 * table.sum() for table in network.parameters())
    ).backward()
    assert all(table.grad.isfinite().all() for table in network.parameters())


def test_modules_are_enumerated_through_embeddings(neural):
    x, size = torch.randn(3, 3, dtype=torch.float64), torch.tensor([0.3, math.nan, -1.0], dtype=torch.float64)
    layer = {name: neural.node(name).conditional for name in neural.names}
    h = layer["h"](x)
    weights, means, embeddings = x.new_zeros(3, 2, 3, 3), x.new_zeros(3, 2, 3, 1), x.new_zeros(3, 2, 3, 2)
    for a, b in itertools.product(range(2), range(3)):
        has_a, beyond = x.new_full((3, 1), a), x.new_tensor([b > 0, b > 1]).expand(3, 2)
        chance_a, (first, second) = layer["a"](h).sigmoid()[:, 0], layer["b"](torch.cat([h, has_a], 1)).sigmoid().T
        z = layer["z"](torch.cat([has_a, beyond], 1))
        mean, log_deviation = layer["size"](torch.cat([beyond, z], 1)).T
        density = torch.distributions.Normal(mean, log_deviation.exp()).log_prob(size.nan_to_num()).exp()
        weight = (chance_a if a else 1 - chance_a) * [1 - first, first * (1 - second), first * second][b]
        weight = weight * torch.where(size.isnan(), 1, density)
        weights[:, a, b] = weight[:, None] * layer["y"](torch.cat([z, h], 1)).softmax(1)
        means[:, a, b, 0], embeddings[:, a, b] = mean, z
    weights[1, :, :, :2] = 0
    total = weights.sum((1, 2, 3))
    posterior = weights / total.view(3, 1, 1, 1)

    evidence = {"x": x, "size": size, "y": [None, "r", None]}
    answer = ExactInference(neural)(["a", "b", "y", "size", "z", "h"], evidence)
    close(answer.log_evidence, total.log())
    close(ExactInference(neural).joint(["a", "b", "y"], evidence), posterior)
    close(answer["b"], posterior.sum((1, 3)))
    close(answer["size"], torch.where(size.isnan(), (posterior * means).sum((1, 2, 3)), size))
    close(answer["z"], (posterior.sum(3, keepdim=True) * embeddings).sum((1, 2)))
    close(answer["h"], h)


def test_the_backbone_runs_once(neural):
    calls = []
    neural.node("h").conditional.register_forward_hook(lambda _, inputs, output: calls.append(len(output)))
    ExactInference(neural)(["h", "y", "size"], {"x": torch.randn(5, 3).double()})
    assert calls == [5]


def gradcheck(network, ask, *inputs):
    engine = ExactInference(network)
    names = [name for name, _ in engine.named_parameters()]

    def run(*tensors):
        weights, given = dict(zip(names, tensors, strict=False)), tensors[len(names) :]
        answer = torch.func.functional_call(engine, weights, ask(*given))
        return torch.cat([answer.log_evidence, *(value.flatten() for value in answer.values())])

    tensors = [tensor.detach().double().requires_grad_() for tensor in (*engine.parameters(), *inputs)]
    return torch.autograd.gradcheck(run, tensors) and torch.autograd.gradgradcheck(run, tensors, fast_mode=True)


def test_gradients_of_tables_with_zeros_and_of_soft_values(lawn):
    def ask(likelihood, chance):
        return None, {"wet": ["yes", None], "sky": likelihood}, {"sprinkler": chance}

    assert gradcheck(lawn, ask, torch.rand(2, 3) * 0.9, torch.tensor([0.3, 0.8]))
    assert gradcheck(lawn, lambda: (None, {"wet": ["yes", "no"], "rain": ["no", None]}))


def test_gradients_of_modules(neural):
    assert gradcheck(neural, lambda x: (None, {"x": x, "y": ["q", None], "size": [None, 0.5]}), torch.randn(2, 3))


def test_training_on_incomplete_labels_finds_the_most_likely_tables():
    network = Network([Node(Binary("a"), (), Table([0.5, 0.5])), Node(Binary("b"), "a", Table([[0.5, 0.5]] * 2))])
    # Complete rows give P(a | b), and all rows P(b) = 3/4, so P(a) = 3/4 · 1/2 + 1/4 · 1/4.
    data = {"a": torch.tensor([1, 0, 1, 0, 0, 0] + [-1] * 10), "b": torch.tensor([1, 1, 0, 0, 0, 0] + [1] * 10)}
    engine, optimizer = ExactInference(network), torch.optim.LBFGS(network.parameters(), line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = -engine([], data).log_evidence.mean()
        value.backward()
        return value

    optimizer.step(loss)
    assert engine("a").probability("a", "yes").item() == pytest.approx(7 / 16, abs=1e-3)


@pytest.mark.parametrize(("dtype", "gradients"), [(torch.float32, True), (torch.float64, True), (torch.float64, False)])
def test_hundreds_of_observations_that_cancel_do_not_underflow(dtype, gradients):
    signs = [Node(Binary(f"s{i}"), "cause", Table([[0.999, 0.001], [0.001, 0.999]], dtype)) for i in range(600)]
    network = Network([Node(Binary("cause"), (), Table([0.25, 0.75], dtype)), *signs])
    evidence = {f"s{i}": ["yes" if i < 300 else "no", None] for i in range(600)}
    with torch.set_grad_enabled(gradients):
        answer = ExactInference(network)("cause", evidence)
    assert_close(answer["cause"], torch.tensor([[0.25, 0.75]] * 2, dtype=dtype))
    assert_close(answer.log_evidence[0], torch.tensor(300 * math.log(0.999 * 0.001), dtype=dtype))


def test_impossible_rows_are_named_even_when_the_question_is_about_something_else(lawn):
    evidence = {"wet": "yes", "rain": ["yes", "no", None, "no"], "sprinkler": "off"}
    engine = ExactInference(lawn)
    for ask in (
        lambda: engine("sky", evidence),
        lambda: engine.joint("sky", evidence),
        lambda: engine.most_probable(evidence),
    ):
        with pytest.raises(ImpossibleEvidenceError, match=r"rows 1, 3: check the values of 'wet', 'rain'") as caught:
            ask()
        assert caught.value.rows == [1, 3]
    with pytest.raises(ImpossibleEvidenceError, match="counterfactual"):
        engine("wet", {"rain": "no"}, {"rain": "yes"})


def test_too_large_a_question_is_refused_before_any_module_runs():
    names = [f"c{i}" for i in range(1030)]
    model = ConceptBottleneck(nn.Identity(), 2, names, "task")
    engine, x = ExactInference(model.network), torch.randn(4, 2)
    watch = model.backbone.register_forward_hook(lambda *_: pytest.fail("the backbone ran"))
    with watch, pytest.raises(MemoryError, match=r"2.30e\+310 cells a row.*See or set.*ImportanceInference"):
        engine("task", {"input": x})
    assert engine("task", {"input": x} | dict.fromkeys(names[3:], "yes"))["task"].shape == (4, 2)


def test_the_advice_on_rows_can_be_followed(lawn):
    evidence = {"wet": torch.arange(100) % 3 - 1}
    engine = ExactInference(lawn, memory_limit=ExactInference(lawn).predict_memory(None, evidence) / 4)
    with pytest.raises(MemoryError, match="at most 25 rows at a time"):
        engine(None, evidence)
    assert len(engine(None, {"wet": evidence["wet"][:25]})["sky"]) == 25


def test_a_continuous_parent_must_be_given():
    network = Network(
        [
            Node(Continuous("dose")),
            Node(Continuous("level"), "dose", nn.Linear(1, 2)),
            Node(Binary("cured"), "level", nn.Linear(1, 1)),
        ]
    )
    engine = ExactInference(network)
    with pytest.raises(ValueError, match=r"'cured' depends on the continuous 'level'.*ImportanceInference"):
        engine("cured", {"dose": 1.0, "level": [0.5, None]})
    expected = network.node("cured").conditional(torch.tensor([[0.5]])).sigmoid()[0]
    assert_close(engine("cured", {"dose": 1.0, "level": 0.5}).probability("cured", "yes"), expected)
    assert_close(engine("cured", do={"level": 0.5}).probability("cured", "yes"), expected)
