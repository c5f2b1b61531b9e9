"""Variables from the columns of a table."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
from torch import Tensor

from fuseline.concepts.frames import (
    MISSING_WORDS,
    Frame,
    as_number,
    categories_of,
    cells_of,
    columns_of,
    gap_advice,
    is_gap,
    is_number,
    is_truth,
    trimmed,
)
from fuseline.concepts.names import as_names, listing, require_distinct, require_order, unknown
from fuseline.concepts.state_columns import TRUTHS, UNSEEN, true_position
from fuseline.concepts.variables import Binary, Categorical, Continuous, Discrete, Ordinal, Variable
from fuseline.warning import warn

FEW_ROWS = 10
"""Up to here, rows that all differ are no sign of an identifier."""
IDENTIFIERS = ("id", "uid", "uuid", "index", "idx")


class _Unfit(ValueError):
    """Says why a column makes no variable."""


def variables_from_table(
    table: Frame | Mapping[str, Any], columns: str | Iterable[str] | None = None, *, most_states: int = 20
) -> list[Variable]:
    """A variable for each column of a frame or a dict of columns. The same table then serves as labels.

    Text makes a `Categorical`, and ordered categories or up to `most_states` whole numbers an `Ordinal`. Either is a
    `Binary` if it has two states, as are booleans. Other numbers make a `Continuous`. Gaps are no states. A column that
    is empty, constant or an identifier is left out with a warning, or refused if `columns` names it.
    """
    found = list(table.items()) if isinstance(table, Mapping) else columns_of(table, "the table")
    if len(found) == 1 and {";", "\t"} & set(str(found[0][0])):
        raise ValueError(f"the table has the one column {found[0][0]!r}; give read_csv the file's separator")
    require_order(columns, "the columns")
    names = [name for name, _ in found] if columns is None else as_names(columns)
    if not isinstance(table, Mapping):
        names, found = list(map(trimmed, names)), [(trimmed(name), column) for name, column in found]
    require_distinct(names, "the columns")
    require_distinct((name for name, _ in found if name in names), "the columns of the table")
    by_name = dict(found)
    if not most_states >= 2:
        raise ValueError(f"most_states is a whole number from 2 up, not {most_states!r}")
    variables, unfit = [], []
    for name in names:
        if name not in by_name:
            raise unknown("column of the table", name, map(str, by_name))
        try:
            if columns is None and _names_an_identifier(name):
                raise _Unfit("is named like an identifier")
            variables.append(_variable(name, by_name[name], most_states, chosen=columns is not None))
        except _Unfit as reason:
            unfit.append(f"{name!r} {reason}")
    if not variables or (unfit and columns is not None):
        raise ValueError(f"no variable can be made where {'; '.join(unfit) or 'there is no column'}")
    if unfit:
        dropping = ", and drop the others from a dict of labels" * isinstance(table, Mapping)
        warn(f"columns are left out: {'; '.join(unfit)}. Name those that you want in columns={dropping}")
    return variables


def _names_an_identifier(name: object) -> bool:
    """Also what pandas and Polars call the index that `to_csv` wrote."""
    if not isinstance(name, str):
        raise TypeError(f"a column's name is a string, not {name!r}; read the file with its header, or rename them")
    *before, last = name.strip().replace("_", " ").replace("-", " ").replace(".", " ").casefold().split() or [""]
    camel = name.endswith(("Id", "ID")) and name[-3:-2].islower()
    # A body mass index is none.
    return not last or name.startswith("Unnamed: ") or camel or last in (IDENTIFIERS[:3] if before else IDENTIFIERS)


def _variable(name: str, column: Any, most_states: int, chosen: bool) -> Variable:
    if isinstance(column, str | Mapping | set) or not isinstance(column, Iterable):
        raise TypeError(f"the column {name!r} is a list, an array or a series, not {column!r}")
    if isinstance(column, Tensor):
        return _from_tensor(name, column, most_states, chosen)
    cells = [cell for cell in cells_of(column) if not is_gap(cell)]
    declared, ordered = categories_of(column)
    # Categories may be anything, such as the intervals of `pandas.cut`.
    for cell in () if declared else cells:
        if not (isinstance(cell, str) or is_number(cell) or is_truth(cell)):
            raise _Unfit(f"holds {cell!r}, which is neither text nor a number")
    values = [value for value in declared or dict.fromkeys(cells) if not is_gap(value)]
    if values and all(str(value).strip().casefold() in TRUTHS for value in values):
        return Binary(name, ["False", "True"])
    numbers = [as_number(value) for value in values]
    numeric = not any(map(math.isnan, numbers))
    states = _states(values, numbers if numeric else None, keep_order=ordered)
    if len(states) < 2:
        raise _Unfit(f"holds only {states[0]!r}" if states else "is empty")
    if not declared:
        all_differ = len(states) == len(cells) > FEW_ROWS and not chosen
        whole = numeric and all(number.is_integer() for number in numbers)
        if all_differ and whole and max(numbers) - min(numbers) == len(cells) - 1:
            raise _Unfit("numbers the rows")
        if numeric and (not whole or len(states) > most_states):
            return Continuous(name)
        if all_differ and not numeric:
            raise _Unfit("has another text in each row, as an identifier does")
        if len(states) > most_states:
            raise _Unfit(_too_many(states, most_states))
        _doubt_states(name, states)
    variable = _discrete(name, states, ordered or (numeric and not declared), keep_order=ordered)
    return dataclasses.replace(variable, numbered=numeric or any(map(is_number, values)))


def _states(values: Sequence[Any], numbers: Sequence[float] | None, keep_order: bool) -> list[str]:
    """Sorted, so that they do not depend on the order of the rows."""
    names = [_state(value) for value in values]
    if numbers is None:
        return list(dict.fromkeys(names)) if keep_order else sorted(set(names))
    # Of "1" and "1.0", the shorter names the state.
    spellings = dict(sorted(zip(numbers, names, strict=True), key=lambda pair: (len(pair[1]), pair[1]), reverse=True))
    return [spellings[number] for number in (dict.fromkeys(numbers) if keep_order else sorted(spellings))]


def _state(value: Any) -> str:
    """A gap turns a column's integers into floats, which must not change their names."""
    return str(int(value)) if is_number(value) and float(value).is_integer() else str(value).strip()


def _discrete(name: str, states: list[str], ordinal: bool, keep_order: bool) -> Discrete:
    if len(states) == 2:
        return Binary(name, states[::-1] if not keep_order and true_position(tuple(states)) == 0 else states)
    return Ordinal(name, states) if ordinal else Categorical(name, states)


def _from_tensor(name: str, column: Tensor, most_states: int, chosen: bool) -> Variable:
    """As labels, a tensor's integers are positions whatever the variable is."""
    array = column.detach().cpu().numpy()
    integers = array.dtype.kind in "iu"
    gapped = numpy.where(array == UNSEEN, math.nan, array) if integers and 0 in array else array
    variable = _variable(name, gapped, most_states, chosen)
    if isinstance(variable, Discrete) and array.dtype.kind != "b":
        positions = tuple(map(str, range(len(variable.states))))
        if variable.states != positions or not (integers or isinstance(variable, Binary)):
            raise TypeError(
                f"the column {name!r} is a tensor, which gives states by integer positions from 0, but it holds "
                f"{listing(variable.states)}; give it as an array, with numpy()"
            )
    return variable


def _stray_words(states: Sequence[str]) -> list[str]:
    """Those that are no numerals, if most are."""
    words = [state for state in states if math.isnan(as_number(state))]
    return words if 2 * len(words) < len(states) else []


def _too_many(states: Sequence[str], most_states: int) -> str:
    if words := _stray_words(states):
        return f"holds numbers, but also {listing(words)}{gap_advice(words[0])}"
    return f"has {len(states)} different values, such as {states[0]!r}, and most_states is {most_states}"


def _doubt_states(name: str, states: Sequence[str]) -> None:
    # "None" is as often a real state.
    if words := [state for state in states if state in {*MISSING_WORDS, "?"} - {"None"}]:
        warn(f"{words[0]!r} becomes a state of {name!r}{gap_advice(words[0])}")
    elif strays := _stray_words(states):
        warn(
            f"{name!r} holds numbers, but also {listing(strays)}, so each value becomes a state. Mend those cells, "
            f"or give categories if that is meant{gap_advice(strays[0])}"
        )
    if list(states[:3]) == ["-1", "0", "1"]:
        warn(
            f"-1 becomes a state of {name!r}; if it marks a gap, replace it by NaN, and if not, give ordered categories"
        )
    folded = [unicodedata.normalize("NFKC", state).casefold() for state in states]
    if alike := [state for state, form in zip(states, folded, strict=True) if folded.count(form) > 1]:
        warn(f"{listing(alike)} become different states of {name!r}; if they are the same, give them one spelling")
