"""`save` and `load`."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fuseline.record.burn.destinations import ending_of
from fuseline.record.capture import capture_model, capture_optimizer, capture_scheduler
from fuseline.record.checkpoint import Checkpoint, model_from_tensors
from fuseline.record.container import Container
from fuseline.record.errors import RecordError, about, warn
from fuseline.record.formats import Format, PathLike, format_of_file
from fuseline.record.names import Rename, has_global_tensors
from fuseline.record.native import read_checkpoint, write_checkpoint
from fuseline.record.precision import Precision, PrecisionSettings, check_precision
from fuseline.record.pytorch_files import read_pytorch
from fuseline.record.randomness import generator_states
from fuseline.record.restore import Targets, restore
from fuseline.record.structure import detached

_PYTORCH_ENDINGS = (".pt", ".pth", ".ckpt", ".pt.tar", ".pth.tar", ".pkl", ".bin")


def save(
    path: PathLike,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    *,
    extra: Any = None,
    precision: Precision = PrecisionSettings,
    rng: bool | None = None,
) -> None:
    """Writes a checkpoint as one safetensors file. An old file is replaced only once the new one is on the disk.

    With a global model, every rank must call it, and rank 0 writes.

    Args:
        path: the file to write, usually ending in `.safetensors`. An ending of PyTorch's or Burn's is warned of.
            Its folder is made if need be.
        model: any module. Wrappers from `torch.compile` and `DistributedDataParallel` leave no trace.
        optimizer: any optimizer. Its state is stored under the names of the model's parameters.
        scheduler: anything with `state_dict` and `load_state_dict`.
        extra: numbers, strings, tensors, arrays and containers of them, which `load` returns. Stored exactly.
        precision: by default, every tensor keeps its dtype.
        rng: whether to store the state of the random number generators. By default, if an optimizer is stored.

    Raises:
        RecordError: if a value cannot be stored, or would overflow at this precision.
    """
    path = Path(path)
    check_precision(precision)
    with about(f"cannot save {path}"):
        checkpoint = Checkpoint(
            None if model is None else capture_model(model),
            None if optimizer is None else capture_optimizer(optimizer, model),
            None if scheduler is None else capture_scheduler(scheduler),
            generator_states() if (optimizer is not None if rng is None else rng) else None,
            extra,
        )
        if all(section is None for section in vars(checkpoint).values()):
            raise RecordError("there is nothing to save; give a model, an optimizer, a scheduler or extra")
        write = partial(write_checkpoint, path, precision=precision)
        if has_global_tensors(model, optimizer):
            # Not before it is needed, since DTensor takes a second to import.
            from fuseline.record import ranks

            ranks.write_on_first_rank(checkpoint, write)
        else:
            write(checkpoint)
    # Afterwards, so that a run which turns warnings into errors still has its checkpoint.
    _warn_of_misleading_name(path)


def _warn_of_misleading_name(path: Path) -> None:
    if path.name.lower().endswith(_PYTORCH_ENDINGS):
        reader, way_out = "torch.load", "record.convert to a .pt file"
    elif ending_of(path):
        reader, way_out = "Burn", "record.burn.save"
    else:
        return
    warn(
        f"{path} is a safetensors file despite its ending, so record.load reads it and {reader} does not; "
        f"name it .safetensors, and for {reader} use {way_out}"
    )


def load(
    path: PathLike,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    *,
    strict: bool = True,
    rename: Rename = None,
    rng: bool | None = None,
) -> Any:
    """Loads a checkpoint into the given objects, and returns its `extra`, or an empty dictionary if it has none.

    Tensors keep their device, dtype and memory format. If anything fails, all objects are left as they were.

    Args:
        path: a file from `save`, plain safetensors, or a file from `torch.save`. What that holds beside a model, an
            optimizer and a scheduler is its `extra`. Nothing in a file is run.
        model: takes the tensors, its modules' extra state, and each batch norm's momentum and epsilon.
        optimizer: takes its state and its hyperparameters.
        scheduler: takes its state.
        strict: if false, entries that are missing, unexpected or misshapen are left out, with a warning.
        rename: turns the file's names into the model's. It is a dictionary of prefixes or a function of the whole
            name. A name that becomes None is dropped.
        rng: whether to restore the random number generators. By default, if an optimizer is loaded.

    Raises:
        RecordError: if the file is damaged or does not fit. The message lists all that does not.
    """
    path = Path(path)
    given = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    read = partial(open_checkpoint, path, [section for section, target in given.items() if target is not None])
    with about(path):
        if has_global_tensors(model, optimizer):
            from fuseline.record import ranks

            checkpoint, container = ranks.open_on_all_ranks(read)
        else:
            checkpoint, container = read()
        if rng is None:
            rng = optimizer is not None and checkpoint.rng is not None
        extra = {} if checkpoint.extra is None else detached(checkpoint.extra)
        restore(checkpoint, Targets(model, optimizer, scheduler, rng), strict, rename, container)
    return extra


def open_checkpoint(path: Path, wanted: Collection[str] = ()) -> tuple[Checkpoint, Container | None]:
    """Any file that has PyTorch's names and layouts. `wanted` names the sections that will be loaded."""
    format = format_of_file(path)
    if format is Format.PYTORCH:
        return read_pytorch(path, wanted), None
    if format is not Format.SAFETENSORS:
        raise RecordError(f"it looks like a file of Burn's ({format}); use record.burn.load")
    container = Container(path)
    if container.has_checksums:
        return read_checkpoint(container), container
    return Checkpoint(model_from_tensors(container.tensors)), container
