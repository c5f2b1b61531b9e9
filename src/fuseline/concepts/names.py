"""Errors about names and rows, in the user's terms."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

LISTED = 8


class UnknownNameError(KeyError, ValueError):
    """A `KeyError` where a mapping was indexed, and a `ValueError` where an argument was wrong."""

    def __str__(self) -> str:
        return str(self.args[0])


def unknown(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """An error that offers the nearest names; `what` is a phrase such as "state of 'lung'"."""
    names = list(known)

    def likeness(candidate: str) -> float:
        return difflib.SequenceMatcher(None, str(name).casefold(), candidate.casefold()).ratio()

    ranked = sorted(names, key=likeness, reverse=True)
    near = [candidate for candidate in ranked[:3] if likeness(candidate) >= 0.6]
    advice = f"did you mean {' or '.join(map(repr, near))}?" if near else f"choose from {listing(ranked)}"
    return UnknownNameError(f"{name!r} is not a {what}; {advice}")


def listing(items: Sequence[object]) -> str:
    shown = ", ".join(map(repr, items[:LISTED]))
    return shown if len(items) <= LISTED else f"{shown} and {len(items) - LISTED} more"


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """One name may stand for a list of one."""
    # Evidence in the place of the names would otherwise lose its values, and ask about its keys.
    if isinstance(names, Mapping):
        raise TypeError(
            f"expected a list of names, not a dict with the keys {listing(list(names))}; values go in evidence= or do="
        )
    if hasattr(names, "columns"):
        raise TypeError("expected a list of names, not a frame; give its columns' names, or put it in evidence= or do=")
    return (names,) if isinstance(names, str) else tuple(names)


def require_order(items: object, what: str) -> None:
    """A set of strings has another order in each process."""
    if isinstance(items, set | frozenset):
        raise TypeError(f"the order of {what} matters, and a set has none; give a list")


def require_distinct(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{what} must differ, but these stand twice: {listing(repeated)}")
