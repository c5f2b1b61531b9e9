"""`convert`: from any supported file to any other."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.files import CAN_REPLACE_OPEN_FILES
from fuseline.record.burn.destinations import ENDINGS, Destination, ending_of
from fuseline.record.burn.documents import Document
from fuseline.record.burn.interchange import require_distinct, require_local, tensors_for
from fuseline.record.burn.layers import layers_of_module, layers_of_tensors, layers_of_tree, schema_of
from fuseline.record.burn.links import links_of
from fuseline.record.burn.modules import (
    BATCH_COUNT,
    latest_tree,
    named_tree,
    to_burn,
    to_pytorch,
    warn_of_guessed_schema,
    warn_of_other_arithmetic,
)
from fuseline.record.burn.optimizers import (
    States,
    holds_optimizer,
    read_states,
    states_document,
    states_to_burn,
    states_to_pytorch,
    with_paths,
)
from fuseline.record.burn.releases import claimed_release
from fuseline.record.burn.schedulers import holds_scheduler, progress_document, read_progress
from fuseline.record.burn.schema import Builtin, Node, SchemaLike, parse_schema
from fuseline.record.burn.storage import read_document, write_documents
from fuseline.record.burn.tensors import float_type
from fuseline.record.burn.trees import nest, params
from fuseline.record.checkpoint import UNNAMED, Checkpoint, join, model_from_tensors
from fuseline.record.errors import RecordError, about, listed, warn
from fuseline.record.formats import PYTORCH_LAYOUTS, Format, PathLike, format_of_file
from fuseline.record.native import write_checkpoint
from fuseline.record.precision import FullPrecisionSettings, Precision, PrecisionSettings, check_precision
from fuseline.record.pytorch_files import make_storable
from fuseline.record.saving import open_checkpoint
from fuseline.record.weights import stored_tensors, with_tied_names, write_pytorch, write_safetensors

_OURS, _PYTORCH = ".safetensors", (".pt", ".pth")
_PRODUCER = ("format", "producer", "version")


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    precision: Precision | None = None,
    burn_version: str | None = None,
    plain: bool = False,
    optimizer_source: PathLike | None = None,
    optimizer_destination: PathLike | None = None,
    model: nn.Module | None = None,
    schema: SchemaLike | None = None,
    source_version: str | None = None,
) -> None:
    """Converts a file, and warns of whatever the destination cannot hold.

    Args:
        source: any supported file.
        destination: its ending names the format: `.safetensors` for ours, `.pt` or `.pth`, or one of Burn's.
        precision: by default, dtypes stay. Only from Burn's older formats to burnpack, half precision is widened.
        burn_version: the release to write for. By default the source's, if it has the format, or else the last.
        plain: writes `.safetensors` with the model's tensors alone, under their `state_dict` keys.
        optimizer_source: the optimizer's file that goes with a model's file from Burn.
        optimizer_destination: the optimizer's file to write for Burn.
        model: says what the layers are, where the files do not. It is not changed.
        schema: the Rust struct of a bincode source or of the destination, or the kind of a scheduler.
        source_version: the release whose layout the source has, if it claims another.

    Raises:
        RecordError: if the source is damaged, or the destination cannot be made from it.
    """
    check_precision(precision or PrecisionSettings)
    require_distinct(destination, optimizer_destination)
    require_local(model)
    source, destination = Path(source), Path(destination)
    to_burn_file = ending_of(destination) is not None
    if not to_burn_file and destination.suffix.lower() not in (_OURS, *_PYTORCH):
        raise RecordError(f"the ending of {destination} names no format; use {listed([_OURS, *_PYTORCH, *ENDINGS])}")
    if not to_burn_file and (burn_version or optimizer_destination):
        raise RecordError(f"{destination} is not a file for Burn; leave out Burn's version and the optimizer's file")
    if plain and destination.suffix.lower() != _OURS:
        raise RecordError(f"only {_OURS} can be plain, and the destination is {destination}")
    paths = (None if path is None else Path(path) for path in (optimizer_source, optimizer_destination))
    node = None if schema is None else parse_schema(schema)
    job = _Conversion(destination, precision, burn_version, source_version, model, node, *paths)
    with about(source):
        if format_of_file(source) in PYTORCH_LAYOUTS:
            if optimizer_source:
                raise RecordError("it is not a file of Burn's, so it takes no optimizer's file")
            checkpoint = _opened(source, destination)
            if not CAN_REPLACE_OPEN_FILES and destination.exists() and destination.samefile(source):
                # The source stays mapped for as long as any of its tensors lives.
                checkpoint = copy.deepcopy(checkpoint)
        else:
            document = read_document(source, node, source_version)
            if to_burn_file:
                return write_documents(job.within_burn(document))
            checkpoint = job.from_burn(document)
        return write_documents(job.to_burn(checkpoint)) if to_burn_file else job.write(checkpoint, plain)


def _opened(source: Path, destination: Path) -> Checkpoint:
    checkpoint, container = open_checkpoint(source, ["model"])
    if container and not container.has_checksums:
        return Checkpoint(model_from_tensors(with_tied_names(container)))
    if not container and destination.suffix.lower() == _OURS:
        make_storable(checkpoint)
    return checkpoint


@dataclass(frozen=True)
class _Conversion:
    destination: Path
    precision: Precision | None
    version: str | None
    source_version: str | None
    model: nn.Module | None
    schema: Node | None
    optimizer_source: Path | None
    optimizer_destination: Path | None

    def within_burn(self, document: Document) -> dict[Path, Document]:
        """Needs no model, and keeps names, ids and layouts."""
        destination = self._destination(self.destination, document)
        if (self.optimizer_source is None) != (self.optimizer_destination is None):
            raise RecordError("Burn keeps the optimizer in a file of its own; give both its source and its destination")
        if holds_optimizer(document):
            states = read_states(document)
            if destination.format is Format.BURNPACK and not states.paths:
                warn("without its model, the states lack the paths by which Burn chooses their parameter groups")
            return {self.destination: states_document(states, destination)}
        if holds_scheduler(document):
            progress = read_progress(document, self.schema.name if isinstance(self.schema, Builtin) else None)
            return {self.destination: progress_document(progress, destination)}
        tree, schema = self._tree(document)
        if self.schema is None:
            warn_of_guessed_schema(destination)
            if destination.format is not Format.BURNPACK and not document.has_constants:
                warn("burnpack does not say what its layers are, so they are guessed; give a schema to be sure")
        converted = destination.document(tree, schema)
        if document.format is converted.format is Format.BURNPACK:
            own = {key: value for key, value in document.metadata.items() if key not in _PRODUCER}
            converted = replace(converted, metadata=converted.metadata | own)
        documents = {self.destination: converted}
        if self.optimizer_source and self.optimizer_destination:
            states = with_paths(self._states(self.optimizer_source), params(converted.item))
            beside = Destination.of(self.optimizer_destination, destination.version, destination.precision)
            documents[self.optimizer_destination] = states_document(states, beside)
        return documents

    def from_burn(self, document: Document) -> Checkpoint:
        if holds_optimizer(document) or holds_scheduler(document):
            raise RecordError(
                "it holds an optimizer or a scheduler, which means nothing to PyTorch alone; "
                "convert the model's file, and give an optimizer's file with it"
            )
        if self.model is not None:
            tensors, pairing = tensors_for(self.model, document, self.schema, None, ())
        else:
            tree, schema = latest_tree(document, self.schema)
            layers = layers_of_tree(tree, schema, is_guessed=self.schema is None and not document.has_constants)
            tensors, pairing = to_pytorch(params(tree, variants=False), links_of(layers))
            warn_of_other_arithmetic(layers, document.release)
        checkpoint = Checkpoint(model_from_tensors(_with_batch_counts(tensors)))
        if self.optimizer_source:
            checkpoint.optimizer = states_to_pytorch(self._states(self.optimizer_source), pairing)
            warn("Burn's files hold no hyperparameters, so an optimizer keeps its own; Burn's default eps is 1e-05")
        return checkpoint

    def to_burn(self, checkpoint: Checkpoint) -> dict[Path, Document]:
        destination = self._destination(self.destination, None)
        tensors = _weights(checkpoint, PrecisionSettings, also="optimizer" if self.optimizer_destination else "")
        layers = layers_of_tensors(tensors) if self.model is None else layers_of_module(self.model)
        document, pairing = to_burn(tensors, layers, destination, self.schema)
        documents = {self.destination: document}
        if self.optimizer_destination:
            if checkpoint.optimizer is None:
                raise RecordError("it holds no optimizer; leave out the optimizer's file")
            if checkpoint.optimizer.kind == UNNAMED:
                raise RecordError(
                    "its optimizer is from torch.save, which names neither its kind nor its parameters; "
                    "give it to record.load with a model and an optimizer, and then use record.burn.save"
                )
            states = states_to_burn(checkpoint.optimizer, pairing, params(document.item))
            beside = Destination.of(self.optimizer_destination, destination.version, destination.precision)
            documents[self.optimizer_destination] = states_document(states, beside)
        return documents

    def write(self, checkpoint: Checkpoint, plain: bool) -> None:
        precision = self.precision or PrecisionSettings
        if self.destination.suffix.lower() in _PYTORCH:
            write_pytorch(self.destination, _weights(checkpoint, precision, with_extra_state=True))
        elif plain:
            write_safetensors(self.destination, _weights(checkpoint, precision))
        else:
            write_checkpoint(self.destination, checkpoint, precision)

    def _tree(self, document: Document) -> tuple[Any, Node]:
        if document.is_nameless and self.model is not None:
            layers = layers_of_module(self.model)
            return nest(tensors_for(self.model, document, None, None, ())[1].params), schema_of(layers)
        return named_tree(document, self.schema)

    def _states(self, path: Path) -> States:
        with about(path):
            return read_states(read_document(path, None, self.source_version))

    def _destination(self, path: Path, source: Document | None) -> Destination:
        destination = Destination.of(path, self.version, self.precision or PrecisionSettings)
        if source is None:
            return destination
        if self.version is None and source.has_constants == (destination.format is not Format.BURNPACK):
            claimed = source.metadata.get("version", "")
            is_true = claimed_release(claimed) == source.release
            destination = Destination.of(path, claimed if is_true else f"0.{source.release}", destination.precision)
        if self.precision is None and source.has_constants:
            floats = float_type(source.metadata["float"])
            # Burn widens its older files as it loads them, but computes in the dtypes of a burnpack.
            widens = destination.format is Format.BURNPACK and floats.itemsize == 2
            return replace(destination, precision=FullPrecisionSettings if widens else PrecisionSettings, floats=floats)
        return destination


def _with_batch_counts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """PyTorch's batch norms expect one, and Burn's have none."""
    norms = (key.rpartition(".")[0] for key in tensors if key.rpartition(".")[2] == "running_var")
    counts = {join(path, BATCH_COUNT): torch.tensor(0, device="cpu") for path in norms}
    return tensors | {key: count for key, count in counts.items() if key not in tensors}


def _weights(
    checkpoint: Checkpoint, precision: Precision, also: str = "", with_extra_state: bool = False
) -> dict[str, Any]:
    if checkpoint.model is None:
        raise RecordError("it holds no model, and the destination could hold nothing else")
    if lost := [
        name for name, section in vars(checkpoint).items() if section is not None and name not in ("model", also)
    ]:
        warn(f"the destination holds the model's tensors alone, which leaves out: {listed(lost)}")
    return stored_tensors(checkpoint.model, precision, with_extra_state=with_extra_state)
