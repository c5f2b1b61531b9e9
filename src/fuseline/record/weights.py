"""Files with a model's tensors alone: plain safetensors, and PyTorch's `.pt`."""

import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fuseline.files import replace_durably
from fuseline.frontends.pytorch.torch_internals import COMPILED
from fuseline.record.checkpoint import ModelState, join
from fuseline.record.container import Outline, write_container
from fuseline.record.errors import RecordError, brief, listed, warn
from fuseline.record.limits import Budget, check_unpacked
from fuseline.record.precision import Precision, store, stored_dtype
from fuseline.record.records import BATCH_NORM_KEYS, Record, leaves

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "network_weights")
"""Where training scripts put the weights in a dictionary that holds more."""


def read_pytorch(path: Path) -> tuple[dict[str, Any], str]:
    """Everything in the file by its dotted path, and the path of the weights. Nothing in the file is run."""
    size = path.stat().st_size
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_unpacked(sum(member.file_size for member in archive.infolist()), size)
        # Given a name, PyTorch would go by its ending.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except RecordError:
        raise
    except Exception as error:
        raise RecordError(
            f"PyTorch cannot read it as weights alone ({type(error).__name__}); it is damaged or holds pickled "
            "objects. If you trust it, load it yourself and save its state_dict()"
        ) from error
    if not isinstance(content, Mapping):
        raise RecordError(f"it holds {brief(content)}; save a state_dict() instead")
    entries = dict(_flattened(content, "", Budget(), 0))
    for name, value in entries.items():
        if isinstance(value, Tensor) and (value.layout is not torch.strided or value.is_quantized or value.is_meta):
            raise RecordError(f"{name} is sparse, quantized or without values; only dense tensors are supported")
    # With a stride of zero, a few bytes stand for any number.
    check_unpacked(sum(value.nbytes for value in entries.values() if isinstance(value, Tensor)), size)
    return entries, next((key for key in _USUAL_KEYS if isinstance(content.get(key), Mapping)), "")


def _flattened(value: Any, path: str, budget: Budget, depth: int) -> Iterator[tuple[str, Any]]:
    budget.spend(depth=depth)
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            name = key if isinstance(key, str | int) else brief(key)
            yield from _flattened(member, join(path, name), budget, depth + 1)
    else:
        yield path, value.detach() if isinstance(value, Tensor) else value


def weights_among(entries: Mapping[str, Any], top: str) -> dict[str, Tensor]:
    """The tensors under `top`, with no trace of `torch.compile` in their names."""
    prefix = top and top + "."
    weights = {name: v for name, v in entries.items() if name.startswith(prefix) and isinstance(v, Tensor)}
    if rest := dict.fromkeys(name.partition(".")[0] for name in entries if name not in weights):
        warn(f"only weights are taken from a PyTorch file, which leaves out {listed(rest)}")
    return {name.removeprefix(prefix).replace(COMPILED + ".", ""): tensor for name, tensor in weights.items()}


def stored_tensors(model: ModelState, precision: Precision) -> dict[str, Tensor]:
    tensors = {}
    for key, entry in model.entries.items():
        if not isinstance(entry, Record):
            warn(f"{key} is a module's extra state, which only Fuseline's own files hold; it is left out")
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


def write_pytorch(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with replace_durably(path) as file:
        torch.save(dict(tensors), file)
