"""Tells files apart by their content."""

import os
import pickle
from enum import StrEnum
from pathlib import Path

from fuseline.record.errors import RecordError

PathLike = str | os.PathLike[str]


class Format(StrEnum):
    FUSELINE = "fuseline"
    SAFETENSORS = "safetensors"
    PYTORCH = "pytorch"
    GZIP = "gzip"
    MESSAGEPACK = "burn-msgpack"
    JSON = "burn-json"
    BINCODE = "burn-bincode"
    BURNPACK = "burnpack"


PYTORCH_LAYOUTS = (Format.FUSELINE, Format.SAFETENSORS, Format.PYTORCH)
"""The formats whose tensors have PyTorch's names and layouts."""

BURNPACK_MAGIC = b"NRUB"
_PYTORCH_MAGIC = 0x1950A86A20F9469CFC6C
"""Pickled at the start of a file from `torch.save` that is no zip archive."""
_BEGINNINGS = {
    Format.PYTORCH: (b"PK\x03\x04", *(pickle.dumps(_PYTORCH_MAGIC, protocol) for protocol in (2, 3, 4, 5))),
    Format.GZIP: (b"\x1f\x8b\x08",),
    Format.BURNPACK: (BURNPACK_MAGIC,),
    Format.MESSAGEPACK: tuple(size + key for size in (b"\x82", b"\x83") for key in (b"\xa8metadata", b"\xa4item")),
    Format.BINCODE: (b"\x03f32", b"\x03f64", b"\x13half::binary16", b"\x12half::bfloat"),
}
HEAD_BYTES = 256


def format_of(head: bytes) -> Format:
    """Safetensors stands for our own files too, which only their header tells apart."""
    # No text has zeros, and no header is 4 GB long.
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    for format, beginnings in _BEGINNINGS.items():
        if head.startswith(beginnings):
            return format
    if head.decode("utf-8-sig", "ignore").lstrip().startswith("{"):
        return Format.JSON
    if head.startswith(b"version https://git-lfs"):
        raise RecordError("it is a Git LFS pointer; fetch the file itself with git lfs pull")
    raise RecordError(
        f"it {f'starts with {head[:12]!r}' if head else 'is empty'}, unlike any file of Fuseline, safetensors, "
        "PyTorch or Burn; it is damaged or of another kind"
    )


def format_of_file(path: Path) -> Format:
    with path.open("rb") as file:
        return format_of(file.read(HEAD_BYTES))
