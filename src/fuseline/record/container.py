"""The safetensors container, with checksums.

The library checks headers. It can neither write a tensor at a time nor let go of what it has read, so those are ours.
"""

import json
import mmap
import os
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy
import safetensors
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from fuseline.record.errors import RecordError, brief, dtype_name, listed
from fuseline.record.limits import Budget, checked_shape

DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
NAMESPACE = "fuseline."
DAMAGED = "the file is damaged; use another copy or an earlier checkpoint"

_METADATA, _HEADER_CHECKSUM, _TENSOR_CHECKSUMS = "__metadata__", "fuseline.header", "fuseline.checksums"
_CHECKSUM_AT = 8 + len(f'{{"{_METADATA}":{{"{_HEADER_CHECKSUM}":"')
_BLANK = "0" * 8
_LINE_BYTES = 64
_MOST_HEADER_BYTES = 100_000_000
_DIGITS = 16
"""Of a tensor's XXH3. A CRC-32, which serves for the header, would be slower than all the rest of a load."""
_BLOCK_BYTES = 1 << 19
_THREAD_BYTES = 1 << 20
"""Less is read sooner than it is handed to another thread."""
_MOST_THREADS = 16
"""Each holds a block while it checks, and all share the interpreter's lock between blocks."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Outline:
    """What the header says about a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def bytes_of(tensor: Tensor) -> NDArray[numpy.uint8]:
    """Row-major, and with no copy if the tensor is."""
    if sys.byteorder != "little":
        raise RecordError("records are little-endian, and this machine is not")
    # A contiguous tensor of one element may still have any stride, which `view` refuses.
    raw = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    # `numpy` forbids resizing a storage for good, so it is shown another one over the same memory.
    return from_dlpack(to_dlpack(raw)).numpy()


def tensor_from(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], offset: int = 0) -> Tensor:
    """Shares the buffer's memory if it is aligned."""
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw = torch.frombuffer(buffer, dtype=torch.uint8, count=count * dtype.itemsize, offset=offset)
    return (raw.clone() if raw.data_ptr() % dtype.itemsize else raw).view(dtype).view(shape)


def write_container(
    file: BinaryIO,
    outlines: Mapping[str, Outline],
    tensors: Iterable[tuple[str, Tensor]],
    metadata: Mapping[str, str],
    checksums: bool,
) -> None:
    """Holds one of `tensors` at a time. They may come in any order."""
    entries: dict[str, Any] = {}
    end = 0
    # The format allows no gaps, so the order must align tensors: those of whole cache lines, then the widest first.
    for name, outline in sorted(outlines.items(), key=lambda e: (e[1].nbytes % _LINE_BYTES > 0, -e[1].dtype.itemsize)):
        if outline.dtype not in DTYPE_NAMES:
            raise RecordError(f"{name} is {dtype_name(outline.dtype)}, which safetensors lacks; cast or view it first")
        start, end = end, end + outline.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[outline.dtype], "shape": outline.shape, "data_offsets": [start, end]}
    sums = dict.fromkeys(entries, "0" * _DIGITS)

    def header() -> bytearray:
        ours = {_HEADER_CHECKSUM: _BLANK, _TENSOR_CHECKSUMS: "".join(sums.values())} if checksums else {}
        text = json.dumps({_METADATA: {**ours, **metadata}, **entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _LINE_BYTES)
        result = bytearray(len(text).to_bytes(8, "little") + text)
        if checksums:
            result[_CHECKSUM_AT : _CHECKSUM_AT + 8] = b"%08x" % zlib.crc32(result)
        return result

    if (data_start := len(header())) > _MOST_HEADER_BYTES:
        raise RecordError(
            f"its header would take {data_start:,} bytes, too many to read back; put large data in tensors"
        )
    for name, tensor in tensors:
        if Outline(tensor.dtype, tuple(tensor.shape)) != outlines[name]:
            raise RecordError(f"{name} changed while it was being saved; save between steps")
        content, running = bytes_of(tensor), xxhash.xxh3_64()
        file.seek(data_start + entries[name]["data_offsets"][0])
        for start in range(0, len(content), _BLOCK_BYTES):
            block = content[start : start + _BLOCK_BYTES]
            if checksums:
                running.update(block.data)
            file.write(block.data)
        sums[name] = running.hexdigest()
        del tensor, content
    file.seek(0)
    file.write(header())


class Container:
    """A file whose checksums, if it has any, have been checked. Its tensors take memory only once they are read."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._seeking = threading.Lock()
        self._threads = max(1, min(torch.get_num_threads(), _MOST_THREADS, len(self._map) // _THREAD_BYTES))
        # Its threads start when they are first needed, and end with this object.
        self._pool = ThreadPoolExecutor(self._threads)
        data_start = 8 + int.from_bytes(self._map[:8], "little")
        try:
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(self._map[8:data_start])
        except (safetensors.SafetensorError, ValueError, RecursionError) as error:
            raise RecordError(f"its header does not describe its contents ({str(error)[:200]}); {DAMAGED}") from error
        self.metadata: dict[str, str] = header.pop(_METADATA, None) or {}
        self.has_checksums = any(key.startswith(NAMESPACE) for key in self.metadata)
        if self.has_checksums:
            self._verify_header(bytearray(self._map[:data_start]))
        Budget().spend(len(header))
        self.tensors: dict[str, Tensor] = {}
        spans = {name: [data_start + offset for offset in entry["data_offsets"]] for name, entry in header.items()}
        for name, entry in header.items():
            if entry["dtype"] not in DTYPES:
                raise RecordError(f"{name} has the dtype {brief(entry['dtype'])}; supported are {listed(DTYPES)}")
            self.tensors[name] = tensor_from(
                self._map, DTYPES[entry["dtype"]], checked_shape(entry["shape"]), spans[name][0]
            )
        self._starts = {id(tensor): spans[name][0] for name, tensor in self.tensors.items()}
        if self.has_checksums:
            self._verify_tensors(spans)

    def read_into(self, target: Tensor, stored: Tensor) -> bool:
        """Fills a tensor that is laid out like one of the file's, and declines any other.

        Mapping the pages and unmapping them can cost as much again as copying them.
        """
        is_plain = type(target) in (Tensor, torch.nn.Parameter) and target.is_cpu and target.layout is torch.strided
        if not is_plain or id(stored) not in self._starts or target.is_conj() or target.is_neg():
            return False
        if (target.dtype, target.shape) != (stored.dtype, stored.shape) or not target.is_contiguous():
            return False
        start, content = self._starts[id(stored)], bytes_of(target.detach())
        share = max(_THREAD_BYTES, -(-len(content) // self._threads))
        self._each(lambda at: self._read(start + at, content[at : at + share]), list(range(0, len(content), share)))
        torch.autograd.graph.increment_version(target)
        return True

    def release(self) -> None:
        """Gives back the memory of all that has been read. On Linux, that undoes any change to the tensors."""
        if sys.platform != "win32":
            self._map.madvise(mmap.MADV_DONTNEED)

    def _verify_header(self, header: bytearray) -> None:
        stated = bytes(header[_CHECKSUM_AT : _CHECKSUM_AT + 8])
        header[_CHECKSUM_AT : _CHECKSUM_AT + 8] = _BLANK.encode()
        if stated != b"%08x" % zlib.crc32(header):
            raise RecordError(f"the checksum of its header is wrong; {DAMAGED}")

    def _verify_tensors(self, spans: Mapping[str, list[int]]) -> None:
        stated = self.metadata.get(_TENSOR_CHECKSUMS, "")
        found = self._each(self._checksum, list(spans.values()))
        for number, name in enumerate(spans):
            if found[number] != stated[_DIGITS * number : _DIGITS * (number + 1)]:
                raise RecordError(f"the checksum of {name} is wrong; {DAMAGED}")

    def _checksum(self, span: list[int]) -> str:
        (start, end), running = span, xxhash.xxh3_64()
        # PyTorch's memory starts on a cache line, and NumPy's need not.
        buffer = torch.empty(min(_BLOCK_BYTES, end - start), dtype=torch.uint8, device="cpu").numpy()
        for offset in range(start, end, _BLOCK_BYTES):
            self._read(offset, block := buffer[: end - offset])
            running.update(block.data)
        return running.hexdigest()

    def _each(self, function: Callable[[Any], _Result], jobs: list[Any]) -> list[_Result]:
        return list(self._pool.map(function, jobs) if min(self._threads, len(jobs)) > 1 else map(function, jobs))

    def _read(self, offset: int, into: NDArray[numpy.uint8]) -> None:
        while len(into):
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [into.data], offset)
            else:
                with self._seeking:
                    self._file.seek(offset)
                    count = self._file.readinto(into.data)
            if not count:
                raise RecordError(f"it was cut short while it was being read; {DAMAGED}")
            offset, into = offset + count, into[count:]
