"""Bincode 2 in its standard configuration: values one after another, with no names and no types."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from fuseline.record.burn.documents import HEADER_FIELDS, Document
from fuseline.record.burn.ids import IN_BINCODE
from fuseline.record.burn.releases import (
    BOOL_STORAGE,
    BOOL_STORAGES,
    COUNTED_ARRAYS,
    ELEMENT_LISTS,
    SERDE,
    SETTINGS,
    dtypes,
    hinted_release,
)
from fuseline.record.burn.schema import (
    Builtin,
    Enum,
    Leaf,
    Map,
    Members,
    Node,
    Option,
    Ranked,
    Repeated,
    Struct,
    is_constant,
    resolve,
)
from fuseline.record.burn.tensors import burn_dtype, float_type, from_bytes, from_elements, to_elements
from fuseline.record.burn.trees import Absent, Param
from fuseline.record.checkpoint import join
from fuseline.record.container import bytes_of
from fuseline.record.errors import RecordError, listed
from fuseline.record.formats import Format
from fuseline.record.limits import MOST_AXES, Budget

_WIDTHS = {251: 2, 252: 4, 253: 8}
"""The bytes of an integer that follow each marker. Below the first marker, the byte is the integer."""
_FIRST_MARKER = min(_WIDTHS)
_MOST_BYTES_BETWEEN_PARAMETERS = 256
_GUESSED_STATES = ("AdamState", "SgdState", "RmsPropState", "AdaGradState", "AdanState")


def decode_bincode(content: bytes, schema: Node | None, release: int | None) -> Document:
    """Without a schema, it finds an optimizer's states, or a module's parameters in their order."""
    header = _Reader(content, 0, SERDE[-1], "", Budget())
    metadata = {key: header.string() for key in HEADER_FIELDS}
    hint = hinted_release(metadata["version"], SERDE)
    releases = [release] if release else sorted(SERDE, key=lambda other: (abs(other - hint), other))
    # One for all attempts, so that trying many layouts cannot multiply the time that a file may take.
    budget = Budget()

    def decoded(node: Node | None, layouts: Sequence[int] = releases) -> Document:
        errors = []
        for layout in layouts:
            try:
                item = _Reader(content, header.position, layout, metadata["float"], budget).whole(node)
                return Document(Format.BINCODE, layout, metadata, item, schema=node)
            except RecordError as error:
                errors.append(error)
        raise errors[0]

    if schema is not None:
        try:
            return decoded(schema)
        except RecordError as error:
            raise RecordError(
                f"it is damaged or does not follow the schema: {error}. A schema must list every field of the "
                "Rust struct in order, with activations, dropouts and other constants"
            ) from error
    if header.position == len(content):
        return decoded(Builtin("ConstantScheduler"))
    optimizers = {}
    for state in _GUESSED_STATES:
        with suppress(RecordError):
            optimizers[state] = decoded(Map(Ranked(Builtin(state))))
    if len(optimizers) > 1:
        raise RecordError(f"it could hold any of {listed(optimizers)}; give one of these names as the schema")
    return next(iter(optimizers.values()), None) or decoded(None)


class _Reader:
    def __init__(self, content: bytes, position: int, release: int, floats: str, budget: Budget) -> None:
        self.position = position
        self._content, self._release, self._floats, self._budget = content, release, floats, budget

    def whole(self, node: Node | None) -> Any:
        if node is None:
            return self._scan()
        item = self._value(node, "")
        if self.position < len(self._content):
            raise RecordError(f"{len(self._content) - self.position} bytes are left after the last field")
        return item

    def _scan(self) -> list[Param]:
        """Between parameters are only constants, tags and counts, of a byte or so each."""
        found: list[Param] = []
        while match := IN_BINCODE.search(self._content, self.position, self.position + _MOST_BYTES_BETWEEN_PARAMETERS):
            self.position = match.start()
            try:
                found.append(self._value(Leaf.PARAM, str(len(found))))
            except RecordError as error:
                raise RecordError(f"it is damaged: {error}") from error
        if not found or len(self._content) - self.position > _MOST_BYTES_BETWEEN_PARAMETERS:
            raise RecordError(
                f"what follows byte {self.position} is not a parameter, and bincode has no names or types; "
                "if the file is not damaged, give its schema, such as LinearScheduler for a scheduler"
            )
        return found

    def _value(self, node: Node, path: str) -> Any:
        self._budget.spend()
        match node := resolve(node, self._release):
            case Leaf.CONSTANT:
                self._tag(1, "a constant", path)
                return None
            case Leaf.PARAM | Leaf.TENSOR:
                try:
                    return Param(self.string(), self._tensor()) if node is Leaf.PARAM else self._tensor()
                except RecordError as error:
                    raise RecordError(f"in the tensor {path}, {error}") from error
            case Leaf.COUNT:
                return self._integer()
            case Leaf.SIGNED:
                zigzag = self._integer()
                return (zigzag >> 1) ^ -(zigzag & 1)
            case Leaf.FLOAT:
                return struct.unpack("<d", self._take(8))[0]
            case Leaf.UNIT:
                return None
            case Option(inner):
                if self._tag(2, "an Option", path):
                    return self._value(inner, path)
                return Absent.ABSENT if is_constant(inner) else None
            case Repeated(element, length):
                count = self._count(length, length is None or self._release in COUNTED_ARRAYS, path)
                return [self._value(element, join(path, index)) for index in range(count)]
            case Members(members, counted):
                self._count(len(members), counted, path)
                return [self._value(member, join(path, index)) for index, member in enumerate(members)]
            case Struct(fields):
                return {key: self._value(field, join(path, key)) for key, field in fields.items()}
            case Enum(variants):
                variant = list(variants)[self._tag(len(variants), "an enum", path)]
                return {variant: self._value(variants[variant], join(path, variant))}
            case Map(inner):
                keys = (self.string() for _ in range(self._count(None, True, path)))
                return {key: self._value(inner, join(path, key)) for key in keys}
        raise _untyped(path)

    def _tensor(self) -> Tensor:
        count = self._integer()
        if self._release not in ELEMENT_LISTS:
            content, shape, names = self._take(count), self._shape(), list(dtypes(self._release))
            name = names[self._tag(len(names), "a dtype")]
            if name == "Bool" and self._release in BOOL_STORAGE:
                return from_bytes(content, shape, {name: list(BOOL_STORAGES)[self._tag(len(BOOL_STORAGES), "a bool")]})
            return from_bytes(content, shape, name)
        floats = float_type(self._floats)
        if floats.itemsize > 2:
            return from_bytes(self._take(count * floats.itemsize), self._shape(), SETTINGS[floats].float.upper())
        return from_elements(self._short_integers(count), self._shape(), floats)

    def _short_integers(self, count: int) -> list[int]:
        """`_integer` for up to 16 bits, in a loop that is quick enough for a model's worth."""
        self._check_room(count)
        content, position, values = self._content, self.position, []
        with suppress(IndexError):
            for _ in range(count):
                if (first := content[position]) > _FIRST_MARKER:
                    break
                is_wide = first == _FIRST_MARKER
                values.append(content[position + 1] | content[position + 2] << 8 if is_wide else first)
                position += 3 if is_wide else 1
        if len(values) < count:
            raise RecordError(f"byte {position} starts no 16-bit float")
        self.position = position
        return values

    def _shape(self) -> list[int]:
        return [self._integer() for _ in range(self._tag(MOST_AXES + 1, "a number of axes"))]

    def _count(self, expected: int | None, is_written: bool, path: str) -> int:
        count = self._integer() if is_written else expected or 0
        if expected is None:
            self._check_room(count)
        elif count != expected:
            raise RecordError(f"{path} has {count} members, not {expected}")
        return count

    def _tag(self, choices: int, what: str, path: str = "") -> int:
        start = self.position
        if start == len(self._content):
            raise RecordError(f"the file ends where {what} is due{path and ' for ' + path}")
        if self._content[start] >= choices or (tag := self._integer()) >= choices:
            raise RecordError(f"byte {start} is {self._content[start]}, where {what} is due{path and ' for ' + path}")
        return tag

    def string(self) -> str:
        try:
            return str(self._take(self._integer()), "utf-8")
        except UnicodeError as error:
            raise RecordError(f"the string before byte {self.position} is not text") from error

    def _integer(self) -> int:
        first = self._take(1)[0]
        if first < _FIRST_MARKER:
            return first
        if first not in _WIDTHS:
            raise RecordError(f"byte {self.position - 1} starts no integer")
        return int.from_bytes(self._take(_WIDTHS[first]), "little")

    def _take(self, count: int) -> bytes:
        self._check_room(count)
        self.position += count
        return self._content[self.position - count : self.position]

    def _check_room(self, count: int) -> None:
        if count > len(self._content) - self.position:
            raise RecordError(f"the file ends before the {count} bytes that are due at byte {self.position}")


def encode_bincode(document: Document) -> Iterator[bytes]:
    if document.schema is None:
        raise _untyped("")
    yield from (_string(document.metadata[key]) for key in HEADER_FIELDS)
    yield from _encoded(document.item, document.schema, document.release, "")


def _encoded(value: Any, node: Node, release: int, path: str) -> Iterator[bytes]:
    inside: list[tuple[Any, Node, object]] = []
    match node := resolve(node, release):
        case Leaf.CONSTANT:
            yield b"\0"
        case Leaf.PARAM:
            yield _string(value.id)
            yield from _tensor(value.tensor, release)
        case Leaf.TENSOR:
            yield from _tensor(value, release)
        case Leaf.COUNT:
            yield _integer(value)
        case Leaf.SIGNED:
            yield _integer(2 * value if value >= 0 else -2 * value - 1)
        case Leaf.FLOAT:
            yield struct.pack("<d", value)
        case Leaf.UNIT:
            pass
        case Option(inner):
            present = value is not (Absent.ABSENT if is_constant(inner) else None)
            yield _integer(present)
            inside = [(value, inner, "")] if present else []
        case Repeated(element, length):
            yield _integer(len(value)) if length is None or release in COUNTED_ARRAYS else b""
            inside = [(member, element, index) for index, member in enumerate(value)]
        case Members(members, counted):
            yield _integer(len(value)) if counted else b""
            inside = [(value[index], member, index) for index, member in enumerate(members)]
        case Struct(fields):
            inside = [(value[key], field, key) for key, field in fields.items()]
        case Enum(variants, complete=True):
            yield _integer(list(variants).index(variant := next(iter(value))))
            inside = [(value[variant], variants[variant], variant)]
        case Map(inner):
            yield _integer(len(value))
            for key, member in value.items():
                yield _string(key)
                yield from _encoded(member, inner, release, join(path, key))
        case _:
            raise _untyped(path)
    for member, inner, name in inside:
        yield from _encoded(member, inner, release, join(path, name))


def _tensor(tensor: Tensor, release: int) -> Iterator[bytes]:
    shape = b"".join(map(_integer, (tensor.dim(), *tensor.shape)))
    if release in ELEMENT_LISTS:
        elements = bytes_of(tensor).tobytes() if tensor.itemsize > 2 else b"".join(map(_integer, to_elements(tensor)))
        yield from (_integer(tensor.numel()), elements, shape)
        return
    dtype = burn_dtype(tensor, release)
    name, storage = (dtype, b"") if isinstance(dtype, str) else ("Bool", b"\0")
    yield from (_integer(tensor.nbytes), bytes_of(tensor).tobytes(), shape)
    yield _integer(list(dtypes(release)).index(name)) + storage


def _string(text: str) -> bytes:
    content = text.encode(errors="replace")
    return _integer(len(content)) + content


def _integer(value: int) -> bytes:
    if value < _FIRST_MARKER:
        return bytes([value])
    marker, width = next((marker, width) for marker, width in _WIDTHS.items() if value < 1 << 8 * width)
    return bytes([marker]) + value.to_bytes(width, "little")


def _untyped(path: str) -> RecordError:
    return RecordError(f"bincode needs the Rust type of {path or 'the record'}, with all variants; give it in a schema")
