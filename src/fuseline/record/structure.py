"""Records and plain Python values as JSON, with their tensors set aside by name.

What JSON lacks is an object with one key that starts with `$`, as in `{"$tuple": [0.9, 0.999]}`.
"""

import base64
import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.record.checkpoint import join
from fuseline.record.container import DTYPE_NAMES, DTYPES, Outline
from fuseline.record.errors import RecordError, about, brief
from fuseline.record.limits import Budget, is_count
from fuseline.record.precision import Precision, PrecisionSettings, Role, stored_dtype
from fuseline.record.records import (
    ADAM_KEYS,
    BATCH_NORM_KEYS,
    AdamState,
    AdamStateItem,
    AdaptiveMomentumState,
    AdaptiveMomentumStateItem,
    BatchNormRecord,
    BatchNormRecordItem,
    Record,
    StoredItem,
    TensorItem,
    TensorRecord,
    leaves,
    record_of,
)

# Tensors keep PyTorch's names in the file, so that it is of use to any reader of safetensors.
_TENSOR_NAMES = {"tensor": "", **BATCH_NORM_KEYS, **ADAM_KEYS}
_RECORD_TAGS: dict[type, str] = {BatchNormRecord: "$batch_norm", AdamState: "$adam", AdaptiveMomentumState: "$momentum"}
_COLLECTIONS: dict[str, type] = {"$size": torch.Size, "$tuple": tuple, "$set": set, "$frozenset": frozenset}


class Encoder:
    """Describes values first and yields their tensors afterwards, since a file's header comes before its data."""

    def __init__(self, precision: Precision) -> None:
        self.outlines: dict[str, Outline] = {}
        self._precision = precision
        self._budget = Budget()
        self._records: list[tuple[Record[Any], Precision, dict[str, str]]] = []
        self._names: dict[object, str] = {}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Makes one record's item at a time."""
        for record, precision, names in self._records:
            item = record.into_item(precision, share=True)
            yield from ((names[field], value) for _, field, value in leaves(item) if field in names)
            del item

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        with about(path):
            self._budget.spend(depth=depth)

        def inner(member: Any, key: object) -> Any:
            return self.encode(member, join(path, key), depth + 1)

        match value:
            case numpy.ndarray() | numpy.generic() if value.dtype.kind in "biufc":
                array = torch.from_numpy(numpy.array(value, value.dtype.newbyteorder("="), order="C"))
                return {"$array" if isinstance(value, numpy.ndarray) else "$scalar": inner(array, "")["$exact"]}
            case None | bool() | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"$float": str(value)}
            case Tensor():
                return self._record(TensorRecord(value, Role.EXACT), self._precision, path, depth)
            case TensorRecord() | BatchNormRecord() | AdamState() | AdaptiveMomentumState():
                return self._record(value, self._precision, path, depth)
            case StoredItem():
                # It has its precision already.
                return {"$item": self._record(record_of(value), PrecisionSettings, path, depth)}
            case list():
                return [inner(member, index) for index, member in enumerate(value)]
            case tuple() | set() | frozenset():
                tag = next(tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind))
                return {tag: [inner(member, index) for index, member in enumerate(value)]}
            case Mapping():
                if not isinstance(value, Counter) and all(isinstance(k, str) and k[:1] != "$" for k in value):
                    return {key: inner(member, key) for key, member in value.items()}
                pairs = [[inner(key, "key"), inner(member, key)] for key, member in value.items()]
                return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
            case bytes():
                return {"$bytes": base64.b64encode(value).decode()}
            case PurePath():
                return {"$path": value.as_posix()}
            case torch.dtype() if value in DTYPE_NAMES:
                return {"$dtype": DTYPE_NAMES[value]}
        raise RecordError(
            f"{path} is a {type(value).__name__}, which only pickle could store; "
            "turn it into numbers, strings, lists, dictionaries and tensors"
        )

    def _record(self, record: Record[Any], precision: Precision, path: str, depth: int) -> Any:
        fields: dict[str, Any] = {}
        to_write: dict[str, str] = {}
        for holder, field, value in leaves(record):
            if isinstance(value, Tensor):
                name = join(path, _TENSOR_NAMES[field]).encode(errors="replace").decode()
                dtype = stored_dtype(name, value, holder.role(field), precision)
                if (identity := (_identity(value), dtype)) not in self._names:
                    # Keys with dots in them can spell the same path.
                    while name in self.outlines:
                        name += "'"
                    self._names[identity] = to_write[field] = name
                    self.outlines[name] = Outline(dtype, tuple(value.shape))
                fields[field] = self._names[identity]
            elif not isinstance(value, Role):
                fields[field] = self.encode(value, join(path, field), depth)
        if to_write:
            self._records.append((record, precision, to_write))
        if isinstance(record, TensorRecord):
            return {f"${record.kind.value}": fields["tensor"]}
        return {_RECORD_TAGS[type(record)]: fields}


def _identity(tensor: Tensor) -> object:
    """Equal for tied tensors, which are stored once."""
    place = tensor.data_ptr() or object()
    return tensor.device, place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


class Decoder:
    """Raises `LookupError`, `TypeError` or `ValueError` for what no encoder wrote."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._as_array = functools.cache(lambda name: tensors[name].numpy())
        self._budget = Budget()

    def decode(self, value: Any, depth: int = 0) -> Any:
        self._budget.spend(depth=depth)

        def inner(member: Any) -> Any:
            return self.decode(member, depth + 1)

        if isinstance(value, list):
            return list(map(inner, value))
        if not isinstance(value, dict):
            return value
        if not (tag := next(iter(value), "")).startswith("$"):
            return {key: inner(member) for key, member in value.items()}
        return self._tagged(tag, value[tag], inner)

    def _tagged(self, tag: str, content: Any, inner: Callable[[Any], Any]) -> Any:
        match tag:
            case "$exact":
                return self._tensors[content]
            case "$weights" | "$moments" | "$statistics":
                return TensorRecord.from_item(TensorItem(self._tensors[content], Role(tag[1:])), share=True)
            case "$batch_norm":
                norm = BatchNormRecordItem(**self._fields(content, BATCH_NORM_KEYS, inner))
                if not isinstance(norm.epsilon, float) or not isinstance(norm.momentum, float | None):
                    raise TypeError("a batch norm's epsilon and momentum must be numbers")
                return BatchNormRecord.from_item(norm, share=True)
            case "$adam" | "$momentum":
                momentum = AdaptiveMomentumStateItem(**self._fields(content, ADAM_KEYS, inner))
                if not is_count(momentum.time) or None in (content["moment_1"], content["moment_2"]):
                    raise TypeError("Adam's state must have a count and two moments")
                return record_of(AdamStateItem(momentum) if tag == "$adam" else momentum)
            case "$item":
                return inner(content).into_item(PrecisionSettings, share=True)
            case "$array" | "$scalar":
                return self._as_array(content) if tag == "$array" else self._as_array(content).reshape(())[()]
            case "$dict" | "$counter":
                pairs = {inner(key): inner(member) for key, member in content}
                return pairs if tag == "$dict" else Counter(pairs)
            case "$float":
                return float(content)
            case "$bytes":
                return base64.b64decode(content)
            case "$path":
                return Path(content)
            case "$dtype":
                return DTYPES[content]
            case _ if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](list(map(inner, content)))
        raise ValueError(f"unknown tag {brief(tag)}")

    def _fields(self, content: Any, tensors: Mapping[str, str], inner: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            field: self._tensors[value] if field in tensors and value is not None else inner(value)
            for field, value in dict(content).items()
        }


def detached(value: Any) -> Any:
    """A decoded value that no longer depends on its file. What it holds many times is still copied once."""
    copies: dict[int, Any] = {}

    def detach(member: Any) -> Any:
        if isinstance(member, Tensor | numpy.ndarray):
            if id(member) not in copies:
                copies[id(member)] = member.clone() if isinstance(member, Tensor) else member.copy()
            return copies[id(member)]
        if isinstance(member, Record | StoredItem):
            holder: Any = member
            return replace(holder, **detach(vars(holder)))
        if isinstance(member, dict):
            result = copy.copy(member)
            for key, inner in member.items():
                result[key] = detach(inner)
            return result
        return type(member)(map(detach, member)) if type(member) in (list, tuple) else member

    return detach(value)
