"""A model's tensors, from Burn's layout to PyTorch's and back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fuseline.record.burn.conformance import conform
from fuseline.record.burn.destinations import Destination
from fuseline.record.burn.documents import Document
from fuseline.record.burn.inference import infer
from fuseline.record.burn.layers import schema_of
from fuseline.record.burn.links import Layer, Link, kinds_within, links_of, variants_of
from fuseline.record.burn.releases import LAST, ONLY_GELU, OTHER_ARITHMETIC
from fuseline.record.burn.schema import Node
from fuseline.record.burn.trees import Param, nest, params
from fuseline.record.errors import RecordError, listed, warn
from fuseline.record.formats import Format
from fuseline.record.names import Rename, renamed, renamer

BATCH_COUNT = "num_batches_tracked"
"""Burn has no counterpart, and needs none, as it has no cumulative average."""


@dataclass(frozen=True)
class Pairing:
    """How one model is in both frameworks. An optimizer's state follows it."""

    links: list[Link]
    params: dict[str, Param]
    """By the paths that the links name."""


def named_tree(document: Document, schema: Node | None) -> tuple[Any, Node]:
    """A module's tree, and its schema."""
    if document.is_nameless:
        raise RecordError(
            "bincode has no names; give the schema of the Rust struct, or the PyTorch model that mirrors it"
        )
    tree = document.tree()
    return tree, schema or infer(tree, document.has_constants)


def latest_tree(document: Document, schema: Node | None) -> tuple[Any, Node]:
    """The same, as the last release has it."""
    tree, schema = named_tree(document, schema)
    return conform(tree, schema, LAST), schema


def links_for(layers: Mapping[str, Layer], keys: Collection[str]) -> list[Link]:
    return [link for link in links_of(layers) if link.key in keys]


def named_by_order(found: list[Param], layers: Mapping[str, Layer], links: list[Link]) -> dict[str, Param]:
    """Gives a bincode file's parameters the paths that a model's have in the order of Burn's fields."""
    blanks = {path: Param("", Tensor()) for link in links for path in link.paths}
    paths = list(params(conform(nest(blanks), schema_of(layers), LAST)))
    if len(paths) != len(found):
        raise RecordError(
            f"it holds {len(found)} tensors and the model takes {len(paths)}. Bincode has no names, so "
            "the model must define the same layers in the same order as the Rust struct; else give a schema"
        )
    return dict(zip(paths, found, strict=True))


def to_pytorch(
    found: dict[str, Param], links: list[Link], column_layout: Collection[str] = (), keys: Collection[str] = ()
) -> tuple[dict[str, Tensor], Pairing]:
    """What no link takes keeps its name. `keys` are those of the model, if there is one."""
    _check_column_layout(column_layout, links)
    links = [link for link in links if all(path in found for path in link.paths)]
    tensors = {
        link.key: link.for_weights(column_layout).fuse([found[path].tensor for path in link.paths]) for link in links
    }
    taken = {path for link in links for path in link.paths}
    rest = {path: param.tensor for path, param in found.items() if path not in taken}
    # Under PyTorch's name for something else, a tensor would be loaded with no regard to its layout.
    clashes = {path for path, tensor in rest.items() if path in tensors or (path in keys and tensor.dim() == 2)}
    tensors |= {f"{path} (in Burn)" if path in clashes else path: tensor for path, tensor in rest.items()}
    return tensors, Pairing(links, found)


def to_burn(
    tensors: Mapping[str, Tensor],
    layers: Mapping[str, Layer],
    destination: Destination,
    schema: Node | None = None,
    rename: Rename = None,
    column_layout: Collection[str] = (),
    ids: Mapping[str, str | None] | None = None,
) -> tuple[Document, Pairing]:
    """`ids` and `column_layout` go by the paths before renaming."""
    links = links_for(layers, tensors)
    _check_column_layout(column_layout, links)
    linked = {link.key for link in links}
    if strays := [key for key in tensors if key not in linked and key.rpartition(".")[2] != BATCH_COUNT]:
        raise RecordError(f"Burn's layers have no counterpart to {listed(strays)}; remove or replace those features")
    new_name = renamer(rename)
    links = [link for link in links if None not in map(new_name, link.paths)]
    pieces = {
        path: Param((ids or {}).get(path), piece)
        for link in links
        for path, piece in zip(link.paths, link.for_weights(column_layout).split(tensors[link.key]), strict=True)
    }
    own_schema = schema_of(renamed(layers, rename))
    # With its constants filled in, a layer shows which of an enum's variants it is.
    tree = conform(nest(renamed(pieces | variants_of(layers), rename)), own_schema, destination.release)
    if schema is None:
        warn_of_guessed_schema(destination)
    document = destination.document(tree, schema or own_schema)
    warn_of_other_arithmetic(layers, destination.release)
    written = params(conform(document.tree(), schema or own_schema, LAST), variants=schema is None)
    links = [replace(link, paths=tuple(new_name(path) or "" for path in link.paths)) for link in links]
    return document, Pairing(links, written)


def _check_column_layout(column_layout: Collection[str], links: list[Link]) -> None:
    linear = {path.rpartition(".")[0] for link in links if link.transposed for path in link.paths}
    if strays := [path for path in column_layout if path not in linear]:
        raise RecordError(f"column_layout names {listed(strays)}; give a list of paths among {listed(sorted(linear))}")


def warn_of_guessed_schema(destination: Destination) -> None:
    if destination.format is Format.BINCODE:
        warn(
            "Burn reads this bincode only if its struct has exactly these fields in this order, with no optional "
            "submodules and a Vec for each list; give a schema to be sure"
        )


def warn_of_other_arithmetic(layers: Mapping[str, Layer], release: int) -> None:
    for kind in sorted(set().union(*map(kinds_within, set(layers.values()))) & OTHER_ARITHMETIC.keys()):
        releases, difference = OTHER_ARITHMETIC[kind]
        if release in releases:
            warn(f"up to Burn 0.{releases[-1]}, {kind} {difference}, so its results differ from PyTorch's")
    if others := [path or "the model" for path, layer in layers.items() if layer.lacks_gelu]:
        way_out = 'build it with activation="gelu"' if release in ONLY_GELU else "see that both sides use the same"
        warn(f"Burn's transformer layers use GELU by default, and {listed(others)} another activation; {way_out}")
