"""Files that hold one item and nothing else: our own, or Burn's."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from fuseline.record.burn.conformance import conform
from fuseline.record.burn.destinations import Destination, ending_of
from fuseline.record.burn.releases import LAST
from fuseline.record.burn.schema import Builtin, Node, Struct
from fuseline.record.burn.storage import read_document, write_documents
from fuseline.record.burn.trees import Param
from fuseline.record.errors import RecordError, about, warn
from fuseline.record.formats import PYTORCH_LAYOUTS, Format, format_of_file
from fuseline.record.precision import PrecisionSettings, Role
from fuseline.record.records import AdamStateItem, AdaptiveMomentumStateItem, BatchNormRecordItem
from fuseline.record.saving import open_checkpoint, save
from fuseline.record.structure import detached

Item = TypeVar("Item")

_MOMENTUM = Builtin("AdaptiveMomentumState")
_SCHEMAS: dict[type, Node] = {
    BatchNormRecordItem: Builtin("BatchNorm"),
    AdaptiveMomentumStateItem: _MOMENTUM,
    # As a schema, the name "AdamState" stands for the file of a whole optimizer.
    AdamStateItem: Struct({"momentum": _MOMENTUM}),
}
_NORM_TENSORS = ("gamma", "beta", "running_mean", "running_var")
_NORM_DEFAULTS: dict[str, Any] = {"momentum": 0.1, "epsilon": 1e-5}
"""Burn's and PyTorch's."""


def save_item(item: Any, path: Path, version: str | None) -> None:
    if ending_of(path) is None:
        if version is not None:
            raise RecordError(f"{path} is not a file for Burn; leave out version=")
        return save(path, extra=item)
    is_norm = isinstance(item, BatchNormRecordItem)
    with about(f"cannot save {path}"):
        destination = Destination.of(path, version, PrecisionSettings)
        if not is_norm and destination.format is Format.BURNPACK:
            raise RecordError("burnpack holds Adam's state only as part of a whole optimizer; write .mpk instead")
        schema = next(schema for kind, schema in _SCHEMAS.items() if isinstance(item, kind))
        document = destination.document(_tree(item), schema, Role.WEIGHT if is_norm else Role.MOMENT)
    write_documents({path: document})
    if is_norm and (own := {name: getattr(item, name) for name in _NORM_DEFAULTS}) != _NORM_DEFAULTS:
        warn(f"Burn's files hold no settings, so {own} are left out; set them again after loading")
    return None


def load_item(kind: type[Item], path: Path, version: str | None) -> Item:
    with about(path):
        if format_of_file(path) not in PYTORCH_LAYOUTS:
            schema = next(schema for base, schema in _SCHEMAS.items() if issubclass(kind, base))
            tree = read_document(path, schema, version).tree()
            try:
                return _from_tree(kind, conform(tree, schema, LAST))
            except RecordError as error:
                raise RecordError(f"it holds no {kind.__name__} on its own; record.read shows what it holds") from error
        item = open_checkpoint(path)[0].extra
        if not isinstance(item, kind):
            found = f"a {type(item).__name__}" if type(item) in _SCHEMAS else "no item on its own"
            raise RecordError(f"it holds {found}, and a {kind.__name__} was asked for; record.load takes any file")
        copy: Item = detached(item)
        return copy


def _tree(item: Any) -> dict[str, Any]:
    if isinstance(item, BatchNormRecordItem):
        if lacking := [name for name in _NORM_TENSORS if getattr(item, name) is None]:
            raise RecordError(f"Burn's batch norms all have {lacking[0]}, and this one has none; write .safetensors")
        return {name: Param(None, getattr(item, name)) for name in _NORM_TENSORS}
    if isinstance(item, AdamStateItem):
        return {"momentum": _tree(item.momentum)}
    return {field.name: getattr(item, field.name) for field in fields(item)}


def _from_tree(kind: type[Item], tree: dict[str, Any]) -> Item:
    if issubclass(kind, BatchNormRecordItem):
        tensors = {name: tree[name].tensor for name in _NORM_TENSORS}
        return kind(**tensors, **_NORM_DEFAULTS)
    if issubclass(kind, AdamStateItem):
        return kind(AdaptiveMomentumStateItem(**tree["momentum"]))
    return kind(**tree)
