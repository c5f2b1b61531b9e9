"""Reads pickles and the files of `torch.save`, with no PyTorch. Nothing that a file names is imported or called."""

import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, Self

_STORAGES = {
    "UntypedStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ByteStorage": ("uint8", 1),
    "CharStorage": ("int8", 1),
    "ShortStorage": ("int16", 2),
    "IntStorage": ("int32", 4),
    "LongStorage": ("int64", 8),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
}
"""The dtype, and the bytes of an element."""
_WRAPPERS = (
    "Parameter",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)


class Call:
    """Stands in for any class or function, and only notes what a pickle does with it.

    A subclass is the class or function itself, and an instance is what calling it would have returned.
    """

    module: str
    name: str
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]
    """What was put into it, as into a dictionary."""
    members: list[Any]
    """What was added to it, as to a list."""

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        # Most objects are unpickled without `__init__`.
        call = super().__new__(cls)
        call.arguments, call.entries, call.members = arguments, {}, []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, member: Any) -> None:
        self.members.append(member)

    def extend(self, members: Iterable[Any]) -> None:
        self.members.extend(members)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        # Python 2 kept the bytes of arrays in strings, which only this encoding leaves whole.
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, str] = {}
        self._classes: dict[tuple[str, str], type] = {}

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in self._classes:
            self._classes[module, name] = type("Call", (Call,), {"module": module, "name": name})
        return self._classes[module, name]

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "storage":
            self.storage_types[identity[2]] = identity[1].name
        return identity[1] if identity[0] == "module" else identity

    def load_checked(self, file: IO[bytes]) -> Any:
        start = file.tell()
        for count, (opcode, number, _) in enumerate(pickletools.genops(file)):
            # Python clears memory for all objects up to this number, so five bytes could take 64 GB.
            if opcode.name.endswith("PUT") and int(number or 0) > count:
                raise ValueError(f"object {number} comes before most others")
            # These skip `find_class`, and take real functions from a cache that the whole process shares.
            if opcode.name.startswith("EXT"):
                raise ValueError(f"it names a class or a function by the code {number}")
        file.seek(start)
        return self.load()


def unpickle(file: IO[bytes]) -> Any:
    """Plain data, with a `Call` for all else. A damaged file raises anything at all."""
    return _Unpickler(file).load_checked(file)


def bytes_in(value: Any) -> bytes:
    """The protocol that PyTorch uses has no bytes, and calls a function that encodes a string."""
    while isinstance(value, Call):
        value = value.arguments[0] if value.arguments else b""
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


class TorchFile:
    """A zip archive, or the row of pickles that `torch.save` wrote before PyTorch 1.6."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, is_archive = file, file.read(2) == b"PK"
        self._archive = zipfile.ZipFile(file) if is_archive else None
        self._spans: dict[str, tuple[int, int]] = {}
        members = self._archive.infolist() if self._archive else []
        self._members = {member.filename.partition("/")[2]: member for member in members}
        self.unpacked_bytes = sum(member.file_size for member in members)

    def content(self) -> Any:
        """What was saved, as `unpickle` gives it."""
        if self._archive:
            return unpickle(io.BytesIO(self._member("data.pkl")))
        self._file.seek(0)
        _magic_number, _version, _system = (unpickle(self._file) for _ in range(3))
        unpickler = _Unpickler(self._file)
        content = unpickler.load_checked(self._file)
        for key in unpickle(self._file):
            size = int.from_bytes(self._file.read(8), "little") * _storage_type(unpickler.storage_types[key])[1]
            self._spans[key] = self._file.tell(), size
            self._file.seek(size, io.SEEK_CUR)
        if self._file.tell() > self._file.seek(0, io.SEEK_END):
            raise EOFError("it ends early")
        return content

    def storage(self, key: str) -> bytes:
        """The bytes of a storage that the content has named."""
        if self._archive:
            return self._member(f"data/{key}")
        start, size = self._spans[key]
        self._file.seek(start)
        return self._file.read(size)

    @property
    def is_big_endian(self) -> bool:
        return "byteorder" in self._members and self._member("byteorder") == b"big"

    def _member(self, name: str) -> bytes:
        member = self._members[name]
        # Other methods unpack without bound, whatever size the archive claims.
        if not self._archive or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is packed in a way that PyTorch does not read")
        if getattr(member, "CRC", None) == 0:
            # PyTorch can be told to write no checksums, and `zipfile` checks none that is absent.
            del member.CRC
        with self._archive.open(member) as file:
            return file.read(member.file_size)


class View(NamedTuple):
    """Where a tensor is in its storage. The offset and the strides count elements."""

    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugated: bool
    is_negated: bool


def view_of(call: Call) -> View | None:
    """For a dense tensor of any class, and a parameter. Anything else has none."""
    name, arguments = call.name, call.arguments
    if name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
        name, arguments = arguments[0].name, arguments[2]
    if name in _WRAPPERS and arguments and isinstance(arguments[0], Call):
        return view_of(arguments[0])
    if name not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return None
    (_, kind, key, _, _, *part), offset, shape, strides = arguments[:4]
    # Dtypes that came later have no storage type, and are named beside the bytes.
    dtype, rest = (arguments[6].name, arguments[7:]) if name.endswith("v3") else (None, arguments[6:])
    flags = (rest and rest[0]) or {}
    offset += part[0][1] if part and part[0] else 0
    dtype = dtype or _storage_type(kind.name)[0]
    return View(key, dtype, offset, tuple(shape), tuple(strides), bool(flags.get("conj")), bool(flags.get("neg")))


def _storage_type(name: str) -> tuple[str, int]:
    if name not in _STORAGES:
        raise ValueError(f"a tensor is in a {name}")
    return _STORAGES[name]
