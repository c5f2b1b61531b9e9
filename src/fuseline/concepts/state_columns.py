"""From a list, an array or a column to the states that it means, with a warning where it is probably misread.

A number may be a state's position or its name. An integer array or column is positions, and so is every tensor. Where
states are numerals such as "1" to "5", numbers that come in a frame, or as floats, are names. So are all but a tensor's
for a variable that is `numbered`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from fuseline.concepts.frames import (
    MISSING_WORDS,
    as_number,
    categories_of,
    cells_of,
    distinct_cells,
    gap_advice,
    is_gap,
    is_number,
    is_truth,
    numeric_array,
)
from fuseline.concepts.names import UnknownNameError, unknown
from fuseline.concepts.variables import Binary, Discrete
from fuseline.warning import warn

UNSEEN = -1
YES = frozenset({"yes", "y", "true", "t", "present", "positive", "pos", "on", "+"})
NO = frozenset({"no", "n", "false", "f", "absent", "negative", "neg", "off", "none", "-", "0", "-1"})
TRUTHS = ("false", "true")
NEGATIONS = ("no", "not", "non", "un", "without")
LONG_COLUMN = 100
"""From here on, a state that never occurs is no longer put down to the luck of a batch."""
BY_NAME = "give the whole frame, or the column as text, or declare the variable with numbered=True"


def read_states(variable: Discrete, column: Any, *, in_frame: bool = False) -> Tensor:
    """Positions as integers, or probabilities as floats."""
    if isinstance(column, set | frozenset):
        raise TypeError(
            f"{variable.name!r} cannot take a set. To see one of several states, give a dict with 1 for each of them "
            "and 0 for the others; for a state in each row, give a list"
        )
    by_name = in_frame or variable.numbered
    if (array := numeric_array(column)) is not None:
        if array.dtype.kind == "b":
            return truth_positions(variable, torch.tensor(array.copy()))
        # Anything wider has a probability for each state.
        one_a_row = array.ndim < 2 or (array.shape[1:] == (1,) and len(variable.states) > 1)
        return torch.from_numpy(_from_numbers(variable, array.flatten(), by_name) if one_a_row else array.copy())
    is_column = hasattr(column, "__array__")
    cells, rows = distinct_cells(variable.name, cells_of(column[:, 0] if _is_one_column(column) else column))
    filled = [cell for cell in cells if not is_gap(cell)]
    if filled and all(map(is_truth, filled)):
        places = truth_positions(variable, torch.tensor([False, True])).tolist()
        found = [UNSEEN if is_gap(cell) else places[int(cell)] for cell in cells]
    elif filled and all(is_number(cell) or is_truth(cell) for cell in filled):
        if not (by_name or is_column or isinstance(variable, Binary)):
            raise _ambiguous(variable, filled[0])
        numbers = numpy.array([math.nan if is_gap(cell) else float(cell) for cell in cells])
        return torch.from_numpy(_from_numbers(variable, numbers[rows], by_name))
    else:
        if not (by_name or is_column) and (odd := [cell for cell in filled if is_number(cell) or is_truth(cell)]):
            raise _ambiguous(variable, odd[0])
        found = [position_of(variable, cell) for cell in cells]
    _doubt_gaps(variable, column, cells, rows)
    return torch.from_numpy(numpy.array(found, numpy.int64)[rows])


def _is_one_column(column: object) -> bool:
    return isinstance(column, numpy.ndarray) and column.shape[1:] == (1,)


def _ambiguous(variable: Discrete, cell: object) -> TypeError:
    # Among states named "1" to "5", the number 3 could be a name or a position.
    return TypeError(
        f"{variable.name!r} cannot take {cell!r}. Give a state's name such as {variable.states[-1]!r}, a list with a "
        "name or None for each row, an integer tensor of positions, or a dict of probabilities by state"
        + ". For numbers to name its states, declare it with numbered=True"
        * numerals_differ(tuple(variable.states))
    )


def position_of(variable: Discrete, cell: Any) -> int:
    """That of the state which a cell names, but for spaces around it or another spelling of its number or truth."""
    if isinstance(cell, str) and cell in variable.states:
        return variable.states.index(cell)
    if is_gap(cell):
        return UNSEEN
    text, number = str(cell).strip(), as_number(cell)
    alike = [at for at, state in enumerate(variable.states) if state.strip() == text or as_number(state) == number]
    # A space after the comma keeps `read_csv` from taking these for booleans.
    if not alike and text.casefold() in TRUTHS and (true := true_position(tuple(variable.states))) is not None:
        return true if text.casefold() == "true" else 1 - true
    if len(alike) != 1:
        raise UnknownNameError(f"{unknown(f'state of {variable.name!r}', cell, variable.states)}{gap_advice(cell)}")
    return alike[0]


def _from_numbers(variable: Discrete, numbers: NDArray[Any], by_name: bool) -> NDArray[Any]:
    gaps = numpy.isnan(numbers)
    seen, floats = numbers[~gaps], numbers.dtype.kind == "f"
    chances = floats and isinstance(variable, Binary) and bool(((seen >= 0) & (seen <= 1)).all())
    if numerals_differ(tuple(variable.states)):
        named = _named_positions(variable, numbers)
        strangers = numbers[~gaps & (named == UNSEEN)]
        naming = by_name or (floats and not chances)
        if naming and not len(strangers):
            return named
        if naming and not chances:
            raise ValueError(
                f"{variable.name!r} has the states {variable.states}, which numbers name here, and {strangers[0]:g} "
                "is none of them. Mark a gap with NaN or None; positions go in an integer tensor"
            )
        if not len(strangers):
            _doubt_positions(variable, seen, named[~gaps])
    elif len(variable.states) == 2:
        _doubt_pair(variable, seen)
    if not floats:
        return numbers.astype(numpy.int64)
    fractions = seen[numpy.isinf(seen) | (seen != seen.round())]
    if UNSEEN in seen and len(variable.states) == 2:
        raise ValueError(
            f"{variable.name!r} takes 0 and 1, never logits or signs, but has -1. If that means "
            f"{variable.states[0]!r}, replace it by 0; if it marks a gap, by NaN"
        )
    # A frame's 0 and 1 become positions with or without a gap, so that a plate can read its columns together.
    if isinstance(variable, Binary) and (len(fractions) or not by_name):
        return numbers.astype(numpy.float64)
    if len(fractions):
        raise ValueError(
            f"{variable.name!r} has no state at position {fractions[0]:g}. Give whole numbers or names for "
            f"{variable.states}, or probabilities in the shape [rows, {len(variable.states)}]"
        )
    return numpy.where(gaps, UNSEEN, numbers).astype(numpy.int64)


def _named_positions(variable: Discrete, numbers: NDArray[Any]) -> NDArray[Any]:
    """Of the one state that each number names, if there is one."""
    # Numerals are rounded as the column is, so that 0.1 in float32 finds its state.
    dtype = numbers.dtype if numbers.dtype.kind == "f" else None
    matches = numbers[:, None] == numpy.array([as_number(state) for state in variable.states], dtype)
    return numpy.where(matches.sum(1) == 1, matches.argmax(1), UNSEEN)


@functools.lru_cache(maxsize=1024)
def numerals_differ(states: tuple[str, ...]) -> bool:
    """Whether some state is named by a number other than its position."""
    return any(number != place for place, number in enumerate(map(as_number, states)) if not math.isnan(number))


def out_of_range(variable: Discrete, position: int) -> ValueError:
    count, advice = len(variable.states), ""
    if position in map(as_number, variable.states):
        advice = f". Integers are positions here; for the state of that name, {BY_NAME}"
    elif position == count:
        advice = ". If these count from 1, subtract 1"
    return ValueError(
        f"{variable.name!r} has no state at position {position}; give 0 to {count - 1} for {variable.states}, or "
        f"{UNSEEN} for a row that says nothing{advice}"
    )


def truth_positions(variable: Discrete, truths: Tensor) -> Tensor:
    """True is the second state of a binary variable. Any other must have two whose names say which is which."""
    true = true_position(tuple(variable.states))
    if isinstance(variable, Binary):
        if true == 0:
            first, second = variable.states
            warn(
                f"True means the second state of {variable.name!r}, which is {second!r}. Give the states' names, or "
                f"declare Binary({variable.name!r}, {[second, first]})"
            )
        return truths.long()
    if true is None:
        raise TypeError(f"{variable.name!r} is not Binary, so True means none of {variable.states}; name the state")
    return (truths if true else ~truths).long()


@functools.lru_cache(maxsize=1024)
def true_position(states: tuple[str, ...]) -> int | None:
    """Which of two states says yes, if their names tell."""
    if len(states) != 2:
        return None
    words = [state.strip().casefold() for state in states]
    for true, (yes, no) in enumerate([words, words[::-1]]):
        # One letter alone tells nothing: F may stand beside M.
        says_no = no in NO and (len(no) > 1 or yes in YES or as_number(yes) == 1) and yes not in NO
        negated = no.endswith(yes) and no.removesuffix(yes).rstrip(" _-") in NEGATIONS
        if says_no or negated or (yes in YES and len(yes) > 1 and no not in YES):
            return true
    return None


def _doubt_positions(variable: Discrete, numbers: NDArray[Any], named: NDArray[Any]) -> None:
    """For numbers that all name states, and are read as positions. Beyond the last position, an error follows."""
    if (numbers != named).any() and numbers.min() >= UNSEEN and numbers.max() < len(variable.states):
        warn(
            f"the numbers given for {variable.name!r} are read as positions, from 0 for {variable.states[0]!r} and "
            f"with -1 for a gap, though they look like its states {variable.states}. For the states of those names, "
            f"{BY_NAME}; for positions, give an integer tensor"
        )


def _doubt_pair(variable: Discrete, numbers: NDArray[Any]) -> None:
    """For the numbers given for two states, which are read as positions."""
    found, (first, second) = set(numpy.unique(numbers).tolist()), variable.states
    if found == {-1, 1} and numbers.dtype.kind != "f":
        warn(
            f"{variable.name!r} is given only -1 and +1, and -1 is read as a gap. If it means {first!r}, replace it "
            "by 0; if it is a gap, give NaN or an integer tensor"
        )
    if found - {UNSEEN} and found <= {UNSEEN, 0, 1} and true_position((first, second)) == 0:
        warn(
            f"0 and 1 are positions, so for {variable.name!r} 1 means {second!r}. Give the states' names, or declare "
            f"the states as {[second, first]}; for positions, give an integer tensor"
        )


def _doubt_gaps(variable: Discrete, column: Any, cells: Sequence[Any], rows: NDArray[numpy.int64]) -> None:
    if MISSING_WORDS.isdisjoint(variable.states) or not hasattr(column, "iloc"):
        return
    texts = {cell for cell in (*cells, *categories_of(column)[0]) if isinstance(cell, str)}
    lost = [state for state in variable.states if state in MISSING_WORDS and state not in texts]
    gaps = numpy.array([is_gap(cell) and not isinstance(cell, str) for cell in cells], bool)[rows].sum()
    # A short batch may well have a gap and lack a state.
    if lost and gaps and (len(rows) >= LONG_COLUMN or 4 * gaps >= len(rows)):
        warn(
            f"the column of {variable.name!r} has gaps but never the state {lost[0]!r}, which pandas.read_csv turns "
            'into a gap. Read the file with keep_default_na=False; true gaps may be given as ""'
        )
