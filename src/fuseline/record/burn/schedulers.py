"""Schedulers' records. Each is one number that says how far the schedule has come, and not what the schedule is."""

import math
from dataclasses import dataclass
from typing import Any

from fuseline.record.burn import catalog
from fuseline.record.burn.conformance import conform
from fuseline.record.burn.destinations import Destination
from fuseline.record.burn.documents import Document, Signed
from fuseline.record.burn.releases import COSINE_TAGGED_LINEAR, LAST, SCHEDULER_TUPLES
from fuseline.record.burn.schema import Builtin, fields_of
from fuseline.record.burn.trees import has_tensors, nest
from fuseline.record.errors import RecordError, listed, warn
from fuseline.record.formats import Format

CONSTANT, COMPOSED = "ConstantScheduler", "ComposedScheduler"
_SCALARS = {next(iter(fields_of(kind, LAST))): kind for kind in catalog.SCHEDULERS if kind != CONSTANT}
_SCALAR_TYPES: dict[str, type] = {"step": float, "iter_idx": Signed}


@dataclass(frozen=True)
class Progress:
    kind: str
    fields: dict[str, Any]
    """By their names in the catalog. A composed scheduler has a list of `Progress` under `schedulers`."""


def holds_scheduler(document: Document) -> bool:
    return not has_tensors(document.item)


def read_progress(document: Document, kind: str | None) -> Progress:
    """`kind` is needed where the file is a bare integer."""
    if not holds_scheduler(document):
        raise RecordError("it holds tensors, so it is not a scheduler's record")
    if document.format is Format.BURNPACK:
        scalars = nest(document.scalars)
        # The learner has a scheduler for each group of parameters.
        return _from_scalars(scalars[0] if isinstance(scalars, list) and len(scalars) == 1 else scalars)
    item = document.item
    kind = {type(None): CONSTANT, float: "ExponentialScheduler", dict: COMPOSED}.get(type(item), kind)
    if kind is None or kind not in (COMPOSED, *catalog.SCHEDULERS):
        raise RecordError(
            f"it does not say which scheduler wrote it; give one of {listed(catalog.SCHEDULERS)} as the schema"
        )
    return _from_item(conform(item, Builtin(kind), document.release), kind, document.release)


def _from_item(item: Any, kind: str, release: int) -> Progress:
    if kind != COMPOSED:
        return Progress(
            kind, dict(zip(fields_of(kind, release), item if isinstance(item, list) else [item], strict=True))
        )
    members = [_from_item(v, f"{tag}Scheduler", release) for member in item["schedulers"] for tag, v in member.items()]
    if release in COSINE_TAGGED_LINEAR and any(member.kind == "LinearScheduler" for member in members):
        warn(f"Burn 0.{release} tags a cosine scheduler inside a composed one as Linear; all such are taken as linear")
    return Progress(kind, {"schedulers": members})


def _from_scalars(scalars: Any) -> Progress:
    if isinstance(scalars, list):
        return Progress(COMPOSED, {"schedulers": [_from_scalars(member) for member in scalars]})
    if not scalars:
        return Progress(CONSTANT, {"nothing": None})
    name, value = next(iter(scalars.items())) if isinstance(scalars, dict) and len(scalars) == 1 else ("", None)
    if name not in _SCALARS or not isinstance(value, int | float) or not math.isfinite(value):
        raise RecordError(f"its scheduler is none of {listed(_SCALARS.values())}, nor a composition of them")
    return Progress(_SCALARS[name], {name: value if name == "previous_lr" else int(value)})


def progress_document(progress: Progress, destination: Destination) -> Document:
    destination.require_records("scheduler")
    if destination.format is Format.BURNPACK:
        return Document(Format.BURNPACK, destination.release, {}, {}, _to_scalars(progress, "0"))
    return destination.document(_to_item(progress, destination.release), Builtin(progress.kind))


def _to_item(progress: Progress, release: int) -> Any:
    if progress.kind == COMPOSED:
        members = progress.fields["schedulers"]
        return {"schedulers": [{m.kind.removesuffix("Scheduler"): _to_item(m, release)} for m in members]}
    names = list(fields_of(progress.kind, release))
    if missing := [name for name in names if name not in progress.fields]:
        raise RecordError(
            f"Burn 0.{release} also stores {listed(missing)}, which this record lacks; "
            f"write 0.{SCHEDULER_TUPLES.stop} or later"
        )
    return [progress.fields[name] for name in names] if len(names) > 1 else progress.fields[names[0]]


def _to_scalars(progress: Progress, prefix: str) -> dict[str, Any]:
    if progress.kind == COMPOSED:
        members = (_to_scalars(member, f"{prefix}.{n}") for n, member in enumerate(progress.fields["schedulers"]))
        return {name: value for member in members for name, value in member.items()}
    names = (name for name, kind in _SCALARS.items() if kind == progress.kind)
    return {f"{prefix}.{name}": _SCALAR_TYPES.get(name, lambda v: v)(progress.fields[name]) for name in names}
