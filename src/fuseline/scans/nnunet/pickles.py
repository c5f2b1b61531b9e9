"""Reads nnU-Net's checkpoints and other pickles as plain data. Nothing that a file names is imported or called."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy

from fuseline.runtime.arrays import Array

_STORAGES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "BFloat16Storage": "<u2"}


class Call:
    """Stands in for any class or function, and only notes how it was called."""

    name: str
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Dictionary(dict[Any, Any]):
    def __setstate__(self, _: object) -> None:
        """A state dict has attributes, of which none matters here."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # New classes each time, as a pickle can set attributes on whatever it is handed.
        return type(
            "Call", (_Dictionary if (module, name) == ("collections", "OrderedDict") else Call,), {"name": name}
        )

    def persistent_load(self, identity: Any) -> Any:
        return identity


class Checkpoint(NamedTuple):
    configuration: str
    trainer: str
    mirror_axes: tuple[int, ...]
    weights: dict[str, Array]
    """In float32, and without aliases."""


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file, _understanding(path, "pickle"):
        return _unpickle(file)


def integer(number: Any) -> int:
    """One of Python's, or one of NumPy's as it is pickled."""
    if isinstance(number, Call) and number.name == "scalar":
        return int.from_bytes(number.arguments[1], "little")
    return int(number)


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file, _understanding(path, "nnU-Net v2 checkpoint"), zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        content = _unpickle(archive.open(f"{root}/data.pkl"))
        weights = {
            name: _tensor(archive, root, tensor)
            for name, tensor in _without_wrappers(content["network_weights"]).items()
            if not _is_needless(name)
        }
        axes = tuple(sorted(set(map(integer, content.get("inference_allowed_mirroring_axes") or ()))))
        return Checkpoint(str(content["init_args"]["configuration"]), str(content["trainer_name"]), axes, weights)


def _unpickle(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


@contextmanager
def _understanding(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damaged pickles raise anything at all.
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise ValueError(f"{path} is no whole {kind} ({reason}); copy or download it again") from None


def _without_wrappers(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("module.").removeprefix("_orig_mod."): tensor for name, tensor in weights.items()}


def _is_needless(name: str) -> bool:
    return ".all_modules." in name or name.startswith("decoder.encoder.") or name.endswith(".num_batches_tracked")


def _tensor(archive: zipfile.ZipFile, root: str, tensor: Call) -> Array:
    if tensor.name == "_rebuild_parameter":
        tensor = tensor.arguments[0]
    (_, kind, key, _, _), offset, shape, strides, *_ = tensor.arguments
    if kind.name not in _STORAGES:
        raise ValueError(f"a weight is a {kind.name}")
    dtype, content = numpy.dtype(_STORAGES[kind.name]), archive.read(f"{root}/data/{key}")
    if prod(shape) * dtype.itemsize > len(content):
        raise ValueError("a weight is larger than its data")
    # NumPy checks that this lies within the bytes.
    stored: Array = numpy.ndarray(shape, dtype, content, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])
    if kind.name == "BFloat16Storage":
        stored = (stored.astype(numpy.uint32) << 16).view(numpy.float32)
    return numpy.asarray(stored, numpy.float32, order="C")
