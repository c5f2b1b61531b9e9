"""Reads values for the members of a plate, all at once where that can be done."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.concepts.evidence import Given, Value, read_value
from fuseline.concepts.plates import Plate


def by_member(plate: Plate, values: Mapping[str, Value]) -> dict[str, Value]:
    """The values, with any for the plate shared out among its members."""
    rest = {name: value for name, value in values.items() if name != plate.name}
    if plate.name not in values:
        return rest
    if isinstance(value := values[plate.name], str | float | int | Mapping):
        return rest | dict.fromkeys(plate.names, value)
    matrix = _matrix(plate, values)
    columns = (matrix[:, place] for place in range(len(plate.members)))
    return rest | {name: _plain(column) for name, column in zip(plate.names, columns, strict=True)}


def read_together(plate: Plate, values: Mapping[str, Value], like: Tensor) -> Given | None:
    """With an axis for the members after the rows. None where the values must be read one by one."""
    if plate.name in values:
        if isinstance(values[plate.name], str | float | int | Mapping):
            return None
        matrix = _matrix(plate, values)
    else:
        columns: list[Any] = [values.get(name) for name in plate.names]
        forms = {(column.shape, column.dtype, column.device) if type(column) is Tensor else None for column in columns}
        if len(forms) > 1 or None in forms or not columns[0].ndim:
            return None
        matrix = torch.stack(columns, 1)
    shape = matrix.shape[:2]
    # Read one by one, the same error will name the member and the row.
    with suppress(RuntimeError, TypeError, ValueError):
        given = read_value(plate.kind, _plain(matrix.reshape(shape[0] * shape[1], *matrix.shape[2:])), like)
        return given.unflatten(shape)
    return None


def _matrix(plate: Plate, values: Mapping[str, Any]) -> Any:
    value = values[plate.name]
    if twice := next((name for name in plate.names if name in values), None):
        raise ValueError(f"{twice!r} has a value of its own and one through the plate {plate.name!r}; give one of them")
    if hasattr(value, "columns"):
        raise TypeError(f"give the frame in place of the dict, so that {plate.name!r} finds its members by their names")
    matrix = value if isinstance(value, Tensor | numpy.ndarray) else numpy.array(value, dtype=object)
    if matrix.shape[1:2] != (len(plate.members),):
        raise ValueError(
            f"the plate {plate.name!r} takes values of the shape [rows, {len(plate.members)}], not {list(matrix.shape)}"
        )
    return matrix


def _plain(rows: Any) -> Any:
    """What came as lists is read as a list."""
    return rows.tolist() if isinstance(rows, numpy.ndarray) and rows.dtype == object else rows
