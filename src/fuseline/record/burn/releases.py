"""What changed on disk in which release of Burn. A release is its minor number: 21 for 0.21.

The fields of built-in modules, which changed too, are in `catalog`.
"""

import re
from dataclasses import dataclass

import torch

from fuseline.record.errors import RecordError, brief

FIRST, LAST = 11, 22
RELEASES = range(FIRST, LAST + 1)


def _since(first: int) -> range:
    return range(first, LAST + 1)


def _until(last: int) -> range:
    return range(FIRST, last + 1)


SERDE = _until(21)
"""MessagePack, JSON and bincode."""
END_MARKER = _since(12)
COUNTED_ARRAYS = _until(11)
FLOAT_INTEGERS = _until(11)
RANK_ZERO = _since(13)
ELEMENT_LISTS = _until(13)
"""A tensor is a list of elements of the file's one float type, where later it is bytes and a dtype."""
UUIDS = _until(13)
SHORT_IDS = range(14, 15)
SCHEDULER_TUPLES = _until(14)
COSINE_TAGGED_LINEAR = _until(20)
ONLY_GELU = _until(20)
"""Later, a transformer can have another activation, but its file does not say so."""
COLLAPSED_CONSTANTS = _since(21)
BOOL_STORAGE = _since(21)
BURNPACK = _since(19)
ALIGNED_BURNPACK = _since(20)
BURNPACK_RECORDS = _since(22)
"""Burnpack holds optimizers and schedulers too, and no longer names its producer."""

_DTYPES: dict[str, tuple[torch.dtype | None, range]] = {
    "F64": (torch.float64, RELEASES),
    "F32": (torch.float32, RELEASES),
    "Flex32": (torch.float32, _since(17)),
    "F16": (torch.float16, RELEASES),
    "BF16": (torch.bfloat16, RELEASES),
    "I64": (torch.int64, RELEASES),
    "I32": (torch.int32, RELEASES),
    "I16": (torch.int16, RELEASES),
    "I8": (torch.int8, RELEASES),
    "U64": (torch.uint64, RELEASES),
    "U32": (torch.uint32, RELEASES),
    "U16": (torch.uint16, _since(16)),
    "U8": (torch.uint8, RELEASES),
    "Bool": (torch.bool, RELEASES),
    "QFloat": (None, RELEASES),
}
BOOL_STORAGES = {"Native": torch.uint8, "U8": torch.uint8, "U32": torch.int32}


def dtypes(release: int = LAST) -> dict[str, torch.dtype | None]:
    """In the order by which bincode numbers them."""
    return {name: dtype for name, (dtype, releases) in _DTYPES.items() if release in releases}


@dataclass(frozen=True)
class Settings:
    """A precision as a file's header names it."""

    name: str
    float: str
    int: str


SETTINGS = {
    torch.float32: Settings("FullPrecisionSettings", "f32", "i32"),
    torch.float16: Settings("HalfPrecisionSettings", "half::binary16::f16", "i16"),
    torch.float64: Settings("DoublePrecisionSettings", "f64", "i64"),
    torch.bfloat16: Settings("BFloat16PrecisionSettings", "half::bfloat::bf16", "i16"),
}

OTHER_ARITHMETIC = {
    "Gru": (_until(16), "applies the reset gate before the hidden product and drops the state between steps"),
    "LayerNorm": (_until(13), "adds epsilon after the square root"),
    "GroupNorm": (_until(16), "adds epsilon after the square root"),
    "InstanceNorm": (_until(16), "adds epsilon after the square root"),
    "TransformerEncoderLayer": (_until(11), "takes the residual after the norm if norm_first is set"),
    "TransformerDecoderLayer": (_until(11), "takes the residual after the norm if norm_first is set"),
}
"""Layers that did not always compute what PyTorch's do from the same weights."""

_VERSION = re.compile(r"0\.(\d{1,3})(\.\d+)?(-[\w.]+)?", re.ASCII)


def release_of(version: str) -> int:
    """For a version that the caller gives."""
    if not isinstance(version, str) or (release := claimed_release(version)) is None or release not in RELEASES:
        raise RecordError(f"Burn's version is given as {brief(version)}; name one from '0.{FIRST}' to '0.{LAST}'")
    return release


def claimed_release(version: str) -> int | None:
    return int(match[1]) if (match := _VERSION.fullmatch(version)) else None


def hinted_release(version: str, among: range) -> int:
    """The nearest to what a file says. That is only a hint, as development builds carry a later number."""
    return min(max(claimed_release(version) or LAST, among[0]), among[-1])


def full_version(version: str) -> str:
    return version if version.count(".") > 1 else version + ".0"
