"""Turns what `torch.save` pickled into tensors and plain values. Only the types named here are ever made."""

import argparse
import re
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.pickles import Call, TorchFile, View, bytes_in, view_of
from fuseline.record.checkpoint import join
from fuseline.record.container import bytes_of
from fuseline.record.errors import RecordError, brief
from fuseline.record.limits import Budget, check_unpacked, checked_shape

_TORCH_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_NUMPY_DTYPE = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|c8|c16|[SU]\d{1,6})")
"""A byte order, and numbers or text. NumPy would take the bytes of any dtype with objects in it for pointers."""
_COLLECTIONS: dict[str, type] = {"set": set, "frozenset": frozenset}
_DICTIONARIES = ("OrderedDict", "defaultdict", "AttributeDict")
"""Other subclasses show what they are by having entries, which these may lack."""


@dataclass(frozen=True)
class Unread:
    """In place of an object that only running code could make."""

    name: str


def read_values(path: Path) -> Any:
    """What `torch.save` was given. A subclass of a tensor, a dictionary or a list comes back as its base."""
    try:
        with path.open("rb") as file:
            saved, size = TorchFile(file), path.stat().st_size
            check_unpacked(saved.unpacked_bytes, size)
            return _Reader(saved, size).value(saved.content(), "", 0)
    except RecordError:
        raise
    except Exception as error:  # Damaged pickles raise anything at all.
        raise RecordError(
            f"it is damaged, or not from torch.save ({type(error).__name__}: {brief(str(error))}); use another copy"
        ) from error


class _Reader:
    def __init__(self, saved: TorchFile, file_bytes: int) -> None:
        self._saved, self._file_bytes, self._made_bytes = saved, file_bytes, 0
        self._is_big_endian = saved.is_big_endian
        self._budget = Budget()
        self._storages: dict[str, Tensor] = {}
        self._tensors: dict[View, Tensor] = {}

    def value(self, value: Any, path: str, depth: int) -> Any:
        self._budget.spend(depth=depth)

        def inner(member: Any, key: object = "") -> Any:
            # Only for messages, so a long one is cut.
            return self.value(member, join(path, key if isinstance(key, str | int) else brief(key))[:200], depth + 1)

        match value:
            case dict():
                return {_key(inner(key)): inner(member, key) for key, member in value.items()}
            case list() | tuple() | set() | frozenset():
                return type(value)(inner(member, index) for index, member in enumerate(value))
            case type() if issubclass(value, Call):
                is_dtype = value.module == "torch" and value.name in _TORCH_DTYPES
                return _TORCH_DTYPES[value.name] if is_dtype else _unread(value)
            case Call() if view := view_of(value):
                return self._tensor(view)
            case Call() if value.name.startswith("_rebuild_") and value.module.startswith("torch."):
                raise RecordError(
                    f"{path} is sparse, quantized, global or without values; only dense tensors are supported"
                )
            case Call() if value.module.partition(".")[0] == "numpy":
                return self._numpy(value)
            case Call():
                return self._object(value, inner)
        return value

    def _object(self, call: Call, inner: Callable[[Any], Any]) -> Any:
        package, arguments = call.module.partition(".")[0].replace("__builtin__", "builtins"), call.arguments
        match package, call.name:
            case "builtins", name if name in _COLLECTIONS:
                return _COLLECTIONS[name](*inner(arguments))
            case "builtins", "complex":
                return complex(*arguments)
            case ("_codecs", "encode") | ("builtins", "bytes" | "bytearray"):
                return self._bytes(call)
            case "torch", "Size":
                return torch.Size(*inner(arguments))
            case "torch", "device":
                return torch.device(*arguments)
            case "collections", "Counter":
                return Counter(dict(*inner(arguments)))
            case "collections", "OrderedDict" if arguments:
                return inner(dict(*arguments))
            case "pathlib", name if name.endswith("Path"):
                self._count(sum(map(len, arguments)))
                return Path(PureWindowsPath(*arguments).as_posix()) if "Windows" in name else Path(*arguments)
            case _, "Namespace" | "SimpleNamespace" if isinstance(call.state, dict | None):
                namespace = argparse.Namespace() if call.name == "Namespace" else types.SimpleNamespace()
                vars(namespace).update(inner(call.state or {}))
                return namespace
        if call.entries or call.name in _DICTIONARIES:
            return inner(call.entries)
        return inner(call.members) if call.members or call.name == "deque" else _unread(call)

    def _numpy(self, call: Call) -> Any:
        """Goes by the name alone, as the module is `numpy.core` or `numpy._core` by NumPy's version."""
        order: Any = "C"
        match call.name:
            case "dtype":
                return _unread(call) if (dtype := _numpy_dtype(call)) is None else dtype
            case "scalar":
                (kind, content), shape = call.arguments, ()
            case "_reconstruct" if call.arguments[0].name == "ndarray":
                shape, kind, is_fortran, content = call.state[-4:]
                order = "F" if is_fortran else "C"
            case "_frombuffer" if len(call.arguments) == 4:
                content, kind, shape, order = call.arguments
            case _:
                return _unread(call)
        if (dtype := _numpy_dtype(kind)) is None:
            return Unread(f"numpy array of {brief(kind.arguments[0])}")
        content = self._bytes(content)
        # An empty string is a scalar of no bytes.
        array = numpy.frombuffer(content, dtype) if dtype.itemsize else numpy.zeros(1, dtype)
        array = array.reshape(checked_shape(shape), order=order).astype(dtype.newbyteorder("="))
        return array[()] if call.name == "scalar" else array

    def _bytes(self, value: Any) -> bytes:
        self._count(len(content := bytes_in(value)))
        return content

    def _tensor(self, view: View) -> Tensor:
        """Tied tensors come back as one."""
        if view not in self._tensors:
            dtype, shape = _TORCH_DTYPES[view.dtype], checked_shape(view.shape)
            # With a stride of zero, a few bytes stand for any number.
            self._count(torch.Size(shape).numel() * dtype.itemsize)
            # PyTorch checks that the view lies within its storage.
            tensor = self._storage(view.storage, dtype).view(dtype).as_strided(shape, view.strides, view.offset)
            tensor = tensor.conj().resolve_conj() if view.is_conjugated else tensor
            self._tensors[view] = -tensor if view.is_negated else tensor
        return self._tensors[view]

    def _storage(self, key: str, dtype: torch.dtype) -> Tensor:
        if key not in self._storages:
            content = numpy.frombuffer(self._saved.storage(key), numpy.uint8)
            if self._is_big_endian:
                content = content.reshape(-1, dtype.itemsize // (1 + dtype.is_complex))[:, ::-1].ravel()
            self._storages[key] = torch.empty(len(content), dtype=torch.uint8, device="cpu")
            bytes_of(self._storages[key])[:] = content
        return self._storages[key]

    def _count(self, made_bytes: int) -> None:
        self._made_bytes += made_bytes
        check_unpacked(self._made_bytes, self._file_bytes)


def _numpy_dtype(call: Call) -> numpy.dtype[Any] | None:
    code = call.state[1] + call.arguments[0]
    return numpy.dtype(code) if _NUMPY_DTYPE.fullmatch(code) else None


def _unread(call: Call | type[Call]) -> Unread:
    return Unread(f"{call.module[:80]}.{call.name[:80]}")


def _key(key: Any) -> Any:
    return key.name if isinstance(key, Unread) else key
