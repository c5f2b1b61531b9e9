"""Temperatures that change as training goes on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from fuseline.concepts.checks import as_count
from fuseline.concepts.names import unknown

Temperature = float | Callable[[int], float] | None
"""A constant, a function of the step, or none at all."""

CURVES = ("exponential", "linear")


@dataclass(frozen=True)
class Annealing:
    """A temperature that falls from `start` to `floor` in `steps` steps, and stays there.

    Each step multiplies it by the same factor, or with `curve="linear"` takes off the same amount.
    """

    start: float
    floor: float
    steps: int
    curve: str = field(default="exponential", kw_only=True)

    def __post_init__(self) -> None:
        if not 0 < self.floor <= self.start < math.inf:
            raise ValueError(
                f"a temperature falls to a floor above zero, as in Annealing(1.0, 0.1, 1000), not from {self.start!r} "
                f"to {self.floor!r}"
            )
        object.__setattr__(self, "steps", as_count("steps", self.steps))
        if self.curve not in CURVES:
            raise unknown("curve", self.curve, CURVES)

    def __call__(self, step: int) -> float:
        left = max(0.0, 1 - step / self.steps)
        if self.curve == "linear":
            return self.floor + (self.start - self.floor) * left
        return self.floor * math.pow(self.start / self.floor, left)
