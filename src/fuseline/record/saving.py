"""`save` and `load`."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fuseline.record.capture import capture_model, capture_optimizer, capture_scheduler
from fuseline.record.checkpoint import Checkpoint, model_from_tensors
from fuseline.record.container import Container
from fuseline.record.errors import RecordError, about
from fuseline.record.formats import Format, PathLike, format_of_file
from fuseline.record.names import Rename, has_global_tensors
from fuseline.record.native import read_checkpoint, write_checkpoint
from fuseline.record.precision import Precision, PrecisionSettings, check_precision
from fuseline.record.randomness import generator_states
from fuseline.record.restore import Targets, restore
from fuseline.record.structure import detached
from fuseline.record.weights import read_pytorch, weights_among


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
        path: the file to write, usually ending in `.safetensors`. Its folder is made if need be.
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
        path: a file from `save`, or a model's weights in plain safetensors or from `torch.save`.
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
    with about(path):
        if has_global_tensors(model, optimizer):
            from fuseline.record import ranks

            checkpoint, container = ranks.open_on_all_ranks(partial(open_checkpoint, path))
        else:
            checkpoint, container = open_checkpoint(path)
        if rng is None:
            rng = optimizer is not None and checkpoint.rng is not None
        extra = {} if checkpoint.extra is None else detached(checkpoint.extra)
        restore(checkpoint, Targets(model, optimizer, scheduler, rng), strict, rename, container)
    return extra


def open_checkpoint(path: Path) -> tuple[Checkpoint, Container | None]:
    """Any file that has PyTorch's names and layouts."""
    format = format_of_file(path)
    if format is Format.PYTORCH:
        return Checkpoint(model_from_tensors(weights_among(*read_pytorch(path)))), None
    if format is not Format.SAFETENSORS:
        raise RecordError(f"it looks like a file of Burn's ({format}); use record.burn.load")
    container = Container(path)
    if container.has_checksums:
        return read_checkpoint(container), container
    return Checkpoint(model_from_tensors(container.tensors)), container
