"""`read`: what is in a file, with no model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fuseline.record.burn.documents import Document
from fuseline.record.burn.schema import SchemaLike, parse_schema
from fuseline.record.burn.storage import read_document
from fuseline.record.burn.trees import flatten, params
from fuseline.record.checkpoint import join
from fuseline.record.container import NAMESPACE, Container
from fuseline.record.errors import about
from fuseline.record.formats import PYTORCH_LAYOUTS, Format, PathLike, format_of_file
from fuseline.record.native import FORMAT_VERSION, WRITER_KEY, read_checkpoint
from fuseline.record.pytorch_files import read_entries
from fuseline.record.structure import detached


@dataclass(frozen=True, eq=False)
class Contents:
    """What a file holds.

    Attributes:
        format: `fuseline`, `safetensors`, `pytorch`, `burn-msgpack`, `burn-json`, `burn-bincode` or `burnpack`.
        version: that of our format, or of the Burn release that the file names. None if it names none.
        tensors: by dotted name, with the dtype and in the layout in which they are stored.
        scalars: the plain values beside them, such as step counts and hyperparameters.
        metadata: the strings in the file's header.
        extra: what was given to `save` as `extra`.
        ids: for Burn's parameters, the id that goes with each name.
    """

    format: str
    version: str | None
    tensors: dict[str, Tensor] = field(repr=False)
    scalars: dict[str, Any] = field(default_factory=dict, repr=False)
    metadata: dict[str, str] = field(default_factory=dict)
    extra: Any = None
    ids: dict[str, str] = field(default_factory=dict, repr=False)


def read(path: PathLike, *, schema: SchemaLike | None = None, version: str | None = None) -> Contents:
    """Reads any supported file, whatever its name, and checks its checksums if it has any.

    Args:
        path: the file.
        schema: for Burn's bincode, the Rust struct. Without it, a module's tensors are numbered in their order.
        version: for Burn's files, the release whose layout they have, if they claim another.

    Raises:
        RecordError: if the file is damaged, of no supported format, or beyond the limits.
    """
    contents = view(Path(path), schema, version)
    if contents.format in (Format.FUSELINE, Format.SAFETENSORS):
        return replace(contents, tensors=detached(contents.tensors))
    return contents


def view(path: Path, schema: SchemaLike | None = None, version: str | None = None) -> Contents:
    """Like `read`, but the tensors may be mapped from the file."""
    node = None if schema is None else parse_schema(schema)
    with about(path):
        format = format_of_file(path)
        if format not in PYTORCH_LAYOUTS:
            return _view_document(read_document(path, node, version))
        if format is Format.PYTORCH:
            entries = read_entries(path)
            tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
            return Contents(format.value, None, tensors, {k: v for k, v in entries.items() if k not in tensors})
        return _view_container(Container(path))


def _view_document(document: Document) -> Contents:
    found = params(document.item)
    tensors = {name: param.tensor for name, param in found.items()}
    scalars = {name: value for name, value in flatten(document.item) if name not in found} | document.scalars
    ids = {name: param.id for name, param in found.items() if param.id is not None}
    version = document.metadata.get("version")
    return Contents(document.format.value, version, tensors, scalars, document.metadata, ids=ids)


def _view_container(container: Container) -> Contents:
    if not container.has_checksums:
        return Contents(Format.SAFETENSORS.value, None, container.tensors, metadata=container.metadata)
    checkpoint = read_checkpoint(container)
    tensors, scalars = dict(container.tensors), dict[str, Any]()
    if model := checkpoint.model:
        # Tied tensors are stored once, and appear here under each name.
        tensors = {join("model", k): v for k, v in model.state_dict().items() if isinstance(v, Tensor)} | tensors
    if optimizer := checkpoint.optimizer:
        scalars["optimizer.kind"] = optimizer.kind
        for number, group in enumerate(optimizer.groups):
            scalars |= {join("optimizer.groups", number, k): v for k, v in group.items() if k != "params"}
        for name in optimizer.states:
            step = optimizer.state_of(name).get("step")
            if isinstance(step, Tensor) and step.dim() == 0:
                scalars[join("optimizer", name, "step")] = step.item()
    if scheduler := checkpoint.scheduler:
        scalars |= {join("scheduler", key): value for key, value in {"kind": scheduler.kind, **scheduler.state}.items()}
    metadata = {WRITER_KEY.removeprefix(NAMESPACE): container.metadata.get(WRITER_KEY, "")}
    scalars, extra = detached((scalars, checkpoint.extra))
    return Contents(Format.FUSELINE.value, FORMAT_VERSION, tensors, scalars, metadata, extra)
