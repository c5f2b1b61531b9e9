from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fuseline.concepts import (
    Binary,
    Categorical,
    Continuous,
    ExactInference,
    ImportanceInference,
    Network,
    Node,
    Table,
    causal_effect,
    counterfactual,
    expected_information,
)

WORLDS = 200_000


def simulate(network, noise, do):
    """Runs the structural model itself, on the same noise whatever is set."""
    generator, states = torch.Generator().manual_seed(0), {}
    for name in network.order:
        table = network.node(name).conditional.probabilities.detach()
        chances = table[tuple(states[parent] for parent in network.parents(name))].expand(WORLDS, -1)
        uniform = torch.rand(chances.shape, generator=generator, dtype=torch.float64)
        by_noise = (
            (chances / -uniform.log()).argmax(1) if noise == "gumbel" else (chances.cumsum(1) < uniform[:, :1]).sum(1)
        )
        states[name] = torch.full_like(by_noise, network.states(name).index(do[name])) if name in do else by_noise
    return states


@pytest.mark.parametrize("noise", ["gumbel", "monotone"])
def test_counterfactuals_equal_a_simulation_with_shared_noise(noise):
    outcomes = [[0.1, 0.4, 0.3, 0.2, 0, 0], [0.35, 0.05, 0, 0.35, 0.25, 0]]
    network = Network(
        [
            Node(Binary("drug"), (), Table([0.6, 0.4])),
            Node(Categorical("outcome", list("abcdef")), "drug", Table(outcomes)),
            Node(Binary("happy"), ["drug", "outcome"], Table(torch.randn(2, 6, 2).softmax(-1))),
        ]
    )
    real, imagined = simulate(network, noise, {}), simulate(network, noise, {"drug": "yes"})
    evidence = {"drug": "no", "outcome": ["a", "b", "c", "d", None], "happy": "yes"}
    answer = counterfactual(network, None, evidence, {"drug": "yes"}, noise=noise)
    for row in range(5):
        fits = (real["drug"] == 0) & (real["happy"] == 1) & ((real["outcome"] == row) | (row == 4))
        for name in network.names:
            counts = torch.bincount(imagined[name][fits], minlength=len(network.states(name)))
            assert_close(answer[name][row], counts / fits.sum(), atol=2 / fits.sum().item() ** 0.5, rtol=0)
    answer["happy"][:, 1].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in list(network.parameters())[1:])


@pytest.mark.parametrize("noise", ["gumbel", "monotone"])
def test_without_evidence_it_is_do_and_setting_what_was_seen_changes_nothing(neural, noise):
    engine, x = ExactInference(neural), {"x": torch.randn(3, 3).double()}
    do = {"a": ["yes", "no", None]}
    assert_close(
        dict(counterfactual(neural, ["b", "y", "z"], x, do, noise=noise)), dict(engine(["b", "y", "z"], x, do))
    )
    seen = x | {"a": ["yes", "no", "no"], "y": "q", "size": 0.7}
    assert_close(dict(counterfactual(neural, None, seen, do, noise=noise)), dict(engine(None, seen)))


@pytest.mark.parametrize("engine", [ExactInference, partial(ImportanceInference, samples=100)])
def test_a_continuous_variable_keeps_its_quantile(engine):
    layer = nn.Linear(1, 2)
    layer.load_state_dict({"weight": torch.tensor([[3.0], [0.5]]), "bias": torch.tensor([1.0, 0])})
    network = Network([Node(Continuous("dose")), Node(Continuous("level"), "dose", layer)])
    answer = counterfactual(network, None, {"dose": 0.0, "level": 2.0}, {"dose": 2.0}, noise="monotone", engine=engine)
    assert_close(dict(answer), {"dose": torch.tensor([2.0]), "level": torch.tensor([7 + torch.e])})


def test_the_causal_effect_is_not_the_association(lawn):
    engine = ExactInference(lawn)
    effect = causal_effect(engine, "sprinkler", "wet")
    assert effect[0, 1].item() == pytest.approx(0.7 * 0.9 + 0.3 * (0.99 - 0.8))
    assert causal_effect(engine, "wet", "rain").abs().max() == 0
    assert causal_effect(engine, "sky", "rain", treated="stormy", control="cloudy")[0, 1].item() == pytest.approx(0.5)
    with pytest.raises(ValueError, match="give treated= and control="):
        causal_effect(engine, "sky", "rain")


def test_expected_information_is_the_mutual_information_of_the_joint(lawn):
    engine, evidence = ExactInference(lawn), {"wet": ["yes", None, None], "sky": [None, None, "clear"]}
    gains = expected_information(engine, "rain", evidence=evidence)
    assert list(gains) == ["sky", "sprinkler", "wet"]
    for name, gain in gains.items():
        joint = engine.joint([name, "rain"], evidence)
        apart = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
        assert_close(gain, (joint * (joint / apart).log()).nansum((1, 2)))


def test_misplaced_arguments_are_refused(lawn):
    with pytest.raises(TypeError, match="values go in evidence="):
        expected_information(ExactInference(lawn), "rain", {"wet": "yes"})
    with pytest.raises(TypeError, match="engine=ExactInference"):
        counterfactual(lawn, "wet", {}, {"rain": "no"}, noise="gumbel", engine=ExactInference(lawn))
