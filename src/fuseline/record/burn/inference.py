"""Recognises Burn's built-in types in a tree by their fields, since no file names a type."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fuseline.record.burn import catalog
from fuseline.record.burn.releases import LAST, RELEASES
from fuseline.record.burn.schema import (
    Builtin,
    Enum,
    Leaf,
    Members,
    Node,
    Option,
    Repeated,
    Struct,
    fields_of,
    is_constant,
    resolve,
)
from fuseline.record.burn.trees import Param, has_tensors, is_variant
from fuseline.record.limits import is_count


def infer(value: Any, has_constants: bool) -> Node:
    """A schema for a module's tree. Burnpack's trees lack the constants, and so leave more to guess."""
    if isinstance(value, list):
        return sequence([infer(member, has_constants) for member in value])
    if not isinstance(value, dict):
        if isinstance(value, Param | Tensor):
            return Leaf.PARAM if isinstance(value, Param) else Leaf.TENSOR
        return Leaf.CONSTANT if value is None else Leaf.OTHER
    for name in (*catalog.MODULES, *catalog.MODULE_ENUMS):
        if value and fits(value, Builtin(name), has_constants):
            return Builtin(name)
    fields = {key: infer(member, has_constants) for key, member in value.items()}
    return Enum(fields, complete=False) if is_variant(value) else Struct(fields)


def sequence(members: Sequence[Node]) -> Node:
    """Constants are taken for a fixed array, members of one type for a `Vec`, and others for a tuple."""
    if members and all(member is Leaf.CONSTANT for member in members):
        return Repeated(Leaf.CONSTANT, len(members))
    return Members(tuple(members), all(_same_type(member, members[0]) for member in members))


def _same_type(first: Node, second: Node) -> bool:
    if isinstance(first, Struct) and isinstance(second, Struct):
        return list(first.fields) == list(second.fields)
    return first == second or (isinstance(first, Enum) and isinstance(second, Enum))


def fits(value: Any, node: Node, has_constants: bool) -> bool:
    """Whether `value` is of the type `node` in any release."""
    if is_constant(node):
        return not has_tensors(value)
    match node:
        case Builtin(name) if name in catalog.STRUCTS:
            weight = value.get("weight") if isinstance(value, dict) else None
            if isinstance(weight, Param) and weight.tensor.dim() != catalog.WEIGHT_RANKS.get(name):
                return False
            return any(fits(value, Struct(fields), has_constants) for fields in _layouts(name))
        case Builtin():
            return fits(value, resolve(node, LAST), has_constants)
        case Struct(fields) if isinstance(value, dict):
            named = value.keys() == fields.keys() if has_constants else value.keys() <= fields.keys()
            return named and all(fits(value.get(key), field, has_constants) for key, field in fields.items())
        case Enum(variants) if is_variant(value):
            return all(key in variants and fits(member, variants[key], has_constants) for key, member in value.items())
        case Enum(chosen=chosen):
            return value is None and chosen is not None
        case Option(inner):
            return value is None or fits(value, inner, has_constants)
        case Repeated(element) if isinstance(value, list):
            return all(fits(member, element, has_constants) for member in value)
        case Members(members) if isinstance(value, list) and len(value) == len(members):
            return all(fits(*pair, has_constants) for pair in zip(value, members, strict=True))
        case Leaf.PARAM | Leaf.TENSOR:
            return isinstance(value, Param if node is Leaf.PARAM else Tensor)
    return node is Leaf.COUNT and is_count(value)


@functools.cache
def _layouts(name: str) -> list[Mapping[str, Node]]:
    return list({repr(fields): fields for release in RELEASES if (fields := fields_of(name, release))}.values())
