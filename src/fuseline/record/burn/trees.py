"""A record as a tree of dictionaries, lists, parameters, tensors and plain values. A constant is None."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError
from fuseline.record.limits import Budget

_MOST_SKIPPED_MEMBERS = 64


@dataclass(frozen=True, eq=False)
class Param:
    """A tensor with an id: a parameter or a running statistic."""

    id: str | None
    tensor: Tensor


class Absent(Enum):
    """An optional constant that is not there. Only bincode tells it from one that is."""

    ABSENT = None


def is_variant(value: Any) -> bool:
    """An enum is a map with one entry, and Rust capitalises variants but not fields."""
    return isinstance(value, dict) and len(value) == 1 and next(iter(value))[:1].isupper()


def children(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, dict | list):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def flatten(value: Any, path: str = "", variants: bool = True) -> Iterator[tuple[str, Any]]:
    """The dotted path and value of all that is not a constant, in the file's order."""
    if isinstance(value, dict | list):
        hidden = not variants and is_variant(value)
        for key, member in children(value):
            yield from flatten(member, path if hidden else join(path, key), variants)
    elif value is not None and value is not Absent.ABSENT:
        yield path, value


def params(value: Any, variants: bool = True) -> dict[str, Param]:
    """A bare tensor counts as a parameter with no id."""
    leaves = ((path, leaf) for path, leaf in flatten(value, "", variants) if isinstance(leaf, Param | Tensor))
    return {path: leaf if isinstance(leaf, Param) else Param(None, leaf) for path, leaf in leaves}


def has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Param | Tensor) for _, leaf in flatten(value))


def nest(flat: Mapping[str, Any]) -> Any:
    """Undoes `flatten`. Numbered fields become a list, with None for the members that are not named."""
    if set(flat) == {""}:
        return flat[""]
    root: dict[str, Any] = {}
    budget = Budget()
    for path, leaf in flat.items():
        *parents, name = path.split(".")
        budget.spend(1 + len(parents), len(parents))
        holder: Any = root
        for parent in parents:
            holder = holder.setdefault(parent, {}) if isinstance(holder, dict) else None
        if not isinstance(holder, dict) or name in holder:
            raise RecordError(f"{path} is inside a tensor or layer of the same path, or around one; rename it")
        holder[name] = leaf
    return _with_lists(root, budget)


def _with_lists(value: Any, budget: Budget) -> Any:
    if not isinstance(value, dict):
        return value
    members = {key: _with_lists(member, budget) for key, member in value.items()}
    numbers = [int(key) for key in members if key.isdecimal() and len(key) < 8 and str(int(key)) == key]
    if not members or len(numbers) < len(members) or max(numbers) >= len(numbers) + _MOST_SKIPPED_MEMBERS:
        return members
    budget.spend(max(numbers))
    return [members.get(str(number)) for number in range(max(numbers) + 1)]


def map_tensors(value: Any, function: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(member, function, join(path, key)) for key, member in value.items()}
    if isinstance(value, list):
        return [map_tensors(member, function, join(path, index)) for index, member in enumerate(value)]
    if isinstance(value, Param):
        return Param(value.id, function(path, value.tensor))
    return function(path, value) if isinstance(value, Tensor) else value
