"""`load` and `save`, between Burn's files and live objects."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.record.burn.destinations import Destination
from fuseline.record.burn.documents import Document
from fuseline.record.burn.layers import layers_of_module
from fuseline.record.burn.modules import (
    BATCH_COUNT,
    Pairing,
    latest_tree,
    links_for,
    named_by_order,
    to_burn,
    to_pytorch,
    warn_of_other_arithmetic,
)
from fuseline.record.burn.optimizers import (
    counterpart_of,
    holds_optimizer,
    read_states,
    states_document,
    states_to_burn,
    states_to_pytorch,
    warn_of_epsilon,
    warn_of_ignored_state,
)
from fuseline.record.burn.rates import burn_kind, planned_advance, progress_of
from fuseline.record.burn.releases import ELEMENT_LISTS
from fuseline.record.burn.schedulers import progress_document, read_progress
from fuseline.record.burn.schema import Builtin, Node, SchemaLike, parse_schema
from fuseline.record.burn.storage import read_document, write_documents
from fuseline.record.burn.trees import params
from fuseline.record.capture import capture_model, capture_optimizer
from fuseline.record.checkpoint import RUNNING_STATISTICS, Checkpoint, ModelState, OptimizerState, state_record
from fuseline.record.errors import RecordError, about, listed, warn
from fuseline.record.formats import Format, PathLike
from fuseline.record.names import Names, Rename, has_global_tensors, kind_of, parameter_names, renamed
from fuseline.record.precision import Precision, PrecisionSettings, check_precision
from fuseline.record.restore import Targets, restore
from fuseline.record.structure import detached
from fuseline.record.weights import stored_tensors

# The ids that each model was loaded with, so that its new files still match the old ones.
_ids = WeakIdKeyDictionary()


def load(
    path: PathLike,
    model: nn.Module,
    *,
    optimizer: Optimizer | None = None,
    optimizer_path: PathLike | None = None,
    scheduler: Any = None,
    scheduler_path: PathLike | None = None,
    strict: bool = True,
    rename: Rename = None,
    schema: SchemaLike | None = None,
    version: str | None = None,
    column_layout: Collection[str] = (),
) -> None:
    """Loads files that Burn wrote into PyTorch's objects. If anything fails, all are left as they were.

    Args:
        path: the model's file, in any of Burn's formats.
        model: its submodules have the names of the Rust struct's fields, or for bincode their order.
        optimizer: an Adam, AdamW, SGD, RMSprop or Adagrad. It keeps its hyperparameters, as Burn stores none.
        optimizer_path: its file, from the same run as the model's.
        scheduler: one with the settings that Burn's had.
        scheduler_path: its file.
        strict: if false, entries that are missing, unexpected or misshapen are left out, with a warning.
        rename: turns Burn's paths into the model's, as in `record.load`.
        schema: the Rust struct, which gives a bincode file its names.
        version: the release whose layout the files have, such as "0.13", if they claim another.
        column_layout: the model's paths of the `Linear` layers that use Burn's column layout.

    Raises:
        RecordError: if a file is damaged or does not fit.
    """
    require_local(model, optimizer)
    _require_together("optimizer", optimizer, optimizer_path)
    _require_together("scheduler", scheduler, scheduler_path)
    node = None if schema is None else parse_schema(schema)
    with about(path):
        document = read_document(Path(path), node, version)
        tensors, pairing = tensors_for(model, document, node, rename, column_layout)
        checkpoint = Checkpoint(_completed(tensors, model))
    if optimizer is not None and optimizer_path is not None:
        with about(optimizer_path):
            checkpoint.optimizer = _optimizer_state(Path(optimizer_path), version, pairing, model, optimizer)
    advance = None
    if scheduler_path is not None:
        with about(scheduler_path):
            kind = burn_kind(scheduler)
            progress = read_progress(read_document(Path(scheduler_path), Builtin(kind), version), kind)
            advance = planned_advance(progress, scheduler)
    with about(path):
        restore(checkpoint, Targets(model, optimizer), strict)
    if advance:
        advance()
    _ids[model] = {path: param.id for path, param in pairing.params.items()}


def save(
    path: PathLike,
    model: nn.Module,
    *,
    optimizer: Optimizer | None = None,
    optimizer_path: PathLike | None = None,
    scheduler: Any = None,
    scheduler_path: PathLike | None = None,
    version: str | None = None,
    precision: Precision = PrecisionSettings,
    rename: Rename = None,
    schema: SchemaLike | None = None,
    column_layout: Collection[str] = (),
) -> None:
    """Writes files for Burn, each in the format that its ending names. None is replaced before all are written.

    Args:
        path: the model's file: `.bpk`, or `.mpk`, `.json` or `.bin`, each of which may have `.gz` after it.
        model: its submodules become the fields of the Rust struct, and those without tensors its constants.
        optimizer: an Adam, AdamW, SGD, RMSprop or Adagrad. Only its state is stored.
        optimizer_path: its file.
        scheduler: a LinearLR, ExponentialLR, CosineAnnealingLR, StepLR or LambdaLR.
        scheduler_path: its file. Without a scheduler, it is that of a constant rate.
        version: the release to write for, such as "0.21". By default, the last that reads the format.
        precision: by default, every tensor keeps its dtype.
        rename: turns the model's paths into Burn's, as in `record.load`.
        schema: the Rust struct, if it has enums, or for bincode if it does not mirror the model.
        column_layout: the model's paths of the `Linear` layers that use Burn's column layout.

    Raises:
        RecordError: if something has no counterpart in that release, or would overflow at this precision.
    """
    check_precision(precision)
    require_local(model, optimizer)
    _require_together("optimizer", optimizer, optimizer_path)
    if scheduler is not None:
        _require_together("scheduler", scheduler, scheduler_path)
    require_distinct(path, optimizer_path, scheduler_path)
    node = None if schema is None else parse_schema(schema)
    with about(f"cannot save {path}"):
        tensors = stored_tensors(capture_model(model), PrecisionSettings)
        destination, layers = Destination.of(Path(path), version, precision), layers_of_module(model)
        document, pairing = to_burn(tensors, layers, destination, node, rename, column_layout, _ids.get(model))
        documents = {Path(path): document}
        if optimizer is not None and optimizer_path is not None:
            states = states_to_burn(capture_optimizer(optimizer, model), pairing, params(document.item))
            destination = Destination.of(Path(optimizer_path), destination.version, precision)
            documents[Path(optimizer_path)] = states_document(states, destination)
        if scheduler_path is not None:
            destination = Destination.of(Path(scheduler_path), destination.version, precision)
            documents[Path(scheduler_path)] = progress_document(
                progress_of(scheduler, destination.release), destination
            )
    write_documents(documents)


def _require_together(name: str, instance: object, path: PathLike | None) -> None:
    if (instance is None) != (path is None):
        raise TypeError(f"Burn keeps the {name} in a file of its own; give both {name}= and {name}_path=")


def require_local(model: nn.Module | None, optimizer: Optimizer | None = None) -> None:
    if has_global_tensors(model, optimizer):
        raise RecordError(
            "the model has global tensors, which only record.save and record.load take; in one process, use a model "
            "that is not global, and carry the state between the two in a file from record.save"
        )


def require_distinct(*paths: PathLike | None) -> None:
    given = [Path(path).resolve() for path in paths if path is not None]
    if len(set(given)) < len(given):
        raise RecordError(f"two of {listed(map(str, given))} are the same file; Burn needs one for each record")


def tensors_for(
    model: nn.Module, document: Document, schema: Node | None, rename: Rename, column_layout: Collection[str]
) -> tuple[dict[str, Tensor], Pairing]:
    """A module's record, under the model's keys and in its layouts."""
    if holds_optimizer(document):
        raise RecordError("it is an optimizer's record; give the model's file first, and this as optimizer_path")
    live = {key: value for key, value in capture_model(model).state_dict().items() if isinstance(value, Tensor)}
    layers = layers_of_module(model)
    links = links_for(layers, live)
    if document.is_nameless:
        found = named_by_order(document.item, layers, links)
    else:
        tree, wanted = latest_tree(document, schema)[0], {path for link in links for path in link.paths}
        # An enum's variant is left out of a path, unless the model has a submodule of that name.
        choices = (renamed(params(tree, variants), rename) for variants in (False, True))
        found = max(choices, key=lambda choice: len(choice.keys() & wanted))
    tensors, pairing = to_pytorch(found, links, column_layout, live)
    for key in tensors.keys() & live.keys():
        if live[key].dim() == 0 and tensors[key].shape == (1,):
            tensors[key] = tensors[key][0]
        if document.release in ELEMENT_LISTS and tensors[key].itemsize == 2 and not live[key].is_floating_point():
            if document.format is Format.BINCODE:
                raise RecordError(f"{key} holds integers, which bincode of this age does not tell from floats")
            tensors[key] = tensors[key].view(torch.int16)
    warn_of_other_arithmetic(layers, document.release)
    return tensors, pairing


def _completed(tensors: dict[str, Tensor], model: nn.Module) -> ModelState:
    """The model keeps what Burn does not store: batch counts, extra state, and tables that are not parameters."""
    parameters = Names(model).parameters
    kept = {
        key: detached(value)
        for key, value in capture_model(model).state_dict().items()
        if key not in tensors and key not in parameters and not key.endswith(RUNNING_STATISTICS)
    }
    if others := [key for key in kept if key.rpartition(".")[2] != BATCH_COUNT]:
        warn(f"the file does not hold {listed(others)}, which the model keeps as they are")
    return ModelState({**tensors, **kept})


def _optimizer_state(
    path: Path, version: str | None, pairing: Pairing, model: nn.Module, optimizer: Optimizer
) -> OptimizerState:
    names = Names(model)
    groups = parameter_names(optimizer, names)
    expected, _ = counterpart_of(kind := kind_of(optimizer))
    try:
        document = read_document(path, Builtin(expected), version)
    except RecordError:
        # Bincode from another optimizer, which is the more useful thing to say.
        document = read_document(path, None, version)
    saved = states_to_pytorch(read_states(document, expected), pairing)
    stored = set(saved.groups[0]["params"])
    members = [next((name for name in aliases if name in stored), aliases[0]) for group in groups for aliases in group]
    for name in members:
        if name in saved.states and names.parameters[name].dim() == 0:
            saved.states[name] = state_record({k: v.squeeze() for k, v in saved.state_of(name).items()}, ())
    has_state = kind != "SGD" or any(group["momentum"] for group in optimizer.param_groups)
    if has_state and (fresh := [name for name in members if name not in stored]):
        warn(f"the optimizer's file has no state for {listed(fresh)}, which start afresh")
    if unused := sorted(stored - set(members)):
        warn(f"this optimizer does not train {listed(unused)}, whose states are left out")
    warn_of_epsilon(optimizer.param_groups, "set it, and the others, as they were in Burn")
    warn_of_ignored_state(saved, optimizer.param_groups)
    saved.groups = [{"params": members}]
    return saved
