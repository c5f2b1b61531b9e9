"""Reads nnU-Net's checkpoints and other pickles as plain data. Nothing that a file names is imported or called."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from fuseline.pickles import Call, TorchFile, bytes_in, unpickle, view_of
from fuseline.runtime.arrays import Array

_DTYPES = {"float32": "f4", "float16": "f2", "float64": "f8", "bfloat16": "u2"}


class Checkpoint(NamedTuple):
    configuration: str
    trainer: str
    mirror_axes: tuple[int, ...]
    weights: dict[str, Array]
    """In float32, and without aliases."""


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file, _understanding(path, "pickle"):
        return unpickle(file)


def integer(number: Any) -> int:
    """One of Python's, or one of NumPy's as it is pickled."""
    if isinstance(number, Call) and number.name == "scalar":
        return int.from_bytes(bytes_in(number.arguments[1]), "little")
    return int(number)


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file, _understanding(path, "nnU-Net v2 checkpoint"):
        saved = TorchFile(file)
        content = _entries(saved.content())
        weights = {
            name: _tensor(saved, tensor)
            for name, tensor in _without_wrappers(_entries(content["network_weights"])).items()
            if not _is_needless(name)
        }
        axes = tuple(sorted(set(map(integer, content.get("inference_allowed_mirroring_axes") or ()))))
        configuration = _entries(content["init_args"])["configuration"]
        return Checkpoint(str(configuration), str(content["trainer_name"]), axes, weights)


def _entries(dictionary: Any) -> Any:
    return dictionary.entries if isinstance(dictionary, Call) else dictionary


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


def _tensor(saved: TorchFile, tensor: Call) -> Array:
    if (view := view_of(tensor)) is None or view.dtype not in _DTYPES:
        raise ValueError(f"a weight is {view.dtype if view else tensor.name}")
    dtype, content = numpy.dtype(_DTYPES[view.dtype]), saved.storage(view.storage)
    if prod(view.shape) * dtype.itemsize > len(content):
        raise ValueError("a weight is larger than its data")
    dtype, strides = dtype.newbyteorder(">" if saved.is_big_endian else "<"), [s * dtype.itemsize for s in view.strides]
    # NumPy checks that this lies within the bytes.
    stored: Array = numpy.ndarray(view.shape, dtype, content, view.offset * dtype.itemsize, strides)
    if view.dtype == "bfloat16":
        stored = (stored.astype(numpy.uint32) << 16).view(numpy.float32)
    return numpy.asarray(stored, numpy.float32, order="C")
