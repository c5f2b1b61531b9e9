"""Documents to and from files."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fuseline.files import replace_durably
from fuseline.record.burn import catalog
from fuseline.record.burn.bincode import decode_bincode, encode_bincode
from fuseline.record.burn.burnpack import decode_burnpack, encode_burnpack
from fuseline.record.burn.documents import Document
from fuseline.record.burn.named import decode_named, encode_json, encode_messagepack
from fuseline.record.burn.releases import BURNPACK, SERDE, release_of
from fuseline.record.burn.schema import Builtin, Map, Node, Ranked
from fuseline.record.errors import RecordError, about
from fuseline.record.formats import HEAD_BYTES, Format, format_of
from fuseline.record.limits import check_unpacked

_ENCODERS = {
    Format.MESSAGEPACK: encode_messagepack,
    Format.JSON: encode_json,
    Format.BINCODE: encode_bincode,
    Format.BURNPACK: encode_burnpack,
}


def read_document(path: Path, schema: Node | None = None, version: str | None = None) -> Document:
    return decode(path.read_bytes(), schema, version)


def decode(content: bytes, schema: Node | None = None, version: str | None = None) -> Document:
    """`version` overrides what the file says and shows. Only bincode uses `schema`."""
    if compressed := format_of(content[:HEAD_BYTES]) is Format.GZIP:
        content = _unpacked(content)
    format = format_of(content[:HEAD_BYTES])
    if format not in _ENCODERS:
        raise RecordError(f"it holds {format}, not a record of Burn's; {'unpack it and ' * compressed}use record.load")
    release = None if version is None else checked_release(version, format)
    if isinstance(schema, Builtin) and schema.name in catalog.OPTIMIZER_STATES:
        schema = Map(Ranked(schema))
    if format is Format.BURNPACK:
        document = decode_burnpack(content, release)
    elif format is Format.BINCODE:
        document = decode_bincode(content, schema, release)
    else:
        document = decode_named(content, format, release)
    return replace(document, compressed=compressed)


def checked_release(version: str, format: Format) -> int:
    releases = BURNPACK if format is Format.BURNPACK else SERDE
    if (release := release_of(version)) not in releases:
        raise RecordError(f"Burn {version} does not know {format}, which is for 0.{releases[0]} to 0.{releases[-1]}")
    return release


def _unpacked(content: bytes) -> bytes:
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(content)) as file:
            while piece := file.read(1 << 20):
                check_unpacked(unpacked.tell() + len(piece), len(content))
                unpacked.write(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise RecordError(f"it is damaged: it cannot be unpacked ({error})") from error
    return unpacked.getvalue()


def encode(document: Document) -> Iterator[bytes]:
    pieces = _ENCODERS[document.format](document)
    if not document.compressed:
        yield from pieces
        return
    # The last argument asks for gzip's header, with no name and no time in it.
    packer = zlib.compressobj(wbits=31)
    yield from map(packer.compress, pieces)
    yield packer.flush()


def write_documents(documents: Mapping[Path, Document]) -> None:
    """No file is replaced before all have been written."""
    with ExitStack() as stack:
        for path, document in documents.items():
            with about(path):
                file = stack.enter_context(replace_durably(path))
                file.writelines(encode(document))
                file.flush()
                # Some file systems find out only now that they are full.
                os.fsync(file.fileno())
