"""Reads the values of `evidence`, `do` and labels, in every form that a user may give them."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuseline.concepts.frames import (
    Column,
    Frame,
    cells_of,
    columns_of,
    is_gap,
    named_columns,
    numbers_of,
    numeric_array,
)
from fuseline.concepts.given import Given as Given
from fuseline.concepts.given import States
from fuseline.concepts.logarithms import tolerance
from fuseline.concepts.names import unknown
from fuseline.concepts.plates import Plate
from fuseline.concepts.state_columns import UNSEEN as UNSEEN
from fuseline.concepts.state_columns import out_of_range, read_states, truth_positions
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Binary, Continuous, Discrete, Embedding, MultivariateNormal, Variable
from fuseline.warning import warn

Value = str | float | Sequence[Any] | Mapping[str, float] | Tensor | Column | None
Values = Mapping[str, Value] | Frame


def as_values(values: object, variables: Mapping[str, Variable], argument: str) -> dict[str, Value]:
    """What was passed as `argument`, by the names of the variables of which it says something.

    Every key of a dict must name a variable. A frame may have further columns.
    """
    if not isinstance(values, Mapping | None):
        return _from_frame(values, variables, argument)
    for name in values or ():
        if name not in variables:
            raise unknown("variable of this network", name, variables)
    return {name: value for name, value in (values or {}).items() if value is not None}


@untraced
def _from_frame(frame: object, variables: Mapping[str, Variable], argument: str) -> dict[str, Value]:
    columns = columns_of(frame, argument)
    names = [name for name, each in variables.items() if isinstance(each, Plate) or not isinstance(each, Embedding)]
    for name, column in columns if argument != "labels" else ():
        # A model's "input" is an embedding, and a column of that name is likely to hold the names of files.
        if isinstance(variables.get(name), Embedding) and numeric_array(column) is not None:
            names.append(name)
    for name in getattr(getattr(frame, "index", None), "names", ()):
        if name in names and name not in dict(columns):
            warn(f"{argument} has {name!r} as its index, which is not read; call its reset_index()")
    values: dict[str, Any] = {}
    found = named_columns(columns, dict.fromkeys(names), argument)
    for name, column in found.items():
        variable = variables[name]
        for each, own in (
            _member_columns(variable, column, found) if isinstance(variable, Plate) else [(variable, column)]
        ):
            values[each.name] = read_states(each, own, in_frame=True) if isinstance(each, Discrete) else own
    return values


def _member_columns(plate: Plate, column: Any, others: Container[str]) -> list[tuple[Variable, Any]]:
    """From a column of lists. One that does not fit stays whole, to be refused as it would be in a dict."""
    count = len(plate.members)
    rows = [[None] * count if is_gap(row) else cells_of(row) for row in cells_of(column)]
    if any(len(row) != count for row in rows) or any(name in others for name in plate.names):
        return [(plate, rows)]
    return [(member, [row[place] for row in rows]) for place, member in enumerate(plate.members)]


def read_value(variable: Variable, value: Value, like: Tensor, likelihood: bool = False) -> Given:
    """Probabilities must add up to one, unless they are a likelihood. `like` has the dtype and device to use."""
    if isinstance(variable, Discrete):
        if isinstance(value, str) and value in variable.states:
            return States(variable.states.index(value), len(variable.states), like)
        return _discrete(variable, value, like, likelihood)
    if isinstance(variable, Continuous):
        return _continuous(variable, value, like)
    if isinstance(variable, MultivariateNormal):
        return _vectors(variable, value, like)
    if not isinstance(value, Tensor) and (array := numeric_array(value)) is not None:
        # An input without a size may hold tokens.
        exact = array.dtype.kind != "f" and isinstance(variable, Embedding) and variable.size is None
        value = torch.tensor(array.copy(), dtype=None if exact else like.dtype, device=like.device)
    if not isinstance(value, Tensor) or value.ndim == 0:
        raise TypeError(f"{variable.name!r} takes a tensor with rows first, not {value!r}")
    if isinstance(variable, Embedding) and variable.size is not None:
        if math.prod(value.shape[1:]) != variable.size:
            raise ValueError(f"{variable.name!r} takes {variable.size} numbers a row, not {list(value.shape)}")
        value = value.reshape(value.shape[0], variable.size)
    return Given(value, like.new_ones(1, dtype=torch.bool), everywhere=True, known=True)


@untraced
def _discrete(variable: Discrete, value: Any, like: Tensor, likelihood: bool) -> Given:
    if isinstance(value, Mapping):
        weights = {variable.index(state): weight for state, weight in value.items()}
        if likelihood and len(weights) < len(variable.states):
            raise ValueError(
                f"soft evidence on {variable.name!r} needs a likelihood for each of {variable.states}, but has "
                f"{dict(value)}; give 0 to rule a state out"
            )
        row = [
            torch.as_tensor(weights.get(index, 0), dtype=like.dtype, device=like.device)
            for index in range(len(variable.states))
        ]
        return _probabilities(variable, torch.atleast_2d(torch.stack(torch.broadcast_tensors(*row), -1)), likelihood)
    if not isinstance(value, Tensor):
        value = read_states(variable, value)
    if not value.is_floating_point():
        return _states(variable, value.to(like.device), like)
    value = value.to(like.device, like.dtype)
    if isinstance(variable, Binary) and (value.ndim < 2 or value.shape[1:] == (1,)):
        value = torch.stack([1 - value.flatten(), value.flatten()], -1)
    return _probabilities(variable, value, likelihood)


def _states(variable: Discrete, value: Tensor, like: Tensor) -> Given:
    count = len(variable.states)
    if value.dtype == torch.bool:
        value = truth_positions(variable, value)
    positions = _column(variable, value).long()
    lowest, highest = map(int, positions.aminmax()) if positions.shape[0] else (0, 0)
    if lowest < UNSEEN or highest >= count:
        raise out_of_range(variable, lowest if lowest < UNSEEN else highest)
    return States(positions, count, like, everywhere=lowest >= 0)


def _probabilities(variable: Discrete, value: Tensor, likelihood: bool) -> Given:
    if value.shape[1:] != (len(variable.states),):
        raise ValueError(
            f"probabilities for {variable.name!r} have the shape [rows, {len(variable.states)}], not "
            f"{list(value.shape)}; positions of states go in an integer tensor"
        )
    absent = value.isnan().all(-1)
    value = value.masked_fill(absent.unsqueeze(-1), 1)
    total = value.sum(-1, keepdim=True)
    slack = tolerance(value.dtype)
    wrong = ~((value >= 0) & (value <= 1 + slack)).all(-1)
    if not likelihood:
        wrong |= ~absent & ((total[:, 0] - 1).abs() > slack)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(
            f"{variable.name!r} takes probabilities from 0 to 1{'' if likelihood else ' that add up to 1'}, never "
            f"logits, but row {row} has {value[row].tolist()}"
        )
    if not likelihood:
        value = value / total.masked_fill(absent.unsqueeze(-1), 1)
    return Given(value, ~absent, everywhere=not absent.any(), known=False)


@untraced
def _continuous(variable: Continuous, value: Any, like: Tensor) -> Given:
    if not isinstance(value, Tensor | float | int | set | frozenset):
        value = numbers_of(variable.name, value)
    try:
        numbers = _column(variable, torch.as_tensor(value, dtype=like.dtype, device=like.device))
    except (TypeError, ValueError):
        raise TypeError(
            f"{variable.name!r} is continuous and takes numbers, with None or NaN for unseen, not {value!r}"
        ) from None
    if numbers.isinf().any():
        raise ValueError(f"{variable.name!r} is infinite in row {int(numbers.isinf().nonzero()[0])}; NaN means unseen")
    absent = numbers.isnan()
    everywhere = not absent.any()
    return Given(numbers.masked_fill(absent, 0).unsqueeze(-1), ~absent, everywhere, known=everywhere)


@untraced
def _vectors(variable: MultivariateNormal, value: Any, like: Tensor) -> Given:
    if not isinstance(value, Tensor) and numeric_array(value) is not None:
        value = numbers_of(variable.name, value)
    elif not isinstance(value, Tensor) and any(hasattr(row, "__len__") for row in cells_of(value)):
        rows = [[None] * variable.size if is_gap(row) else cells_of(row) for row in cells_of(value)]
        value = numbers_of(variable.name, rows)
    advice = f"{variable.name!r} takes {variable.size} numbers a row, with None or only NaN in a row that is unseen"
    try:
        numbers = torch.atleast_2d(torch.as_tensor(value, dtype=like.dtype, device=like.device))
    except (TypeError, ValueError):
        raise TypeError(f"{advice}, not {value!r}") from None
    if math.prod(numbers.shape[1:]) != variable.size:
        raise ValueError(f"{advice}, not the shape {list(numbers.shape)}")
    numbers = numbers.flatten(1)
    absent = numbers.isnan().all(1)
    if (wrong := ~numbers.isfinite().all(1) & ~absent).any():
        raise ValueError(f"{advice}, but row {int(wrong.nonzero()[0])} has some that are NaN or infinite")
    everywhere = not absent.any()
    return Given(numbers.masked_fill(absent.unsqueeze(1), 0), ~absent, everywhere, known=everywhere)


def _column(variable: Variable, value: Tensor) -> Tensor:
    if value.ndim > 1 and value.shape[1:] != (1,):
        raise ValueError(
            f"{variable.name!r} takes one value for each row, not a tensor of shape {list(value.shape)}; "
            "probabilities of states go in a floating-point tensor"
        )
    return value.flatten()
