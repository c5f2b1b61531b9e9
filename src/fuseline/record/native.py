"""Fuseline's own file: a checkpoint in a safetensors container. The manual's page on records specifies it."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from fuseline.files import replace_durably
from fuseline.record.checkpoint import Checkpoint, ModelState, OptimizerState, SchedulerState
from fuseline.record.container import DAMAGED, Container, write_container
from fuseline.record.errors import RecordError, brief
from fuseline.record.limits import too_deep
from fuseline.record.precision import Precision
from fuseline.record.records import AdamState
from fuseline.record.structure import Decoder, Encoder
from fuseline.version import VERSION

FORMAT_VERSION = "1"
VERSION_KEY, WRITER_KEY, STRUCTURE_KEY = "fuseline.version", "fuseline.writer", "fuseline.structure"

_SECTIONS: dict[str, type] = {"model": ModelState, "optimizer": OptimizerState, "scheduler": SchedulerState}


def write_checkpoint(path: Path, checkpoint: Checkpoint, precision: Precision) -> None:
    """The one place where a file of ours is written."""
    encoder, structure = Encoder(precision), {}
    for name in (field.name for field in fields(checkpoint)):
        if (section := getattr(checkpoint, name)) is None:
            continue
        if name in _SECTIONS:
            structure[name] = {field: encoder.encode(value, name) for field, value in vars(section).items()}
        else:
            structure[name] = encoder.encode(section, name)
    metadata = {
        VERSION_KEY: FORMAT_VERSION,
        WRITER_KEY: VERSION,
        STRUCTURE_KEY: json.dumps(structure, separators=(",", ":"), allow_nan=False),
    }
    with replace_durably(path) as file:
        write_container(file, encoder.outlines, encoder.tensors(), metadata, checksums=True)


def read_checkpoint(container: Container) -> Checkpoint:
    """The records share the container's tensors."""
    if (version := container.metadata.get(VERSION_KEY)) != FORMAT_VERSION:
        raise RecordError(
            f"it has format version {brief(version)}, and Fuseline {VERSION} reads version {FORMAT_VERSION}; "
            "upgrade Fuseline"
        )
    decoder, sections = Decoder(container.tensors), {}
    try:
        for name, section in json.loads(container.metadata[STRUCTURE_KEY]).items():
            if name in _SECTIONS:
                sections[name] = _SECTIONS[name](**{field: decoder.decode(v) for field, v in section.items()})
            else:
                sections[name] = decoder.decode(section)
        checkpoint = Checkpoint(**sections)
        _check_types(checkpoint)
    except RecordError:
        raise
    except RecursionError as error:
        raise too_deep() from error
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise RecordError(f"its structure makes no sense ({brief(str(error))}); {DAMAGED}") from error
    return checkpoint


def _check_types(checkpoint: Checkpoint) -> None:
    if model := checkpoint.model:
        _check_map(model.entries, object)
        _check_map(model.versions, dict)
        _check_map({path: entry.get("version", 1) for path, entry in model.versions.items()}, int)
    if optimizer := checkpoint.optimizer:
        _check_map({"kind": optimizer.kind}, str)
        _check_map(optimizer.states, AdamState | dict)
        for group in optimizer.groups:
            _check_map(group, object)
            _check_map(dict.fromkeys(group["params"]), object)
        for dtypes in optimizer.dtypes.values():
            _check_map(dtypes, torch.dtype)
    if scheduler := checkpoint.scheduler:
        _check_map({scheduler.kind: scheduler.state}, dict)


def _check_map(value: Any, kind: Any) -> None:
    for key, member in value.items():
        if not isinstance(key, str) or not isinstance(member, kind):
            raise TypeError(f"{brief(key)} is {brief(member)}")
