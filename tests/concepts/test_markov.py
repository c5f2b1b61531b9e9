import itertools
import math
from xml.etree import ElementTree

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pgmpy.factors.discrete import DiscreteFactor
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteMarkovNetwork
from torch import nn
from torch.testing import assert_close

from fuseline import concepts
from fuseline.concepts import Binary, Categorical, Embedding, ExactInference, Lazy, Network, Node, Potential, Table

AGREE = [[3.0, 1.0], [1.0, 3.0]]


def close(actual, expected, tolerance=1e-9):
    assert_close(actual, torch.as_tensor(expected, dtype=torch.float64).view_as(actual), atol=tolerance, rtol=0)


def random_pair(random, tree=False):
    """Ours and pgmpy's."""
    sizes = {f"v{index}": int(size) for index, size in enumerate(random.integers(2, 4, random.integers(3, 8)))}
    names = list(sizes)
    scopes = [[name, names[random.integers(index)]] for index, name in enumerate(names) if index] + [names[:1]]
    scopes += [] if tree else [random.permutation(names)[: random.integers(2, 4)].tolist() for _ in range(3)]
    tables = [random.random([sizes[name] for name in scope]) * 10 ** random.uniform(-2, 2) for scope in scopes]
    theirs = DiscreteMarkovNetwork([pair for scope in scopes for pair in itertools.combinations(scope, 2)])
    theirs.add_factors(*(DiscreteFactor(scope, t.shape, t) for scope, t in zip(scopes, tables, strict=True)))
    nodes = [Node(Categorical(name, [str(state) for state in range(size)])) for name, size in sizes.items()]
    return Network(nodes, potentials=map(Potential, scopes, tables)), theirs


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_exact_answers_are_pgmpys(seed):
    ours, theirs = random_pair(numpy.random.default_rng(seed))
    engine, solver = ExactInference(ours), VariableElimination(theirs)
    joint = solver.query(list(ours.names), show_progress=False)
    joint = joint.values.transpose([joint.variables.index(name) for name in ours.names]) / joint.values.sum()
    answer = engine(None, {"v0": ["1", None], "v2": "0"})
    close(answer.log_evidence, numpy.log([joint[1, :, 0].sum(), joint[:, :, 0].sum()]))
    for row, seen in enumerate([{"v0": 1, "v2": 0}, {"v2": 0}]):
        for name in set(ours.names) - set(seen):
            values = solver.query([name], seen, show_progress=False).values
            close(answer[name][row], values / values.sum())
    close(engine.joint(ours.names)[0], joint)
    best = engine.most_probable()
    assert [int(best.states[name][0]) for name in ours.names] == list(numpy.unravel_index(joint.argmax(), joint.shape))
    close(best.log_probability, math.log(joint.max()))


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_belief_propagation_is_pgmpys_elimination_on_trees(seed):
    ours, theirs = random_pair(numpy.random.default_rng(seed), tree=True)
    answer = concepts.BeliefPropagationInference(ours, tolerance=1e-12)(None, {"v1": "1"})
    for name in set(ours.names) - {"v1"}:
        values = VariableElimination(theirs).query([name], {"v1": 1}, show_progress=False).values
        close(answer[name], values / values.sum())


def test_conditionals_and_potentials_multiply_and_do_cuts_only_the_conditional():
    table = torch.tensor([[0.9, 0.1], [0.3, 0.7]], dtype=torch.float64)
    nodes = [Node(Binary("a"), (), Table([0.2, 0.8], torch.float64)), Node(Binary("b"), "a", Table(table))]
    network = Network(
        [*nodes, Node(Binary("c"))], potentials=[Potential(["c", "b"], [[5, 0], [1, 2]], dtype=table.dtype)]
    )
    weights = torch.einsum("a,ab,cb->abc", table.new_tensor([0.2, 0.8]), table, table.new_tensor([[5, 0], [1, 2]]))
    engine = ExactInference(network)
    close(engine.joint(["a", "b", "c"]), weights / weights.sum())
    answer = engine(["a", "c"], do={"b": ["no", "yes", None]})
    close(answer["a"], [[0.2, 0.8], [0.2, 0.8], (weights.sum((1, 2)) / weights.sum()).tolist()])
    close(answer["c"][:2], [[5 / 6, 1 / 6], [0, 1]])
    close(answer.log_evidence, [0, 0, 0])
    with pytest.raises(concepts.ImpossibleEvidenceError, match="row 0"):
        engine("a", {"b": "yes", "c": "no"})
    with pytest.raises(ValueError, match="do sets 'b' to one state"):
        engine("c", do={"b": 0.5})


def test_a_conditional_random_field_is_normalised_for_each_input_and_runs_its_backbone_once():
    backbone, calls = nn.Linear(3, 4), []
    backbone.register_forward_hook(lambda *_: calls.append(1))
    energy = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 1))
    nodes = [Node(Embedding("x")), Node(Embedding("h", 4), "x", backbone), Node(Binary("a")), Node(Binary("b"))]
    network = Network(nodes, potentials=[Potential(["h", "a", "b"], energy), Potential("a", Lazy(nn.Linear))]).double()
    x, a, b = torch.randn(5, 3, dtype=torch.float64), torch.tensor([0, 1, 1, 0, 1]), torch.tensor([1, 1, 0, 0, -1])
    log_evidence = ExactInference(network)([], {"x": x, "a": a, "b": b}).log_evidence
    assert calls == [1]

    def score(states):
        states = x.new_tensor(states).expand(5, 2)
        return energy(torch.cat([backbone(x), states], 1)) + network.potentials[1].module(states[:, :1])

    logs = torch.cat([score(states) for states in itertools.product([0, 1], repeat=2)], 1).log_softmax(1)
    expected = torch.cat([logs[range(4), 2 * a[:4] + b[:4]], logs[4:, 2:].logsumexp(1)])
    assert_close(log_evidence, expected)
    assert_close(*(torch.autograd.grad(each.sum(), list(network.parameters())) for each in (log_evidence, expected)))


@pytest.fixture
def pair():
    return Network([Node(Binary("a")), Node(Binary("b"))], potentials=[Potential(["a", "b"], AGREE)])


@pytest.mark.parametrize("engine", ["Forward", "Ancestral", "Importance", "Rejection"])
def test_what_cannot_heed_potentials_refuses_them(pair, engine, tmp_path):
    for use in (
        lambda: getattr(concepts, f"{engine}Inference")(pair)("a"),
        lambda: concepts.counterfactual(pair, "a", {}, {"b": "yes"}, noise="gumbel"),
        lambda: concepts.write_bif(pair, tmp_path / "pair.bif"),
    ):
        with pytest.raises(ValueError, match="needs a directed network"):
            use()


def test_potentials_are_drawn_and_checked_on_loading(pair):
    assert '"a" -> "b" [dir=none]' in pair.to_dot()
    assert sum("stroke-dasharray" in part.attrib for part in ElementTree.fromstring(pair.to_svg())) == 1
    other = Network([Node(Binary("a")), Node(Binary("b"))], potentials=[Potential(["b", "a"], AGREE)])
    with pytest.raises(ValueError, match="another network"):
        other.load_state_dict(pair.state_dict())


@pytest.mark.parametrize(
    ("scope", "weights", "message"),
    [
        (["a"], AGREE, r"shape \[2, 2\].*need \[2\]"),
        (["a"], [1, -0.5], "never logarithms, but holds -0.5"),
        (["a"], [0, 0], "only zeros"),
        (["a", "a"], AGREE, "must differ"),
        (["aa"], [1, 1], "did you mean 'a'"),
        (["a", "size"], nn.Linear(2, 1), "depends on the continuous 'size'"),
    ],
)
def test_a_wrong_potential_is_named(scope, weights, message):
    with pytest.raises(ValueError, match=message):
        nodes = [Node(Binary("a")), Node(concepts.Continuous("size"), (), Lazy(nn.Linear))]
        Network(nodes, potentials=[Potential(scope, weights)])
