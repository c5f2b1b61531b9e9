"""Rebuilds a tree as one release would have written it. This is all there is to converting between versions."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuseline.record.burn import catalog
from fuseline.record.burn.ids import loadable, new_id
from fuseline.record.burn.inference import fits
from fuseline.record.burn.releases import FIRST
from fuseline.record.burn.schema import (
    Builtin,
    Enum,
    Leaf,
    Map,
    Members,
    Node,
    Option,
    Repeated,
    Struct,
    is_constant,
    resolve,
)
from fuseline.record.burn.trees import Absent, Param, children, flatten, has_tensors, is_variant
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, brief, listed
from fuseline.record.limits import is_count


def conform(value: Any, node: Node, release: int) -> Any:
    """Constants are made up and dropped as needed. Anything else must be in both the tree and the schema."""
    return _Conformer(release).conform(value, node, "")


@dataclass(frozen=True)
class _Conformer:
    release: int

    def conform(self, value: Any, node: Node, path: str) -> Any:
        if isinstance(node, Builtin):
            value = self._for_builtin(value, node.name, path)
        match node := resolve(node, self.release):
            case Leaf():
                return self._leaf(value, node, path)
            case Option(inner, assumed_present) if is_constant(inner):
                constant = self.conform(value, inner, path)
                return constant if assumed_present and value is not Absent.ABSENT else Absent.ABSENT
            case Option(inner):
                return None if value is None else self.conform(value, inner, path)
            case Repeated(element, length):
                count = length if length is not None else len(value) if isinstance(value, list) else 0
                return self._members(value, [element] * count, path)
            case Members(members):
                return self._members(value, list(members), path)
            case Struct(fields):
                given = self._among(value, list(fields), path)
                return {key: self.conform(given.get(key), field, join(path, key)) for key, field in fields.items()}
            case Map(inner) if isinstance(value, dict):
                return {loadable(key): self.conform(member, inner, join(path, key)) for key, member in value.items()}
            case Enum(variants):
                variant, member = self._variant(value, node, path)
                return {variant: self.conform(member, variants[variant], join(path, variant))}
        raise self._mismatch(value, "a map", path)

    def _for_builtin(self, value: Any, name: str, path: str) -> Any:
        if self.release < (first := catalog.FIRST_RELEASES.get(name, FIRST)):
            raise RecordError(
                f"{path or 'the record'} is a {name}, which came with Burn 0.{first}; write a later version"
            )
        if name not in catalog.WRAPPERS or not isinstance(value, dict):
            return value
        wrapper, target = catalog.WRAPPERS[name], resolve(Builtin(name), self.release)
        value = value.get(wrapper, value)
        return {wrapper: value} if isinstance(target, Struct) and wrapper in target.fields else value

    def _leaf(self, value: Any, leaf: Leaf, path: str) -> Any:
        match leaf:
            case Leaf.CONSTANT | Leaf.UNIT if not has_tensors(value):
                return None
            case Leaf.PARAM if isinstance(value, Param):
                return Param(new_id(path, self.release) if value.id is None else loadable(value.id), value.tensor)
            case Leaf.TENSOR if isinstance(value, Tensor | Param):
                return value if isinstance(value, Tensor) else value.tensor
            case Leaf.COUNT if is_count(value):
                return value
            case Leaf.SIGNED if type(value) is int and abs(value) < 2**31:
                return value
            case Leaf.FLOAT if type(value) in (int, float):
                return float(value)
            case Leaf.OTHER:
                return value
        raise self._mismatch(value, leaf.value, path)

    def _members(self, value: Any, members: list[Node], path: str) -> list[Any]:
        given = self._among(value, [str(index) for index in range(len(members))], path)
        return [self.conform(given.get(str(index)), member, join(path, index)) for index, member in enumerate(members)]

    def _among(self, value: Any, keys: list[str], path: str) -> dict[str, Any]:
        if value is not None and value is not Absent.ABSENT and not isinstance(value, dict | list):
            raise self._mismatch(value, listed(keys), path)
        given, known = {str(key): member for key, member in children(value)}, set(keys)
        if lost := [name for key in given if key not in known for name, _ in flatten(given[key], join(path, key))]:
            raise RecordError(
                f"there is no place for {listed(lost)} in the layout of Burn 0.{self.release}; "
                "write a later version, or correct the schema"
            )
        return given

    def _variant(self, value: Any, node: Enum, path: str) -> tuple[str, Any]:
        if is_variant(value):
            ((variant, value),) = value.items()
            candidates = [variant]
        elif node.chosen:
            candidates = [node.chosen]
        else:
            candidates = [name for name, inner in node.variants.items() if fits(value, inner, has_constants=False)]
            exact = [name for name in candidates if fits(value, node.variants[name], has_constants=True)]
            candidates = exact or candidates
        if len(candidates) != 1 or candidates[0] not in node.variants:
            raise RecordError(
                f"{path} is {' or '.join(candidates) or 'of no variant'}, and must be one of {listed(node.variants)} "
                f"in Burn 0.{self.release}; name its variant in the schema"
            )
        return candidates[0], value

    def _mismatch(self, value: Any, expected: str, path: str) -> RecordError:
        found = "nothing" if value is None else brief(value)
        return RecordError(
            f"Burn 0.{self.release} has {expected} at {path or 'the top'}, and this record has {found}; "
            "correct the schema or the model"
        )
