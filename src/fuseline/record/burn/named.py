"""The formats with field names: MessagePack and JSON."""

import json
from collections.abc import Iterator
from typing import Any

import msgpack
import torch
from torch import Tensor

from fuseline.record.burn.documents import HEADER_FIELDS, Document
from fuseline.record.burn.releases import ELEMENT_LISTS, END_MARKER, FIRST, SERDE, hinted_release
from fuseline.record.burn.tensors import burn_dtype, float_type, from_bytes, from_elements, to_elements
from fuseline.record.burn.trees import Absent, Param
from fuseline.record.container import bytes_of
from fuseline.record.errors import RecordError, brief
from fuseline.record.formats import Format
from fuseline.record.limits import Budget, too_deep


def decode_named(content: bytes, format: Format, release: int | None) -> Document:
    try:
        top = _parse_json(content) if format is Format.JSON else _parse_messagepack(content)
    except RecordError:
        raise
    except (RecursionError, msgpack.StackError) as error:
        raise too_deep() from error
    except (ValueError, msgpack.UnpackException) as error:
        reason = str(error)[:200] or "it ends early"
        raise RecordError(
            f"it is damaged, or not {'JSON' if format is Format.JSON else 'MessagePack'} ({reason})"
        ) from error
    metadata = top.get("metadata") if isinstance(top, dict) and "item" in top else None
    if not isinstance(metadata, dict) or not all(isinstance(metadata.get(key), str) for key in HEADER_FIELDS):
        raise RecordError("it lacks the metadata and item of a record of Burn's; a config.json is not one")
    reader = _TreeReader(metadata["float"])
    item = reader.read(top["item"], 0)
    # The content narrows down the releases, and the header chooses among them.
    marked = range(END_MARKER[0], SERDE.stop) if "_b" in top else range(FIRST, END_MARKER[0])
    possible = [r for r in marked if (r in ELEMENT_LISTS) in (reader.element_lists or {True, False})]
    possible = possible or list(range(ELEMENT_LISTS.stop, SERDE.stop))
    release = release or hinted_release(metadata["version"], range(possible[0], possible[-1] + 1))
    return Document(format, release, {key: metadata[key] for key in HEADER_FIELDS}, item)


def _parse_json(content: bytes) -> Any:
    # Python's objects take tens of times the bytes of an empty list or a short string, so these are counted first.
    Budget().spend(content.count(b"[") + content.count(b"{") + content.count(b'"') // 2)
    return json.loads(content)


def _parse_messagepack(content: bytes) -> Any:
    # Skipping allocates nothing, and shows that every list is as long as it claims.
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    for start in range(0, len(content), 1 << 24):
        unpacker.feed(memoryview(content)[start : start + (1 << 24)])
        try:
            unpacker.skip()
            break
        except msgpack.OutOfData:
            continue
    else:
        raise msgpack.OutOfData
    budget = Budget()

    def counted(value: Any) -> Any:
        budget.spend()
        return value

    def refuse(code: int, data: bytes) -> None:
        raise ValueError(f"extension type {code}")

    return msgpack.unpackb(content, list_hook=counted, object_hook=counted, ext_hook=refuse, max_ext_len=0)


class _TreeReader:
    def __init__(self, floats: str) -> None:
        self.element_lists: set[bool] = set()
        self._floats = floats
        self._budget = Budget()

    def read(self, value: Any, depth: int) -> Any:
        self._budget.spend(len(value) if isinstance(value, list | dict) else 0, depth)
        if isinstance(value, list):
            return [self.read(member, depth + 1) for member in value]
        if not isinstance(value, dict):
            return value
        if not all(isinstance(key, str) for key in value):
            raise RecordError("a field's name is not a string")
        if value.keys() == {"bytes", "shape", "dtype"} and isinstance(value["bytes"], bytes | list):
            self.element_lists.add(False)
            return from_bytes(_as_bytes(value["bytes"]), value["shape"], value["dtype"])
        if value.keys() == {"value", "shape"} and isinstance(value["value"], list):
            self.element_lists.add(True)
            return from_elements(value["value"], value["shape"], float_type(self._floats))
        fields = {key: self.read(member, depth + 1) for key, member in value.items()}
        if fields.keys() == {"id", "param"} and isinstance(fields["id"], str):
            if not isinstance(fields["param"], Tensor):
                raise RecordError(f"the parameter {brief(fields['id'])} holds no tensor")
            return Param(fields["id"], fields["param"])
        return fields


def _as_bytes(content: bytes | list[Any]) -> bytes:
    try:
        return bytes(content)
    except (TypeError, ValueError) as error:
        raise RecordError("a tensor's bytes are not all integers from 0 to 255") from error


def _envelope(document: Document, marker: Any) -> dict[str, Any]:
    return {"metadata": document.metadata, "item": document.item} | (
        {"_b": marker} if document.release in END_MARKER else {}
    )


def encode_messagepack(document: Document) -> Iterator[bytes]:
    packer, narrow = msgpack.Packer(), msgpack.Packer(use_single_float=True)

    def encode(value: Any) -> Iterator[bytes]:
        if isinstance(value, Param):
            value = {"id": value.id, "param": value.tensor}
        if isinstance(value, dict):
            yield packer.pack_map_header(len(value))
            for key, member in value.items():
                yield packer.pack(key)
                yield from encode(member)
        elif isinstance(value, list):
            yield packer.pack_array_header(len(value))
            for member in value:
                yield from encode(member)
        elif isinstance(value, Tensor):
            yield (narrow if value.dtype is torch.float32 else packer).pack(_fields(value, document.release))
        else:
            yield packer.pack(None if value is Absent.ABSENT else value)

    try:
        yield from encode(_envelope(document, []))
    except (OverflowError, UnicodeError) as error:
        raise RecordError(f"MessagePack cannot hold one of its values ({error})") from error


def encode_json(document: Document) -> Iterator[bytes]:
    """Burn indents a plain file and not a compressed one."""

    def expand(value: Any) -> Any:
        if isinstance(value, Param):
            return {"id": value.id, "param": value.tensor}
        if isinstance(value, Tensor) and value.dtype is torch.float32 and document.release in ELEMENT_LISTS:
            # The shortest digits that identify a float32.
            return {"value": [float(str(x)) for x in value.flatten().numpy()], "shape": list(value.shape)}
        if isinstance(value, Tensor):
            return _fields(value, document.release)
        return None if value is Absent.ABSENT else list(value)

    style: dict[str, Any] = {"separators": (",", ":")} if document.compressed else {"indent": 2}
    try:
        text = json.dumps(_envelope(document, None), default=expand, allow_nan=False, ensure_ascii=False, **style)
    except RecordError:
        raise
    except ValueError as error:
        raise RecordError("it holds a NaN or an infinity, which JSON cannot; write .mpk instead") from error
    yield text.encode(errors="backslashreplace")


def _fields(tensor: Tensor, release: int) -> dict[str, Any]:
    if release in ELEMENT_LISTS:
        return {"value": to_elements(tensor), "shape": list(tensor.shape)}
    return {"bytes": bytes_of(tensor).data, "shape": list(tensor.shape), "dtype": burn_dtype(tensor, release)}
