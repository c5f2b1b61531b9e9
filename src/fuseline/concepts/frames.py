"""Frames, their columns and their cells, as pandas and Polars hand them to NumPy. Neither is imported."""

import difflib
import functools
import itertools
import math
import numbers
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Protocol

import numpy
from numpy.typing import NDArray

from fuseline.concepts.names import listing, require_distinct
from fuseline.warning import warn

NUMERAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE | re.ASCII)
SPACING = re.compile(r"[\s_\-\"'\ufeff\u200b]|ï»¿")
"""The last is a byte order mark that was read as Latin-1."""
REPEATED = re.compile(r"(\.|_duplicated_)\d+$")
"""What pandas and Polars add to a name that a file's header has twice."""
LIKENESS = 0.85
"""Enough for one wrong letter in seven, or one missing in four."""
MISSING_WORDS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "None", "NULL", "null", "NaN", "nan"})
"""`pandas.read_csv` takes these for gaps, and `polars.read_csv` for text."""


class Column(Protocol):
    """An array, or a `Series` of pandas or Polars."""

    def __array__(self) -> NDArray[Any]: ...


class Frame(Protocol):
    """A `DataFrame` of pandas or Polars."""

    @property
    def columns(self) -> Iterable[Any]: ...

    def __getitem__(self, name: str, /) -> Any: ...


def columns_of(table: Any, argument: str) -> list[tuple[Any, Any]]:
    """Those of a frame, or of one row of a pandas frame, each after its name. Two may have the same name."""
    if hasattr(type(table), "collect"):
        raise TypeError(f"{argument} is a lazy frame, which has no rows yet; call its collect()")
    # Arrow's tables have the data where the others have the names.
    if hasattr(type(table), "column_names"):
        return list(zip(table.column_names, table.columns, strict=True))
    if hasattr(table, "columns"):
        return [(name, table[name]) for name in table.columns]
    if hasattr(table, "index") and hasattr(table, "items") and all(isinstance(name, str) for name in table.index):
        return [(name, [cell]) for name, cell in table.items()]
    raise TypeError(f"{argument} is a dict from variables' names to values, or a frame, not a {type(table).__name__}")


def trimmed(name: Any) -> Any:
    """Without the spaces that a header such as "age, sex" leaves around a column's name."""
    return name.strip() if isinstance(name, str) else name


def named_columns(columns: Iterable[tuple[Any, Any]], names: Collection[str], argument: str) -> dict[str, Any]:
    """The columns that have one of these names."""
    columns = [(name if name in names else trimmed(name), column) for name, column in columns]
    require_distinct((name for name, _ in columns if name in names), f"the columns of {argument}")
    found = {name: column for name, column in columns if name in names}
    others = [name for name, _ in columns if name not in names]
    if others:
        absent = tuple(name for name in names if name not in found)
        for doubt in _doubts(tuple(map(str, others)), tuple(found), absent, argument):
            warn(doubt)
    if not found:
        raise ValueError(
            f"no column of {argument} is named after a variable: it has {listing(others) or 'none'}, and the "
            f"variables are {listing(list(names))}. Rename the columns, or check the file's separator and header row"
        )
    return found


# Every batch of a table has the same header.
@functools.lru_cache(maxsize=64)
def _doubts(others: tuple[str, ...], read: tuple[str, ...], absent: tuple[str, ...], argument: str) -> list[str]:
    """Other columns are left alone, so one that was meant for a variable would be lost in silence."""
    found, wanted = ({_spelling(name): name for name in names} for names in (read, absent))
    doubts = []
    for column in others:
        spelling = _spelling(column)
        if name := wanted.get(spelling):
            raise ValueError(
                f"{argument} has the column {column!r}, but the variable is {name!r}; rename the column, or drop it"
            )
        if name := found.get(spelling) or found.get(_spelling(REPEATED.sub("", column))):
            doubts.append(f"{argument} has the columns {name!r} and {column!r}, and only the first is read; drop one")
        elif near := difflib.get_close_matches(spelling, wanted, 1, LIKENESS):
            doubts.append(
                f"{argument} has no column {wanted[near[0]]!r}, and its column {column!r} is not read; rename that "
                "column, or drop it"
            )
    return doubts


def _spelling(name: str) -> str:
    return SPACING.sub("", name).casefold()


def is_gap(cell: Any) -> bool:
    """None, blank text, and what differs from itself: NaN, `pandas.NaT` and `pandas.NA`."""
    if cell is None or isinstance(cell, str):
        return not (cell or "").strip()
    differs = cell != cell
    # Every comparison with `pandas.NA` gives `pandas.NA`.
    return bool(differs) if isinstance(differs, bool | numpy.bool_) else differs is cell


def is_truth(cell: object) -> bool:
    return isinstance(cell, bool | numpy.bool_)


def is_number(cell: object) -> bool:
    return isinstance(cell, numbers.Real | Decimal) and not is_truth(cell)


def as_number(cell: Any) -> float:
    """What a number or a numeral such as "3" stands for. All else is NaN."""
    return float(cell) if is_number(cell) or (isinstance(cell, str) and NUMERAL.fullmatch(cell)) else math.nan


def distinct_cells(name: str, cells: Sequence[Any]) -> tuple[list[Any], NDArray[numpy.int64]]:
    """The cells that differ, and for each row the place of its own among them."""
    places: dict[Any, int] = defaultdict(itertools.count().__next__)
    try:
        rows = numpy.fromiter(map(places.__getitem__, cells), numpy.int64, len(cells))
    except TypeError:
        odd = next((cell for cell in cells if not isinstance(cell, Hashable)), cells[0])
        raise TypeError(
            f"{name!r} cannot take {odd!r}. Give one value for each row, or probabilities in a floating-point tensor"
        ) from None
    return list(places), rows


def cells_of(column: Any) -> list[Any]:
    """In the order of the rows, whatever the column's index says."""
    if not hasattr(column, "__array__"):
        return list(column) if isinstance(column, Iterable) and not isinstance(column, str | Mapping) else [column]
    array = numpy.atleast_1d(numpy.asarray(column))
    # As Python's objects, times in nanoseconds would be integers.
    cells: list[Any] = list(array) if array.dtype.kind in "mM" else array.tolist()
    return cells


def numeric_array(column: Any) -> NDArray[Any] | None:
    """The column, if NumPy holds it as numbers or booleans. Integers with a gap come as floats with NaN."""
    if hasattr(column, "__array__") and (array := numpy.asarray(column)).dtype.kind in "biuf":
        return array
    return None


def categories_of(column: Any) -> tuple[list[Any], bool]:
    """Those that the column's type declares, and whether they have an order, as those of Polars' `Enum` do."""
    dtype = getattr(column, "dtype", None)
    # Those of Polars' `Categorical` are no list, and are shared with other columns.
    if not hasattr(categories := getattr(dtype, "categories", None), "to_list"):
        return [], False
    return cells_of(categories), getattr(dtype, "ordered", True)


def numbers_of(name: str, column: Any) -> Any:
    """With NaN for gaps, in a form that `torch.as_tensor` takes."""
    if (array := numeric_array(column)) is not None:
        return array.astype(numpy.float64)
    return [_number(name, cell) for cell in cells_of(column)]


def _number(name: str, cell: Any) -> Any:
    if is_gap(cell):
        return math.nan
    if isinstance(cell, list | tuple | numpy.ndarray):
        return [_number(name, each) for each in cells_of(cell)]
    if math.isnan(number := float(cell) if is_truth(cell) else as_number(cell)):
        if hasattr(cell, "requires_grad"):
            return cell
        raise TypeError(
            f"{name!r} is continuous and takes numbers, with None or NaN for unseen, not {cell!r}{gap_advice(cell)}"
        )
    return number


def gap_advice(cell: object) -> str:
    """To end an error about this cell with."""
    if isinstance(cell, str) and cell.strip() in {*MISSING_WORDS, "?", "-", "."}:
        return f". If {cell!r} marks a gap, tell read_csv so, with na_values= in pandas or null_values= in Polars"
    return ""
