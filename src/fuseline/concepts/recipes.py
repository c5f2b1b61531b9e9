"""Describes how a network or a model was put together, in plain values that travel in its state dict."""

import copy
import dataclasses
import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Set
from itertools import chain
from types import MethodType
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from fuseline.concepts.conditionals import Constant, Table
from fuseline.concepts.nodes import Node, Potential
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Variable
from fuseline.frontends.pytorch.torch_internals import COMPILED, EXTRA_STATE

Recipe = dict[str, Any]
Initializer = TypeVar("Initializer", bound=Callable[..., None])

RECIPE, VERSION = "Recipe", 1
"""The kind of the last entry of a network's extra state, and the version of its layout."""

LAYERS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Linear: ("in_features", "out_features"),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Unflatten: ("dim", "unflattened_size"),
    nn.Dropout: ("p",),
    nn.LeakyReLU: ("negative_slope",),
    nn.GELU: ("approximate",),
    nn.Softmax: ("dim",),
    **dict.fromkeys((nn.Identity, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh), ()),
}
"""Those that are rebuilt, each with the attributes that are its arguments."""


class Describer:
    """A module that it meets again is described by where it first stood."""

    def __init__(self) -> None:
        self._places: dict[nn.Module, list[Any]] = {}

    def __call__(self, value: Any, place: list[Any]) -> Any:
        """`place` leads to the value, and starts with the name under which a user can give it instead."""
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bool | None):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, Variable):
            return _variable(value)
        if isinstance(value, Node):
            conditional = self(value.conditional, [value.variable.name])
            return {"node": _variable(value.variable), "parents": list(value.parents), "conditional": conditional}
        if isinstance(value, nn.Module):
            if self._places.setdefault(value, place) != place:
                return {"same": self._places[value]}
            return self._module(getattr(value, COMPILED, value), place)
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"mapping": {key: self(each, [*place, key]) for key, each in value.items()}}
        if isinstance(value, list | tuple | KeysView):
            return [self(each, [*place, number]) for number, each in enumerate(value)]
        return {"custom": type(value).__name__}

    def _module(self, module: Any, place: list[Any]) -> Recipe:
        kind = type(module)
        if kind is Table:
            return {"table": list(module.logits.shape), "dtype": str(module.logits.dtype)}
        if kind is Constant:
            return {"constant": len(module.bias), "dtype": str(module.bias.dtype)}
        if kind is Potential:
            if module.module is not None:
                return {"potential": list(module.scope), "module": self(module.module, [*place, "module"])}
            return {
                "potential": list(module.scope),
                "shape": list(module.logits.shape),
                "dtype": str(module.logits.dtype),
            }
        if kind is nn.Sequential:
            # `named_children` would leave out a layer that stands twice.
            named = [
                (key, each) for key, each in module.named_modules(remove_duplicate=False) if key and "." not in key
            ]
            return {"sequence": [[key, self(each, [*place, key])] for key, each in named]}
        if kind not in LAYERS:
            return {"custom": kind.__name__}
        recipe = {"layer": kind.__name__, "arguments": [self(getattr(module, name), place) for name in LAYERS[kind]]}
        return recipe | (
            {"bias": module.bias is not None, "dtype": str(module.weight.dtype)} if kind is nn.Linear else {}
        )


def _variable(variable: Variable) -> Recipe:
    if isinstance(variable, Plate):
        return {"variable": "Plate", "name": variable.name, "members": list(map(_variable, variable.members))}
    fields = {field.name: getattr(variable, field.name) for field in dataclasses.fields(variable) if field.init}
    return {"variable": type(variable).__name__} | {name: Describer()(value, []) for name, value in fields.items()}


def floating_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Under each name that they have, which compiling does not change."""
    for name, tensor in chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    ):
        if tensor.is_floating_point():
            yield name.replace(f"{COMPILED}.", ""), tensor


def other_dtypes(module: nn.Module, usual: str) -> dict[str, str]:
    """A record may round its tensors, so they do not tell which parts were kept wider than the rest."""
    return {name: str(tensor.dtype) for name, tensor in floating_tensors(module) if str(tensor.dtype) != usual}


def network_recipe(network: nn.Module, nodes: Iterable[Node], potentials: Iterable[Potential], dtype: object) -> Recipe:
    describe = Describer()
    return {
        "kind": RECIPE,
        "version": VERSION,
        "dtype": str(dtype),
        "dtypes": other_dtypes(network, str(dtype)),
        "nodes": [describe(node, []) for node in nodes],
        "potentials": [describe(each, [f"potential {number}"]) for number, each in enumerate(potentials)],
    }


def remembering_arguments(initializer: Initializer) -> Initializer:
    """For the `__init__` of a model with a `network`, whose extra state will then also tell how the model was made."""
    return cast(Initializer, _Remembering(initializer))


class _Remembering:
    """Wraps only the outermost call.

    Lightning's `save_hyperparameters` walks from one `__init__` to its caller, and would stop at a wrapper between.
    """

    def __init__(self, initializer: Callable[..., None]) -> None:
        self._plain, self._wrapped = initializer, _wrap(initializer)

    def __get__(self, model: object, owner: type | None = None) -> Callable[..., None]:
        if model is None:
            return self._plain
        return MethodType(self._plain if "_arguments" in vars(model) else self._wrapped, model)


def _wrap(initializer: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(initializer)

    @functools.wraps(initializer)
    def initialize(model: nn.Module, /, *arguments: Any, **options: Any) -> None:
        # A user's own class gets its arguments untouched.
        if initializer.__module__.startswith(f"{__package__}."):
            arguments, options = tuple(map(_lasting, arguments)), {name: _lasting(v) for name, v in options.items()}
        vars(model)["_arguments"] = None
        initializer(model, *arguments, **options)
        model.register_state_dict_post_hook(_add_arguments)
        describe = Describer()
        names = list(signature.parameters)[1 : 1 + len(arguments)]
        names += names[-1:] * (len(arguments) - len(names))
        vars(model)["_arguments"] = (
            [describe(each, [name]) for name, each in zip(names, arguments, strict=True)],
            {name: describe(each, [name]) for name, each in options.items()},
            names,
        )

    return initialize


def _lasting(argument: Any) -> Any:
    """As a list, if it is an iterator, an array of names or the like."""
    is_plain = isinstance(argument, str | list | tuple | Mapping | Set | nn.Module | Tensor)
    return argument if is_plain or not isinstance(argument, Iterable) else list(argument)


def is_setting(value: object) -> bool:
    """A number of Python's or NumPy's."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool | enum.Enum)


def _add_arguments(model: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    arguments, options, names = vars(model)["_arguments"]
    # These may have been changed since, as by a schedule.
    settings = {
        name: Describer()(value, []) for name, value in vars(model).items() if is_setting(value) and name[0] != "_"
    }
    recipe = {"class": type(model).__name__, "names": names, "arguments": arguments, "options": options}
    # A subclass may have compiled its network, or left the extra state out.
    for key in state.keys() & {f"{prefix}network.{wrapper}{EXTRA_STATE}" for wrapper in ("", f"{COMPILED}.")}:
        whole = state[key][-1]
        whole["model"] = copy.deepcopy(recipe) | {"numbers": settings, "dtypes": other_dtypes(model, whole["dtype"])}
