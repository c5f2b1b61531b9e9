"""Files with a model's state dict alone: plain safetensors, and the `.pt` files that we write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fuseline.files import replace_durably
from fuseline.record.checkpoint import ModelState, join
from fuseline.record.container import Container, Outline, write_container
from fuseline.record.errors import warn
from fuseline.record.precision import Precision, store, stored_dtype
from fuseline.record.records import BATCH_NORM_KEYS, Record, leaves


def with_tied_names(container: Container) -> dict[str, Tensor]:
    """`safetensors.torch.save_model` stores a tied tensor once, and notes its other names in the metadata."""
    tensors = container.tensors
    return tensors | {
        name: tensors[kept] for name, kept in container.metadata.items() if name not in tensors and kept in tensors
    }


def stored_tensors(model: ModelState, precision: Precision, *, with_extra_state: bool = False) -> dict[str, Any]:
    tensors = {}
    for key, entry in model.entries.items():
        if not isinstance(entry, Record):
            if with_extra_state:
                tensors[key] = entry
            else:
                warn(f"{key} is a module's extra state, which only Fuseline's and PyTorch's files hold; it is left out")
            continue
        for holder, field, value in leaves(entry):
            if isinstance(value, Tensor):
                name = join(key, BATCH_NORM_KEYS.get(field, ""))
                tensors[name] = store(value, stored_dtype(name, value, holder.role(field), precision))
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    outlines = {name: Outline(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    with replace_durably(path) as file:
        write_container(file, outlines, tensors.items(), {"format": "pt"}, checksums=False)


def write_pytorch(path: Path, state: Mapping[str, Any]) -> None:
    with replace_durably(path) as file:
        torch.save(dict(state), file)
