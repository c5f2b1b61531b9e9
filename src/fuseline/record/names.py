"""The names under which a model's tensors are stored."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.torch_internals import COMPILED
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, listed

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Names:
    """Translates between a model's own keys and those in files, which do not show its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model is a {type(model).__name__}; give the torch.nn.Module itself")
        live = dict(model.named_modules(remove_duplicate=False))
        self._stored_paths = {"": ""}
        for path in list(live)[1:]:
            parent, _, name = path.rpartition(".")
            wrapped = name == COMPILED or (name == "module" and isinstance(live[parent], _PARALLEL))
            self._stored_paths[path] = join(self._stored_paths[parent], "" if wrapped else name)
        # A wrapper and what it wraps have one stored path, which goes to the inner one.
        self._live_paths = {stored: path for path, stored in self._stored_paths.items()}
        self.modules = {stored: live[path] for stored, path in self._live_paths.items()}
        self.parameters = {self.stored(k): p for k, p in model.named_parameters(remove_duplicate=False)}

    def stored(self, key: str) -> str:
        return _with_prefix_replaced(key, self._stored_paths) or ""

    def live(self, key: str) -> str:
        return _with_prefix_replaced(key, self._live_paths) or ""


def _with_prefix_replaced(key: str, prefixes: Mapping[str, str | None]) -> str | None:
    """The longest prefix that is made of whole names counts."""
    prefix = key
    while prefix and prefix not in prefixes:
        prefix = prefix.rpartition(".")[0]
    replacement = prefixes.get(prefix, prefix)
    return None if replacement is None else join(replacement, key[len(prefix) :].removeprefix("."))


def renamer(rename: Rename) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    prefixes = {old.rstrip("."): new and new.rstrip(".") for old, new in (rename or {}).items()}
    return lambda key: _with_prefix_replaced(key, prefixes)


def renamed(entries: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    new_name, old_names = renamer(rename), dict[str, str]()
    for old in entries:
        if (new := new_name(old)) is not None and old_names.setdefault(new, old) != old:
            raise RecordError(f"renaming turns both {listed([old_names[new], old])} into {new}; keep them apart")
    return {new: entries[old] for new, old in old_names.items()}


def parameter_names(optimizer: torch.optim.Optimizer, names: Names | None) -> list[list[list[str]]]:
    """For each parameter of each group, all of its names. Those outside the model are numbered, as in `#0`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}; give the torch.optim.Optimizer itself")
    known: dict[int, list[str]] = {}
    for name, parameter in names.parameters.items() if names else ():
        known.setdefault(id(parameter), []).append(name)
    outside = dict.fromkeys(id(p) for p in parameters_of(optimizer) if id(p) not in known)
    known |= {identity: [f"#{number}"] for number, identity in enumerate(outside)}
    return [[known[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def has_global_tensors(model: object, optimizer: object = None) -> bool:
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    tensors += parameters_of(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else ()
    return any(map(torch_internals.is_global, tensors))


def kind_of(instance: object) -> str:
    """The nearest of PyTorch's own classes, so that a subclass can be renamed, or else the class itself."""
    own = (c.__name__ for c in type(instance).__mro__ if c.__module__.startswith("torch.optim."))
    name = next(own, "Optimizer")
    return type(instance).__name__ if name in ("Optimizer", "LRScheduler", "_LRScheduler") else name
