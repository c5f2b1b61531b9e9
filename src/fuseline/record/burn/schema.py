"""The Rust type of a record, which bincode needs and no file states."""

import enum
import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuseline.record.burn import catalog
from fuseline.record.burn.releases import COLLAPSED_CONSTANTS, FIRST, LAST, RANK_ZERO
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, about, brief, listed
from fuseline.record.limits import MOST_VALUES, Budget, is_count

SchemaLike = str | os.PathLike[str] | Mapping[str, Any] | list[Any]


class Leaf(enum.Enum):
    CONSTANT = "constant"
    PARAM = "Param"
    TENSOR = "Tensor"
    COUNT = "usize"
    SIGNED = "i32"
    FLOAT = "f64"
    UNIT = "unit"
    OTHER = "other"
    """A plain value in a hand-written record, whose Rust type the file does not show."""


@dataclass(frozen=True)
class Builtin:
    name: str
    variant: str | None = None


@dataclass(frozen=True)
class Option:
    inner: "Node"
    assumed_present: bool = True
    """For a constant, if the source does not say."""


@dataclass(frozen=True)
class Repeated:
    """A `Vec`, or with a length a fixed array."""

    element: "Node"
    length: int | None = None


@dataclass(frozen=True)
class Members:
    """A tuple, or if `counted` a `Vec` whose elements are described one by one."""

    members: tuple["Node", ...]
    counted: bool = False


@dataclass(frozen=True)
class Struct:
    fields: Mapping[str, "Node"]


@dataclass(frozen=True)
class Enum:
    variants: Mapping[str, "Node"]
    chosen: str | None = None
    complete: bool = True
    """Whether all variants are known, so that they can be numbered."""


@dataclass(frozen=True)
class Map:
    value: "Node"


@dataclass(frozen=True)
class Ranked:
    """One parameter's state in an optimizer's record, inside its `V1` and `RankN`."""

    state: "Node"


Node = Leaf | Builtin | Option | Repeated | Members | Struct | Enum | Map | Ranked

_FIELD = re.compile(r"(\w+)(?::([^@]+))?(?:@(\d*)-(\d*))?")
_ARRAY = re.compile(r"(.+)\[(\d{0,6})\]", re.ASCII)
_BUILTINS = {**catalog.STRUCTS, **catalog.ENUMS, **catalog.SCHEDULERS}


def resolve(node: Node, release: int) -> Node:
    """What `node` is in one release, at its top level."""
    match node:
        case Builtin(name, variant) if name in catalog.ENUMS:
            return Enum(fields_of(name, release), variant)
        case Builtin(name) if name in catalog.SCHEDULERS:
            members = tuple(fields_of(name, release).values())
            return Members(members) if len(members) > 1 else members[0]
        case Builtin(name):
            return Struct(fields) if (fields := fields_of(name, release)) else Leaf.CONSTANT
        case Ranked(state):
            return Enum({"V1": Enum({f"Rank{rank}": state for rank in range(0 if release in RANK_ZERO else 1, 9)})})
    return Leaf.CONSTANT if release in COLLAPSED_CONSTANTS and is_constant(node) else node


def is_constant(node: Node) -> bool:
    match node:
        case Option(inner) | Repeated(inner):
            return is_constant(inner)
        case Members(members):
            return bool(members) and all(map(is_constant, members))
    return node is Leaf.CONSTANT


@functools.cache
def fields_of(name: str, release: int) -> dict[str, Node]:
    matches = filter(None, map(_FIELD.fullmatch, _BUILTINS[name].split()))
    return {m[1]: _named(m[2] or "constant") for m in matches if int(m[3] or FIRST) <= release <= int(m[4] or LAST)}


def parse_schema(schema: SchemaLike) -> Node:
    """Takes a schema, or the path of a JSON file with one."""
    if isinstance(schema, os.PathLike) or (isinstance(schema, str) and schema.lower().endswith(".json")):
        with about(schema):
            try:
                content = json.loads(Path(schema).read_bytes(), object_pairs_hook=_without_repeats)
            except (ValueError, RecursionError) as error:
                raise RecordError(f"the schema is not valid JSON ({error})") from error
            return _parsed(content, "", Budget(), 0)
    return _parsed(schema, "", Budget(), 0)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"a field is named twice among {listed(key for key, _ in pairs)}")
    return members


def _parsed(schema: Any, path: str, budget: Budget, depth: int) -> Node:
    budget.spend(depth=depth)

    def inner(member: Any, key: object = "") -> Node:
        return _parsed(member, join(path, key), budget, depth + 1)

    def each(members: Mapping[Any, Any]) -> dict[str, Node]:
        return {str(key): inner(member, key) for key, member in members.items()}

    match schema:
        case str():
            budget.spend(depth=depth + schema.count("?") + schema.count("["))
            with about(f"the schema of {path}" if path else "the schema"):
                return _named(schema.strip())
        case [element]:
            return Repeated(inner(element))
        case {"$option": member}:
            return Option(inner(member))
        case {"$array": [element, length]} if is_count(length) and length <= MOST_VALUES:
            return Repeated(inner(element), length)
        case {"$tuple": [*members]} | {"$vec": [*members]}:
            return Members(tuple(inner(member, index) for index, member in enumerate(members)), "$vec" in schema)
        case {"$enum": {**variants}} if schema.get("$variant") in (None, *variants):
            return Enum(each(variants), schema.get("$variant"))
        case {**fields} if not any(str(key).startswith("$") for key in fields):
            return Struct(each(fields))
    raise RecordError(
        f"the schema of {path or 'the record'} is {brief(schema)} that stands for no type; "
        "give a type's name, a struct's fields, [element], or one of $option, $array, $tuple, $vec and $enum"
    )


def _named(text: str) -> Node:
    if text.endswith("?"):
        return Option(_named(text[:-1]))
    if match := _ARRAY.fullmatch(text):
        return Repeated(_named(match[1]), int(match[2]) if match[2] else None)
    if text == "unset":
        return Option(Leaf.CONSTANT, assumed_present=False)
    if text in (leaf.value for leaf in Leaf):
        return Leaf(text)
    name, _, variant = text.partition(".")
    if name not in _BUILTINS or (variant and (name not in catalog.ENUMS or variant not in fields_of(name, LAST))):
        raise RecordError(
            f"{brief(text)} is not a known type; write constant for a field without parameters, "
            f"a struct's fields for a module of your own, Param, or one of {listed(catalog.MODULES)}"
        )
    return Builtin(name, variant or None)
