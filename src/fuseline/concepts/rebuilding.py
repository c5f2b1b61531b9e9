"""A network or a model from its record alone. Nothing is made but our own classes and a few plain layers."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fuseline import record
from fuseline.concepts.conditionals import Constant, Table
from fuseline.concepts.models.base import FEATURES, ConceptModel
from fuseline.concepts.names import listing, unknown
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node, Potential
from fuseline.concepts.plates import Plate
from fuseline.concepts.recipes import LAYERS, RECIPE, VERSION, Recipe, floating_tensors, is_setting
from fuseline.concepts.variables import Binary, Categorical, Continuous, Embedding, MultivariateNormal, Ordinal
from fuseline.frontends.pytorch.torch_internals import EXTRA_STATE
from fuseline.record.errors import RecordError, about
from fuseline.record.formats import PathLike
from fuseline.record.saving import open_checkpoint

VARIABLES = Binary, Categorical, Continuous, Embedding, MultivariateNormal, Ordinal, Plate
DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
BY_HAND = "build it as it was saved, and call record.load"


def rebuild(
    path: PathLike,
    backbone: nn.Module | None = None,
    *,
    modules: Mapping[str, nn.Module] | None = None,
    classes: Iterable[type] = (),
) -> Any:
    """The concept model or network in a record, with its weights, in evaluation mode.

    Tables, linear layers, common activations and sequences of those are rebuilt. Any other module must be given: the
    `backbone`, and in `modules` a conditional by its variable's name, the nth potential's module as "potential n", or
    another argument of the model by its name. `classes` lists your own subclasses of models and variables.
    """
    given = {**(modules or {}), **({} if backbone is None else {"backbone": backbone})}
    if wrong := [name for name, module in given.items() if not isinstance(module, nn.Module)]:
        raise TypeError(f"{wrong[0]!r} takes an nn.Module, not a {type(given[wrong[0]]).__name__}")
    with about(Path(path)):
        checkpoint, _ = open_checkpoint(Path(path))
        state = checkpoint.model.state_dict() if checkpoint.model else {}
        prefix, recipe = _find_recipe(state)
        builder = _Builder(given, classes, sum(each.numel() for each in state.values() if isinstance(each, Tensor)))
        try:
            built = builder.model(recipe) if "model" in recipe else builder.network(recipe)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, RecordError):
                raise
            raise RecordError(f"its model cannot be rebuilt ({error}); {BY_HAND}") from error
    if unused := [name for name in given if name not in builder.places]:
        raise unknown("module of this record", unused[0], builder.places)
    record.load(path, built, rename=lambda key: key.removeprefix(prefix) if key.startswith(prefix) else None)
    return built.eval()


def _find_recipe(state: Mapping[str, Any]) -> tuple[str, Recipe]:
    """With the start of its keys, as it may have been saved inside an engine or a Lightning module."""
    found = {}
    for key, value in state.items():
        last = value[-1] if key.endswith(EXTRA_STATE) and isinstance(value, list) and value else None
        if isinstance(last, dict) and last.get("kind") == RECIPE:
            found[key.removesuffix(EXTRA_STATE).removesuffix("network." * ("model" in last))] = last
    outermost = [prefix for prefix in found if not any(prefix.startswith(other) for other in found.keys() - {prefix})]
    if len(outermost) != 1:
        holds = f"several, under {listing(outermost)}" if outermost else "no description of a concept model or network"
        raise RecordError(f"it holds {holds}; {BY_HAND}")
    if (recipe := found[outermost[0]]).get("version") != VERSION:
        raise RecordError(f"its description has the version {recipe.get('version')!r}; upgrade Fuseline, or {BY_HAND}")
    return outermost[0], recipe


def _our_models(base: type[nn.Module] = ConceptModel) -> Iterator[type]:
    if base.__module__.startswith(f"{__package__}."):
        yield base
        for subclass in base.__subclasses__():
            yield from _our_models(subclass)


def _set_dtypes(module: nn.Module, usual: str, others: Mapping[str, str]) -> None:
    """One by one, as `to` would round what was kept wider, such as a normalisation layer among half precision."""
    for name, tensor in floating_tensors(module):
        if str(tensor.dtype) != (dtype := others.get(name, usual)):
            tensor.data = tensor.data.to(DTYPES[dtype])


class _Builder:
    def __init__(self, given: Mapping[str, nn.Module], classes: Iterable[type], numbers: int) -> None:
        self._given, self._numbers, self._left = given, numbers, numbers
        known: list[type] = [*LAYERS, *VARIABLES, *_our_models(), *classes]
        self._classes = {kind.__name__: kind for kind in known}
        self._made: dict[tuple[Any, ...], nn.Module] = {}
        self.places: dict[str, None] = {}
        """The names under which a module could be given."""

    def network(self, recipe: Recipe) -> Network:
        nodes = [self._build(node, ()) for node in recipe["nodes"]]
        potentials = [self._build(each, (f"potential {n}",)) for n, each in enumerate(recipe["potentials"])]
        network = Network(nodes, potentials=potentials)
        _set_dtypes(network, recipe["dtype"], recipe["dtypes"])
        return network

    def model(self, recipe: Recipe) -> nn.Module:
        made, kind = recipe["model"], self._class(recipe["model"]["class"])
        arguments = [self._build(each, (name,)) for name, each in zip(made["names"], made["arguments"], strict=True)]
        options = {name: self._build(each, (name,)) for name, each in made["options"].items()}
        if kind in _our_models():
            with torch.device("meta"):
                self._require_room(sum(p.numel() for p in kind(*arguments, **options).parameters() if p.is_meta))
        model: Any = kind(*arguments, **options)
        for name, number in made["numbers"].items():
            if is_setting(vars(model).get(name)) and is_setting(number):
                setattr(model, name, number)
        self._replace_conditionals(model.network)
        _set_dtypes(model, recipe["dtype"], made["dtypes"])
        given = {*self._given, *([FEATURES] if "backbone" in self._given else [])}
        for saved, own in zip(recipe["nodes"], model.network.recipe()["nodes"], strict=True):
            if saved != own and (name := own["node"]["name"]) not in given:
                raise RecordError(f"it was saved with another conditional for {name!r}; give that in modules=")
        return model  # type: ignore[no-any-return]

    def _replace_conditionals(self, network: Network) -> None:
        """By those that the user had put in the place of the model's own."""
        self.places |= dict.fromkeys(network.names)
        for name in self._given.keys() & network.variables.keys():
            network.node(network.plates[name].layer if name in network.plates else name).conditional = self._given[name]

    def _build(self, recipe: Any, place: tuple[Any, ...]) -> Any:
        match recipe:
            case list():
                return [self._build(each, (*place, number)) for number, each in enumerate(recipe)]
            case {"mapping": entries}:
                return {key: self._build(each, (*place, key)) for key, each in entries.items()}
            case {"variable": kind, **fields}:
                return self._class(kind)(**{str(name): self._build(each, place) for name, each in fields.items()})
            case {"node": variable, "parents": parents, "conditional": conditional}:
                return Node(self._build(variable, place), parents, self._build(conditional, (variable["name"],)))
            case {"potential": scope, "module": module}:
                return Potential(scope, self._module(module, (*place, "module"), is_whole=True))
            case {"potential": scope, "shape": shape, "dtype": dtype}:
                return Potential(scope, self._ones(shape, dtype))
            case dict():
                return self._module(recipe, place, is_whole=len(place) == 1)
        return recipe

    def _module(self, recipe: Recipe, place: tuple[Any, ...], is_whole: bool) -> nn.Module:
        """`is_whole` if it is all that stands under the name that its place starts with."""
        self.places[place[0]] = None
        self._made[place] = self._given[place[0]] if is_whole and place[0] in self._given else self._new(recipe, place)
        return self._made[place]

    def _new(self, recipe: Recipe, place: tuple[Any, ...]) -> nn.Module:
        match recipe:
            case {"same": first} if tuple(first) in self._made:
                return self._made[tuple(first)]
            case {"table": shape, "dtype": dtype}:
                return Table(self._ones(shape, dtype) / shape[-1])
            case {"constant": size, "dtype": dtype}:
                self._require_room(size)
                return Constant(size).to(DTYPES[dtype])
            case {"sequence": layers}:
                return nn.Sequential(OrderedDict((key, self._build(each, (*place, key))) for key, each in layers))
            case {"layer": "Linear", "arguments": [inputs, outputs], "bias": bias, "dtype": dtype}:
                self._require_room(inputs * outputs)
                return nn.Linear(inputs, outputs, bias, dtype=DTYPES[dtype])
            case {"layer": name, "arguments": arguments} if self._class(name) in LAYERS.keys() - {nn.Linear}:
                return self._class(name)(*arguments)  # type: ignore[no-any-return]
        way = "backbone=" if place[0] == "backbone" else f"modules={{{place[0]!r}: ...}}"
        what = f"a {recipe['custom']}" if "custom" in recipe else "a part of another module"
        raise RecordError(f"{place[0]!r} holds {what}, which a record cannot describe; give it as {way}")

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            raise RecordError(f"it needs your class {name!r}; give it in classes=")
        return self._classes[name]

    def _ones(self, shape: list[int], dtype: str) -> Tensor:
        self._require_room(math.prod(shape))
        return torch.ones(shape, dtype=DTYPES[dtype])

    def _require_room(self, numbers: int) -> None:
        """So that a few bytes of a damaged description cannot ask for all of the memory."""
        self._left -= max(0, numbers)
        if self._left < 0:
            raise RecordError(f"its description has more weights than the {self._numbers} numbers in it; it is damaged")
