"""The names that pgmpy's and pyAgrum's readers of BIF both take, and the nearest such name to any other."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

NAME = re.compile(r"(?!\d+([eE.%?-]|$))\w[\w.%?-]*", re.ASCII)
"""Neither reader takes quotation marks, and pyAgrum takes what starts like a number for one."""
INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
KEYWORDS = frozenset({"network", "variable", "probability", "property", "type", "discrete", "default", "table"})
TABLE_START = re.compile(r"(table|default)(?=[-+eE.\d])")
"""pgmpy finds this anywhere in a variable's name, and reads on for probabilities."""
SIGNS = {"<=": "le", ">=": "ge", "≤": "le", "≥": "ge", "<": "lt", ">": "gt", "+": "plus"}
"""Without these, "<5" and ">5" would differ only by a counter."""


@dataclass(frozen=True)
class Renaming:
    """The names that were changed in a file, from old to new."""

    variables: dict[str, str] = field(default_factory=dict)
    states: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the variable's old name."""

    def __bool__(self) -> bool:
        return bool(self.variables or self.states)


def portable_names(given: Mapping[str, Sequence[str]]) -> Renaming:
    """For variables' names, each with its states."""
    # pgmpy takes variables whose names differ only in case for the same.
    variables = _replacements(list(given), _is_portable, str.lower)
    states = {name: _replacements(own, _is_portable_state, str) for name, own in given.items()}
    return Renaming(variables, {name: changed for name, changed in states.items() if changed})


def _is_portable(name: str) -> bool:
    return _is_word(name) and not TABLE_START.search(name)


def _is_portable_state(name: str) -> bool:
    return _is_word(name) or bool(INTEGER.fullmatch(name))


def _is_word(name: str) -> bool:
    return bool(NAME.fullmatch(name)) and name not in KEYWORDS


def _replacements(names: Sequence[str], portable: Callable[[str], bool], key: Callable[[str], str]) -> dict[str, str]:
    """Names that are portable come first, so that no replacement takes theirs."""
    owners = {key(name): name for name in reversed(names) if portable(name)}
    changed = {}
    for name in names:
        if owners.get(key(name)) != name:
            stem = _plain(name)
            choices = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
            changed[name] = next(choice for choice in choices if key(choice) not in owners)
            owners[key(changed[name])] = name
    return changed


def _plain(name: str) -> str:
    name = re.sub(r"^-(?=[\d.])", "minus ", name)
    for sign, word in SIGNS.items():
        name = name.replace(sign, f" {word} ")
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    plain = TABLE_START.sub(r"\1_", "_".join(re.findall(r"\w+", letters, re.ASCII)))
    return plain if _is_word(plain) else f"_{plain}"
