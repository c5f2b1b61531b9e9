"""What setting a concept would do, and what seeing one would tell."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fuseline.concepts.engines.base import BaseInference
from fuseline.concepts.evidence import UNSEEN, Value, Values, as_values
from fuseline.concepts.logarithms import entropy
from fuseline.concepts.members import member_values
from fuseline.concepts.names import as_names
from fuseline.concepts.variables import Discrete, Ordinal


def causal_effect(
    engine: BaseInference,
    concept: str,
    target: str,
    evidence: Values | None = None,
    *,
    treated: Value = None,
    control: Value = None,
) -> Tensor:
    """The target's probabilities or mean under do(concept = treated), less those under do(concept = control).

    Binary and ordinal concepts go from their first state to their last by default. The mean over the rows of a data set
    is the causal concept effect, CaCE.
    """
    variable = engine.network.variable(concept)
    if isinstance(variable, Ordinal):
        treated = variable.states[-1] if treated is None else treated
        control = variable.states[0] if control is None else control
    if treated is None or control is None:
        raise ValueError(f"{concept!r} has no first and last state to compare; give treated= and control=")
    evidence = as_values(evidence, engine.network.variables, "evidence")
    outcomes: list[Tensor] = [engine(target, evidence, {concept: value})[target] for value in (treated, control)]
    return outcomes[0] - outcomes[1]


@torch.no_grad()
def expected_information(
    engine: BaseInference,
    target: str,
    candidates: str | Iterable[str] | None = None,
    evidence: Values | None = None,
    do: Values | None = None,
) -> dict[str, Tensor]:
    """For each candidate and row, by how many nats seeing it is expected to lower the target's entropy.

    Candidates are all other discrete variables by default, and come back best first by their mean over the rows. It
    takes one query, and one more for each state of the target, however many candidates there are.
    """
    network = engine.network
    if candidates is None:
        candidates = [name for name, kind in network.variables.items() if isinstance(kind, Discrete) and name != target]
    names = as_names(candidates)
    for name in names:
        network.states(name)
    states = range(len(network.states(target)))
    evidence = member_values(evidence, network.variables, "evidence")
    do = as_values(do, network.variables, "do")
    before = engine([target, *names], evidence, do)
    chances = before[target]
    # Information is symmetric: what a candidate tells about the target, the target tells about it.
    gains = {name: entropy(before[name]) for name in names}
    for state in states:
        possible = chances[:, state] > 0
        seen = torch.where(possible, state, torch.where(chances[:, 0].isnan(), UNSEEN, chances.argmax(-1)))
        after = engine(names, {**evidence, target: seen}, do)
        gains = {name: gain - chances[:, state] * entropy(after[name]) for name, gain in gains.items()}
    return {name: gains[name].clamp(min=0) for name in sorted(gains, key=lambda name: -float(gains[name].nanmean()))}
