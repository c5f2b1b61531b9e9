"""Finds the model, the optimizer and the scheduler in a file from `torch.save`, which has no fixed layout."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from fuseline.frontends.pytorch.torch_internals import COMPILED, EXTRA_STATE
from fuseline.record.checkpoint import (
    UNNAMED,
    Checkpoint,
    ModelState,
    OptimizerState,
    SchedulerState,
    join,
    role_by_name,
    state_record,
)
from fuseline.record.errors import RecordError, brief, listed, warn
from fuseline.record.records import TensorRecord
from fuseline.record.unpickling import Unread, read_values

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "network_weights")
"""Where training scripts put the weights in a dictionary that holds more."""
_SCHEDULER_KEYS = {"base_lrs", "_last_lr", "num_bad_epochs"}
"""Each of PyTorch's schedulers has one of them."""
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance")
"""State that has its parameter's shape. Factors and histories do not."""
_IF_TRUSTED = "If you trust it, load it with torch.load(weights_only=False) and save plain state dicts"

Place = tuple[Any, ...]
"""The keys that lead to a value."""


def read_entries(path: Path) -> dict[str, Any]:
    """Everything in the file by its dotted path."""
    content = _read(path)
    _warn_of_unread(content)
    return {_dotted(place): value for place, value in _find(_without_unread(content), _is_leaf)}


def read_pytorch(path: Path, wanted: Collection[str]) -> Checkpoint:
    """What is none of the three becomes `extra`. If that befalls a section that is `wanted`, the error says why."""
    content = _read(path)
    optimizers, schedulers = _nearest(content, _is_optimizer), _schedulers(content)
    entries = _model_entries(content, {*optimizers, *schedulers})
    if "model" in wanted:
        _require_readable("model", entries or {(key,): content.get(key) for key in _USUAL_KEYS})
    checkpoint, taken = Checkpoint(), set[Place]()
    if entries or not (optimizers or schedulers):
        checkpoint.model = _model_state(entries, content)
        taken |= {*entries}
    for section, found, state_of in (("optimizer", optimizers, _optimizer), ("scheduler", schedulers, _scheduler)):
        if section in wanted:
            # One that was pickled whole can be told only by the name that it is under.
            _require_readable(section, found or {(key,): content[key] for key in content if section in str(key)})
        if len(found) == 1 and not _unread_in(found) and (state := state_of(*found.values())):
            setattr(checkpoint, section, state)
            # What only its name marks as a scheduler may be a script's settings, which must not vanish.
            if section in wanted or section == "optimizer" or _is_scheduler(*found.values()):
                taken |= {*found}
        elif found and section in wanted:
            what = f"{len(found)} {section}s" if len(found) > 1 else f"an {section} with a layout of its own"
            raise RecordError(
                f"it holds {what}, under {listed(map(_dotted, found))}; leave out {section}=, and call "
                "load_state_dict with that part of what load returns"
            )
    _warn_of_unread(content)
    checkpoint.extra = _without_unread(_remainder(content, taken)) or None
    return checkpoint


def make_storable(checkpoint: Checkpoint) -> None:
    """Puts the nearest plain value in place of each that a pickle holds and our own files do not."""

    def plain(member: Any) -> Any:
        if isinstance(member, Namespace | SimpleNamespace):
            return _mapped(vars(member), plain)
        if isinstance(member, numpy.ndarray) and member.dtype.kind in "SU":
            return member.tolist()
        return str(member) if isinstance(member, torch.device | numpy.dtype | complex) else member

    checkpoint.extra = _mapped(checkpoint.extra, plain)
    for section in filter(None, (checkpoint.model, checkpoint.optimizer, checkpoint.scheduler)):
        vars(section).update(_mapped(vars(section), plain))


def _read(path: Path) -> dict[Any, Any]:
    content = read_values(path)
    if (unread := _unread_in({(): content})) and not any(_find(content, lambda value: isinstance(value, Tensor))):
        raise RecordError(f"it cannot be read as weights alone, as it holds only {listed(unread)}. {_IF_TRUSTED}")
    if not isinstance(content, dict):
        raise RecordError(f"it holds {brief(content)}; save a state_dict() instead")
    return content


def _model_entries(content: dict[Any, Any], others: set[Place]) -> dict[Place, Any]:
    """Tensors and modules' extra state: those under a usual key, or else all that belong to no other section."""
    top = _top(content)

    def walk(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
        if isinstance(value, Tensor) or _is_extra_state(place):
            yield place, value
        elif place not in others and isinstance(value, dict | list | tuple):
            for key, member in _members(value):
                yield from walk(member, (*place, key))

    return dict(walk(content[top[0]] if top else content, top))


def _top(content: dict[Any, Any]) -> Place:
    return next(((key,) for key in _USUAL_KEYS if isinstance(content.get(key), dict)), ())


def _model_state(entries: dict[Place, Any], content: dict[Any, Any]) -> ModelState:
    state, start = ModelState({}), len(_top(content))
    for place, value in entries.items():
        key = _dotted(place[start:]).replace(COMPILED + ".", "")
        state.entries[key] = (
            _without_unread(value) if _is_extra_state(place) else TensorRecord(value, role_by_name(key))
        )
    return state


def _is_extra_state(place: Place) -> bool:
    return _dotted(place[-1:]).rpartition(".")[2] == EXTRA_STATE


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("state"), dict) and "param_groups" in value


def _has_pytorchs_layout(saved: dict[str, Any]) -> bool:
    """Some optimizers keep more than groups and a state for each parameter, which would be lost."""
    groups = saved["param_groups"]
    if len(saved) > 2 or not isinstance(groups, list):
        return False
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups):
        return False
    numbers = [number for group in groups for number in group["params"]]
    if not all(isinstance(number, int | str) for number in numbers):
        return False
    return saved["state"].keys() <= {*numbers} and all(isinstance(state, dict) for state in saved["state"].values())


def _optimizer(saved: dict[str, Any]) -> OptimizerState | None:
    """Its parameters are known by their order alone, as they are to `load_state_dict`."""
    if not _has_pytorchs_layout(saved):
        return None
    numbers = dict.fromkeys(number for group in saved["param_groups"] for number in group["params"])
    names = {number: f"#{place}" for place, number in enumerate(numbers)}
    optimizer = OptimizerState(UNNAMED, [], {})
    for group in saved["param_groups"]:
        settings = {key: value for key, value in group.items() if key != "param_names"}
        optimizer.groups.append(settings | {"params": [names[number] for number in group["params"]]})
    for number, state in saved["state"].items():
        shapes = (state[key].shape for key in _MOMENTS if isinstance(state.get(key), Tensor))
        if state:
            optimizer.states[names[number]] = state_record(state, next(shapes, ()))
    return optimizer


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, dict) and bool(_SCHEDULER_KEYS & value.keys())


def _schedulers(content: dict[Any, Any]) -> dict[Place, Any]:
    """PyTorch's by their keys, and others by the name that they are under."""
    found = _nearest(content, _is_scheduler)
    for key in () if found else ("scheduler", "lr_scheduler", "scheduler_state_dict", "lr_schedulers"):
        found |= _find(content.get(key), lambda value: isinstance(value, dict), (key,))
    return found


def _scheduler(saved: dict[str, Any]) -> SchedulerState:
    return SchedulerState(UNNAMED, saved)


def _require_readable(section: str, parts: dict[Place, Any]) -> None:
    if unread := _unread_in(parts):
        raise RecordError(
            f"its {section} has objects that only running code could make: {listed(unread)}. {_IF_TRUSTED}"
        )


def _warn_of_unread(content: Any) -> None:
    if unread := _unread_in({(): content}):
        warn(f"these are left out, as only running code could make them: {listed(unread)}")


def _unread_in(parts: dict[Place, Any]) -> list[str]:
    found = (pair for place, part in parts.items() for pair in _find(part, lambda v: isinstance(v, Unread), place))
    return [f"{_dotted(place)} (a pickled {unread.name})".lstrip() for place, unread in found]


def _without_unread(value: Any) -> Any:
    def known(member: Any) -> Any:
        if isinstance(member, Namespace | SimpleNamespace):
            vars(namespace := type(member)()).update(_without_unread(vars(member)))
            return namespace
        return None if isinstance(member, Unread) else member

    return _mapped(value, known)


def _remainder(content: dict[Any, Any], taken: set[Place]) -> Any:
    """All else, less the containers that held nothing else."""
    above = {place[:end] for place in taken for end in range(len(place))} | {_top(content)}

    def rest(value: Any, place: Place) -> Any:
        kept = {}
        for key, member in _members(value):
            inner = (*place, key)
            if inner not in taken and (inner not in above or (member := rest(member, inner))):
                kept[key] = member
        return kept if isinstance(value, dict) else list(kept.values())

    return None if () in taken else rest(content, ())


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _mapped(member, function) for key, member in value.items()})
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_mapped(member, function) for member in value)
    return function(value)


def _find(value: Any, matches: Callable[[Any], bool], place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The outermost values that match."""
    if matches(value):
        yield place, value
        return
    for key, member in _members(value):
        yield from _find(member, matches, (*place, key))


def _nearest(content: Any, matches: Callable[[Any], bool]) -> dict[Place, Any]:
    """The matches nearest to the top. Deeper ones belong to something else, such as a callback."""
    found = dict(_find(content, matches))
    depth = min(map(len, found), default=0)
    return {place: value for place, value in found.items() if len(place) == depth}


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict | list | tuple | set | frozenset):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, dict | list | tuple | Namespace | SimpleNamespace)


def _dotted(place: Place) -> str:
    return join(*(key if isinstance(key, str | int) else brief(key) for key in place))
