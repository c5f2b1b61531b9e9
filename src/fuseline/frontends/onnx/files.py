"""A model's files in memory, and where its weights lie in them."""

from pathlib import Path
from typing import NamedTuple

import numpy
import xxhash

from fuseline.frontends.loaded import Port
from fuseline.ir.terms import Shape
from fuseline.runtime.arrays import Array

MAIN = ""
"""The model's own file, among the names of its external data."""


class Stored(NamedTuple):
    """A weight's little-endian numbers in one of the files."""

    file: str
    offset: int
    dtype: str
    shape: Shape


class Contents(NamedTuple):
    """All that is needed of a model before it is planned for an input."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: dict[str, Stored]
    """Those that can be used where they lie."""
    external: dict[str, int]
    """The other files, and the least length of each."""


class Files:
    """Read whole, so that the model stays the same whatever then happens on the disk."""

    def __init__(self, content: bytes) -> None:
        self.content = {MAIN: content}
        self.digests = [xxhash.xxh3_128_digest(content)]

    def add_external(self, model: Path | None, location: str, length: int) -> None:
        if model is None:
            raise ValueError(f"the model keeps its weights in {location!r}; load it by its path, and not as bytes")
        path = (model.parent / location).resolve()
        # In a download cache, the model and its data are both links into another folder.
        if not any(path.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
            raise ValueError(f"{model} names data outside its own folder, {location!r}, which Fuseline does not read")
        if not path.is_file():
            raise FileNotFoundError(f"{model} keeps its weights in {location!r}, which is missing; put it beside it")
        if len(content := path.read_bytes()) < length:
            raise ValueError(f"{path} is truncated: it has {len(content):,} of {length:,} bytes; copy it again")
        self.content[location] = content
        self.digests.append(xxhash.xxh3_128_digest(content))

    def array(self, stored: Stored) -> Array:
        return numpy.ndarray(stored.shape, stored.dtype, self.content[stored.file], stored.offset)
