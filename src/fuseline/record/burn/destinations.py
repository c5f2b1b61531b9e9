"""Makes the document that a given release, format and precision would have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fuseline.record.burn.conformance import conform
from fuseline.record.burn.documents import HEADER_FIELDS, Document
from fuseline.record.burn.releases import (
    BURNPACK,
    BURNPACK_RECORDS,
    ELEMENT_LISTS,
    FLOAT_INTEGERS,
    SERDE,
    SETTINGS,
    full_version,
)
from fuseline.record.burn.schema import Node
from fuseline.record.burn.storage import checked_release
from fuseline.record.burn.trees import flatten, map_tensors, params
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, dtype_name, listed, warn
from fuseline.record.formats import Format
from fuseline.record.precision import Precision, Role, asked_dtype, check_range, store

ENDINGS = {
    ".mpk": (Format.MESSAGEPACK, "NamedMpkFileRecorder"),
    ".mpk.gz": (Format.MESSAGEPACK, "NamedMpkGzFileRecorder"),
    ".json": (Format.JSON, "PrettyJsonFileRecorder"),
    ".json.gz": (Format.JSON, "JsonGzFileRecorder"),
    ".bin": (Format.BINCODE, "BinFileRecorder"),
    ".bin.gz": (Format.BINCODE, "BinGzFileRecorder"),
    ".bpk": (Format.BURNPACK, ""),
}


def ending_of(path: Path) -> str | None:
    return next((ending for ending in ENDINGS if path.name.lower().endswith(ending)), None)


@dataclass(frozen=True)
class Destination:
    ending: str
    version: str
    release: int
    precision: Precision
    floats: torch.dtype | None = None
    """The type for the header, if the precision names none. By default it follows from the tensors."""

    @classmethod
    def of(cls, path: Path, version: str | None, precision: Precision) -> Self:
        """With no version, it is the last that has the format."""
        if (ending := ending_of(path)) is None:
            raise RecordError(f"the ending of {path.name} names none of Burn's formats; use one of {listed(ENDINGS)}")
        format = ENDINGS[ending][0]
        if version is None:
            version = f"0.{(BURNPACK if format is Format.BURNPACK else SERDE)[-1]}"
        release = checked_release(version, format)
        return cls(ending, full_version(version), release, precision)

    @property
    def format(self) -> Format:
        return ENDINGS[self.ending][0]

    def require_records(self, what: str) -> None:
        if self.format is Format.BURNPACK and self.release not in BURNPACK_RECORDS:
            raise RecordError(
                f"Burn {self.version} keeps no {what} in burnpack, and discards a model's ids when it loads one; "
                "write .mpk for all files of the run"
            )

    def document(self, tree: Any, schema: Node, role: Role = Role.WEIGHT) -> Document:
        item = conform(tree, schema, self.release)
        floats = self.precision.weights or self.floats or _usual_float(item)
        item = self.cast(item, role, floats)
        if self.format is not Format.BURNPACK:
            header = self._header(floats)
            return Document(self.format, self.release, header, item, {}, schema, self.ending.endswith(".gz"))
        tensors = params(item)
        if lost := [path for path, _ in flatten(item) if path not in tensors]:
            raise RecordError(f"a module's burnpack holds tensors alone, and not {listed(lost)}; write .mpk instead")
        producer = {"format": "burnpack", "producer": "burn", "version": self.version}
        return Document(self.format, self.release, {} if self.release in BURNPACK_RECORDS else producer, tensors)

    def cast(self, item: Any, role: Role, floats: torch.dtype) -> Any:
        paths = params(item).keys()

        def cast_one(path: str, tensor: Tensor) -> Tensor:
            # Burn computes in the dtypes of a burnpack, so what works together must be of one dtype.
            in_norm = join(path.rpartition(".")[0], "running_var") in paths
            is_statistic = in_norm or (role is Role.MOMENT and self.format is Format.BURNPACK)
            dtype = asked_dtype(tensor, Role.STATISTIC if is_statistic else role, self.precision)
            if self.release in ELEMENT_LISTS:
                dtype = self._only_type(path, tensor, floats)
            check_range(path, tensor, dtype, "write it at full precision")
            return store(tensor, dtype).reshape(tensor.shape or [1])

        cast = map_tensors(item, cast_one)
        if floats is torch.float16 and self.format is not Format.BURNPACK:
            self._warn_of_underflow(item)
        return cast

    def _only_type(self, path: str, tensor: Tensor, floats: torch.dtype) -> torch.dtype:
        if tensor.is_floating_point():
            return floats
        is_distinct = self.format is not Format.BINCODE and floats.itemsize > 2 and self.release not in FLOAT_INTEGERS
        if not is_distinct or tensor.is_complex():
            raise RecordError(
                f"{path} is {dtype_name(tensor.dtype)}, which such a file of Burn {self.version} does not tell from "
                f"floats; write 0.{ELEMENT_LISTS.stop} or later"
            )
        return tensor.dtype

    def _warn_of_underflow(self, item: Any) -> None:
        squares = ("moment_2", "square_avg", "lr_decay.sum", "running_var")
        tensors = [param.tensor for path, param in params(item).items() if path.endswith(squares)]
        if lost := sum(int(((tensor != 0) & (tensor.half() == 0)).sum()) for tensor in tensors):
            start = f"{lost:,} second moments and variances are too small for float16"
            if self.release in ELEMENT_LISTS:
                warn(f"{start} and become zero, as Burn {self.version} has one float type; write full precision")
            else:
                warn(f"{start}; the file keeps them, but Burn must load it with a full-precision recorder to do so")

    def _header(self, floats: torch.dtype) -> dict[str, str]:
        settings, module = SETTINGS[floats], "burn_core::record"
        integers = "f32" if floats is torch.float32 and self.release in FLOAT_INTEGERS else settings.int
        recorder = f"{module}::file::{ENDINGS[self.ending][1]}<{module}::settings::{settings.name}>"
        return dict(zip(HEADER_FIELDS, (settings.float, integers, recorder, self.version, settings.name), strict=True))


def _usual_float(item: Any) -> torch.dtype:
    """The one that holds all floats in the item."""
    found = {param.tensor.dtype for param in params(item).values()} & SETTINGS.keys()
    return found.pop() if len(found) == 1 else torch.float64 if torch.float64 in found else torch.float32
