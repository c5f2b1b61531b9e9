"""The intervention curve: a task's score as more and more concepts are corrected."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.concepts.evidence import Values
from fuseline.concepts.frames import Frame
from fuseline.concepts.interventions import Corrections, concept_values, corrections
from fuseline.concepts.metrics import Score, score_variable
from fuseline.concepts.models.base import ConceptModel
from fuseline.concepts.modes import evaluating
from fuseline.concepts.names import as_names, unknown
from fuseline.concepts.policies import Policy
from fuseline.concepts.svg import FAINT, element, picture, text

METRICS = [field.name for field in dataclasses.fields(Score) if field.name != "rows"]
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
"""Okabe and Ito's, which colour-blind readers can tell apart."""
LEFT, RIGHT, TOP, BOTTOM = 70.0, 460.0, 20.0, 260.0


@dataclass(frozen=True)
class InterventionCurve:
    """For each policy, the `metric` after 0, 1, 2, ... corrections. It prints as a table."""

    metric: str
    scores: dict[str, list[float]]

    def __str__(self) -> str:
        widths = [max(len(name), 6) for name in self.scores]
        lines = ["  ".join(["corrected", *map(str.rjust, self.scores, widths)])]
        for count, row in enumerate(zip(*self.scores.values(), strict=True)):
            cells = [f"{value:{width}.3f}" for value, width in zip(row, widths, strict=True)]
            lines.append("  ".join([f"{count:9}", *cells]))
        return "\n".join(lines)

    def to_svg(self) -> str:
        """A plot, which notebooks show by themselves."""
        ticks = _ticks([value for curve in self.scores.values() for value in curve])
        last = max(1, *(len(curve) - 1 for curve in self.scores.values()))

        def across(count: int) -> float:
            return LEFT + (RIGHT - LEFT) * count / last

        def down(value: float) -> float:
            return BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0])

        middle = (TOP + BOTTOM) / 2
        label = self.metric.upper() if self.metric in ("auc", "rmse") else self.metric.replace("_", " ")
        parts = [
            text("concepts corrected", (LEFT + RIGHT) / 2, BOTTOM + 38),
            text(label, 16, middle, transform=f"rotate(-90 16 {middle})"),
            *(text(str(count), across(count), BOTTOM + 16) for count in range(0, last + 1, math.ceil(last / 12))),
        ]
        for tick in ticks:
            parts.append(element("path", d=f"M{LEFT},{down(tick):.1f} H{RIGHT}", stroke=FAINT, stroke_width=0.4))
            parts.append(text(f"{tick:g}", LEFT - 8, down(tick), "end"))
        for index, (name, curve) in enumerate(self.scores.items()):
            colour = COLOURS[index % len(COLOURS)]
            points = " ".join(f"{across(count):.1f},{down(value):.1f}" for count, value in enumerate(curve))
            parts.append(element("polyline", points=points, fill="none", stroke=colour, stroke_width=2))
            parts.append(text(name, RIGHT + 16, TOP + 8 + 20 * index, "start", fill=colour))
        return picture(RIGHT + 32 + 8 * max(map(len, self.scores)), BOTTOM + 56, parts)

    _repr_svg_ = to_svg


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that span the values."""
    span = max(max(values) - min(values), 0.01 * abs(max(values))) or 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * multiple for multiple in (1, 2, 5, 10, 20) if span / (unit * multiple) <= 6)
    first = math.floor(min(values) / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(max(values) / step)) + 1)]


@torch.no_grad()
def intervention_curve(
    model: ConceptModel,
    x: Tensor | Iterable[Tensor],
    labels: Values,
    *,
    policies: str | Iterable[str] | Mapping[str, Policy] = "random",
    metric: str = "accuracy",
    values: Corrections | Frame | None = None,
) -> InterventionCurve:
    """The mean score of the labelled tasks, as concepts are set to their labels, or else to `values`.

    `x` may come in batches, and the backbone sees each once. Policies are names, or a dict of named functions. `metric`
    names a field of `Score`. The model runs in evaluation mode.
    """
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    truths = concept_values(model, labels, "labels")
    settings = truths if values is None else concept_values(model, values, "values")
    tasks = [task for task in model.tasks if task in truths]
    named = policies if isinstance(policies, Mapping) else {name: name for name in as_names(policies)}
    if not tasks or not named:
        raise ValueError(f"the curve needs a policy, and labels for one of the tasks {model.tasks}")

    def measure(task: str, predicted: Tensor) -> float:
        value: float = getattr(score_variable(model.network.variable(task), predicted, truths[task]), metric)
        if math.isnan(value):
            raise ValueError(f"{task!r} has no {metric} with these labels and predictions; choose from {METRICS}")
        return value

    with evaluating(model):
        features = torch.cat([model.encode(batch) for batch in ([x] if isinstance(x, Tensor) else x)])
        scores = {
            name: [
                statistics.fmean(measure(task, step.answer[task]) for task in tasks)
                for step in corrections(model, features, settings, policy)
            ]
            for name, policy in named.items()
        }
    return InterventionCurve(metric, scores)
