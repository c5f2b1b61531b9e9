"""Rules over binary concepts, which the two reasoners share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.concepts.plates import members_of
from fuseline.concepts.variables import Binary, Variable

PRESENT, ABSENT, IRRELEVANT = range(3)
"""The roles that a concept can have in a rule."""


@dataclass(frozen=True)
class Rule:
    """The task holds if all of `present` do and none of `absent`. It prints as `task <- a and not b`."""

    task: str
    present: tuple[str, ...]
    absent: tuple[str, ...]

    def __str__(self) -> str:
        conditions = [*self.present, *(f"not {name}" for name in self.absent)]
        return f"{self.task} <- {' and '.join(conditions) or 'always'}"


def read_rules(task: str, concepts: Sequence[str], roles: Tensor) -> list[Rule]:
    """From roles of shape [rules, concepts]."""

    def having(role: int, row: list[int]) -> tuple[str, ...]:
        return tuple(name for name, own in zip(concepts, row, strict=True) if own == role)

    return [Rule(task, having(PRESENT, row), having(ABSENT, row)) for row in roles.tolist()]


def binary_variables(variables: list[Variable]) -> list[Variable]:
    listed = members_of(variables)
    for variable in listed:
        if not isinstance(variable, Binary):
            raise TypeError(f"rules are about binary variables; give {variable.name!r} as one Binary for each state")
    return listed


def presence(concepts: Sequence[Tensor]) -> Tensor:
    """The concepts' probabilities of holding, as [rows, concepts]."""
    return torch.stack([concept[:, 1] for concept in concepts], 1)


def log_truth(truth: Tensor) -> Tensor:
    """Log-probabilities of false and true. They stop short of zero, so that a broken rule has a finite loss."""
    return torch.stack([1 - truth, truth], -1).clamp(min=0).add(1e-7).log()
