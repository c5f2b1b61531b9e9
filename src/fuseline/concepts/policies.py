"""Policies say which concept to correct next."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fuseline.concepts.engines.sweep import mean, sweep
from fuseline.concepts.logarithms import entropy
from fuseline.concepts.models.base import FEATURES, ConceptModel
from fuseline.concepts.names import unknown
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Discrete, Variable

Policy = Callable[[ConceptModel, Mapping[str, Tensor], Sequence[str]], Tensor]
"""From a model, the `do` so far and the candidates, to scores [rows, candidates]. `do` holds the features."""


def at_random(model: ConceptModel, do: Mapping[str, Tensor], candidates: Sequence[str]) -> Tensor:
    return torch.rand(len(do[FEATURES]), len(candidates), device=do[FEATURES].device)


def by_uncertainty(model: ConceptModel, do: Mapping[str, Tensor], candidates: Sequence[str]) -> Tensor:
    """The entropy of the concept."""
    _require_states(model, candidates, "uncertainty")
    answer = model(None, do)
    return torch.stack([entropy(answer[name]) for name in candidates], 1)


def by_gradient(model: ConceptModel, do: Mapping[str, Tensor], candidates: Sequence[str]) -> Tensor:
    """How fast the tasks' likeliest states, or their means, respond to the concept."""
    with torch.inference_mode(False), torch.enable_grad():
        # Autograd takes no tensor that was made in inference mode.
        given = {name: value.clone() for name, value in do.items()}
        question = Question(model.network, [*model.tasks, *candidates], do=given)
        nudges = {}

        def choose(variable: Variable, prediction: Tensor) -> Tensor:
            value = mean(variable, prediction)
            nudges[variable.name] = value.new_zeros(1, question.rows, value.shape[-1], requires_grad=True)
            return value + nudges[variable.name]

        values, _ = sweep(question, choose, {})
        sizes = []
        for task in model.tasks:
            inputs = [nudges[name] for name in candidates]
            slopes = torch.autograd.grad(values[task].amax(-1).sum(), inputs, retain_graph=True, materialize_grads=True)
            # Probabilities add up to one, so only differences between their slopes have an effect.
            spreads = [
                s.amax(-1) - s.amin(-1) if isinstance(model.network.variables[name], Discrete) else s.norm(dim=-1)
                for name, s in zip(candidates, slopes, strict=True)
            ]
            sizes.append(torch.cat(spreads).T)
    return torch.stack(sizes).sum(0)


def by_information(model: ConceptModel, do: Mapping[str, Tensor], candidates: Sequence[str]) -> Tensor:
    """The mutual information between the concept, as predicted, and the tasks' predictions once it is corrected."""
    _require_states(model, [*candidates, *model.tasks], "information")
    before, gains = model(None, do), []
    for name in candidates:
        answers = [model(None, {**do, name: state}) for state in model.network.states(name)]
        chances = before[name].T
        gain = torch.zeros_like(chances[0])
        for task in model.tasks:
            after = torch.stack([answer[task] for answer in answers])
            gain += entropy((chances.unsqueeze(-1) * after).sum(0)) - (chances * entropy(after)).sum(0)
        gains.append(gain)
    return torch.stack(gains, 1)


def _require_states(model: ConceptModel, names: Sequence[str], policy: str) -> None:
    for name in names:
        if not isinstance(model.network.variable(name), Discrete):
            raise ValueError(f"the {policy} policy needs states, and {name!r} has none; use 'gradient' or 'random'")


POLICIES: dict[str, Policy] = {
    "random": at_random,
    "uncertainty": by_uncertainty,
    "gradient": by_gradient,
    "information": by_information,
}


def as_policy(policy: str | Policy) -> Policy:
    if isinstance(policy, str) and policy not in POLICIES:
        raise unknown("policy", policy, POLICIES)
    return POLICIES[policy] if isinstance(policy, str) else policy
