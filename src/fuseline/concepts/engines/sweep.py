"""One pass from parents to children, which is all that forward and sampling engines do."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.concepts.logarithms import log, normalize
from fuseline.concepts.plates import Plate
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Discrete, Embedding, Normal, Variable

Choose = Callable[[Variable, Tensor], Tensor]
"""From a random variable's prediction to the value that its children see."""


def sweep(question: Question, choose: Choose, start: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """Every value [worlds, rows, ...], and the log-probability [worlds, rows] of the evidence given its parents.

    Values in `start` are not computed again.
    """
    question.network.require_directed("a pass from parents to children")
    values, log_weight = dict(start), question.network.empty.new_zeros(1, 1)
    for name in question.order:
        if name in values:
            continue
        variable, seen = question.network.variables[name], question.evidence.get(name)
        prediction = question.predict(name, values)
        if not question.is_random(name):
            values[name] = prediction
        elif seen is None:
            values[name] = choose(variable, prediction)
        elif isinstance(variable, Discrete):
            posterior, log_total = normalize(prediction + log(seen.value), -1)
            values[name], log_weight = choose(variable, log(posterior)), log_weight + log_total
        else:
            values[name] = seen.over(choose(variable, prediction))
            log_weight = log_weight + masked_log_density(variable, prediction, seen.value, seen.present)
    return values, log_weight


def masked_log_density(variable: Variable, prediction: Tensor, value: Tensor, present: Tensor) -> Tensor:
    """Zero in the other rows, whose prediction may be a set number without a density."""
    assert isinstance(variable, Normal)
    return torch.where(present, variable.log_density(torch.where(present.unsqueeze(-1), prediction, 0), value), 0)


def mean(variable: Variable, prediction: Tensor) -> Tensor:
    variable = variable.kind if isinstance(variable, Plate) else variable
    if isinstance(variable, Embedding):
        return prediction
    return prediction.exp() if isinstance(variable, Discrete) else prediction[..., : variable.width]


def drawing(shape: tuple[int, int], temperature: float | None = None) -> Choose:
    """Draws [worlds, rows] values. With a temperature, a state carries the gradient of a Gumbel softmax."""
    return partial(_draw_value, shape, temperature)


def _draw_value(shape: tuple[int, int], temperature: float | None, variable: Variable, prediction: Tensor) -> Tensor:
    if isinstance(variable, Normal):
        noise = torch.randn(*shape, variable.width, dtype=prediction.dtype, device=prediction.device)
        return variable.from_noise(prediction, noise)
    assert isinstance(variable, Discrete)
    # Half precision would make the noise too coarse for rare states.
    uniform = torch.rand(*shape, len(variable.states), device=prediction.device, dtype=torch.float64)
    scores = prediction - (-uniform.clamp(min=1e-300).log()).log()
    value = functional.one_hot(scores.argmax(-1), len(variable.states)).to(prediction)
    # NaN from a module must reach the answer, and not pass as a draw of the first state.
    value = value.masked_fill(prediction.isnan(), math.nan)
    if temperature is None:
        return value
    relaxed = normalize(scores / temperature, -1)[0].to(prediction)
    return value + (relaxed - relaxed.detach())


def require_downstream(question: Question, engine: str) -> None:
    """Refuses evidence that says something about an uncertain ancestor, since a sweep never goes back."""
    question.network.require_directed(engine)
    if not question.evidence:
        return
    sources = question.sources()
    for name, seen in question.evidence.items():
        informs = seen.present & ~question.do[name].present if name in question.do else seen.present
        for source in sources[name]:
            if (informs & ~_certain(question, source)).any():
                raise ValueError(
                    f"{engine} passes values from parents to children only, so it cannot let evidence on {name!r} "
                    f"inform {source!r}. Use ExactInference or ImportanceInference, or do= if you mean to set {name!r}"
                )


def _certain(question: Question, name: str) -> Tensor:
    certain = question.network.empty.new_zeros(1, dtype=torch.bool)
    for given in (question.evidence.get(name), question.do.get(name)):
        if given is not None:
            certain = certain | (
                given.certain if isinstance(question.network.variables[name], Discrete) else given.present
            )
    return certain
