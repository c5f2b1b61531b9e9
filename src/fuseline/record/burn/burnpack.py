"""Burnpack: a CBOR index of named tensors and scalars, and then the tensors' bytes."""

import struct
from collections.abc import Iterator
from typing import Any

import cbor2

from fuseline.record.burn.documents import Document, Signed
from fuseline.record.burn.ids import id_number, id_text
from fuseline.record.burn.releases import ALIGNED_BURNPACK, BURNPACK, hinted_release
from fuseline.record.burn.tensors import burn_dtype, from_bytes
from fuseline.record.burn.trees import Param
from fuseline.record.container import bytes_of
from fuseline.record.errors import RecordError, about, brief
from fuseline.record.formats import BURNPACK_MAGIC, Format
from fuseline.record.limits import Budget, is_count

_HEADER = struct.Struct("<4sHI")
_VERSION = 1
_ALIGNMENT = 256
_SCALARS = {"Bool": bool, "Int": Signed, "UInt": int, "Float": float}


def decode_burnpack(content: bytes, release: int | None) -> Document:
    if len(content) < _HEADER.size:
        raise RecordError("it is damaged: it ends within its header")
    _, version, index_size = _HEADER.unpack_from(content)
    if version != _VERSION:
        raise RecordError(f"it is burnpack version {version}, and only version {_VERSION} is known; upgrade Fuseline")
    index_end = _HEADER.size + index_size
    tensors, metadata, scalars = _index(content[_HEADER.size : index_end])
    entries = sorted(((*_span(name, entry), name) for name, entry in tensors.items()), key=lambda span: span[:2])
    # Padding came with no new version number, so only the file's size shows whether there is any.
    data_start = len(content) - (entries[-1][1] if entries else 0)
    if data_start not in (index_end, _aligned(index_end)):
        raise RecordError(f"it is damaged: its {len(content)} bytes are not what its index describes")
    item, previous_end = {}, 0
    for start, end, name in entries:
        entry = tensors[name]
        if start < previous_end or not is_count(entry.get("param_id", 0)):
            raise RecordError(f"it is damaged: {name} overlaps another tensor or has a malformed id")
        with about(name):
            data = memoryview(content)[data_start + start : data_start + end]
            tensor = from_bytes(data, entry.get("shape"), entry.get("dtype"))
        item[name], previous_end = Param(id_text(entry["param_id"]) if "param_id" in entry else None, tensor), end
    is_aligned = data_start % _ALIGNMENT == 0 and all(start % _ALIGNMENT == 0 for start, _, _ in entries)
    release = release or (hinted_release(metadata.get("version", ""), ALIGNED_BURNPACK) if is_aligned else BURNPACK[0])
    return Document(Format.BURNPACK, release, metadata, item, {name: _scalar(name, v) for name, v in scalars.items()})


def _index(content: bytes) -> list[dict[str, Any]]:
    _check_plain(content)
    try:
        index = cbor2.loads(content)
    except (cbor2.CBORError, ValueError, TypeError) as error:
        raise RecordError(f"it is damaged: its index is not CBOR ({brief(str(error))})") from error
    if not isinstance(index, dict) or "tensors" not in index:
        raise RecordError("it is damaged: its index lists no tensors")
    sections = []
    for name, kind in (("tensors", dict), ("metadata", str), ("scalars", dict)):
        sections.append(section := index.get(name, {}))
        if not isinstance(section, dict) or not all(type(k) is str and isinstance(v, kind) for k, v in section.items()):
            raise RecordError(f"it is damaged: the {name} in its index are malformed")
    return sections


def _check_plain(content: bytes) -> None:
    """Applies the limits before anything is built, and refuses tags, for which cbor2 would compile or share values."""
    position, due, budget = 0, [1], Budget()
    while due:
        due[-1] -= 1
        major, short = divmod(content[position], 32) if position < len(content) else (0, 31)
        if major == 6 or short > 27:
            raise RecordError(f"it is damaged: byte {position} of its index is missing, or not what Burn writes")
        width = 0 if short < 24 else 1 << (short - 24)
        argument = int.from_bytes(content[position + 1 : position + 1 + width], "big") if width else short
        position += 1 + width + (argument if major in (2, 3) else 0)
        if major in (4, 5):
            due.append(argument * (major - 3))
            budget.spend(due[-1], len(due))
        while due and not due[-1]:
            due.pop()


def _span(name: str, entry: dict[str, Any]) -> tuple[int, int]:
    match entry.get("data_offsets"):
        case [start, end] if is_count(start) and is_count(end) and start <= end:
            return start, end
    raise RecordError(f"it is damaged: the offsets of {name} are malformed")


def _scalar(name: str, entry: dict[str, Any]) -> Any:
    for tag, value in entry.items():
        if tag in _SCALARS and type(value) is (int if tag == "Int" else _SCALARS[tag]):
            return _SCALARS[tag](value)
    raise RecordError(f"it is damaged: the scalar {name} is malformed")


class _Narrowest:
    """A float in the fewest bits that hold it. cbor2 does that only along with an order of keys that is not Burn's."""

    def __init__(self, value: float) -> None:
        self.encoded = cbor2.dumps(value, canonical=True)


def encode_burnpack(document: Document) -> Iterator[bytes]:
    pad = _aligned if document.release in ALIGNED_BURNPACK else int
    tensors, end = dict[str, dict[str, Any]](), 0
    for name, param in document.item.items():
        start, end = pad(end), pad(end) + param.tensor.nbytes
        dtype, shape = burn_dtype(param.tensor, document.release), list(param.tensor.shape)
        tensors[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        if param.id is not None:
            tensors[name]["param_id"] = id_number(param.id)
    scalars = {name: _tagged(value) for name, value in document.scalars.items()}
    sections: dict[str, dict[str, Any]] = {"tensors": tensors, "metadata": document.metadata, "scalars": scalars}
    # Strings sort as their UTF-8 does.
    index = {name: dict(sorted(section.items())) for name, section in sections.items() if section or name == "tensors"}
    try:
        encoded = cbor2.dumps(index, default=lambda encoder, value: encoder.write(value.encoded))
    except (cbor2.CBORError, UnicodeError) as error:
        raise RecordError(f"burnpack cannot hold one of its names ({error})") from error
    head = _HEADER.pack(BURNPACK_MAGIC, _VERSION, len(encoded)) + encoded
    yield head.ljust(pad(len(head)), b"\0")
    end = 0
    for param in document.item.values():
        yield bytes(pad(end) - end)
        yield bytes_of(param.tensor).tobytes()
        end = pad(end) + param.tensor.nbytes


def _tagged(value: Any) -> dict[str, Any]:
    tag = next(tag for tag, kind in _SCALARS.items() if isinstance(value, kind))
    return {tag: _Narrowest(value) if tag == "Float" else int(value) if tag == "Int" else value}


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
