"""Puts a checkpoint into live objects, or leaves them all as they were."""

import copy
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from fuseline.frontends.pytorch.torch_internals import EXTRA_STATE, VERSIONS
from fuseline.record.capture import capture_scheduler
from fuseline.record.checkpoint import UNNAMED, Checkpoint, ModelState, SchedulerState, join
from fuseline.record.container import Container
from fuseline.record.errors import RecordError, brief, listed
from fuseline.record.mismatches import Mismatches
from fuseline.record.names import Names, Rename, renamed, renamer
from fuseline.record.optimizers import restore_optimizer
from fuseline.record.randomness import generator_states, set_generator_states
from fuseline.record.records import BatchNormRecord, is_batch_norm
from fuseline.record.structure import detached
from fuseline.record.ties import covered
from fuseline.record.transaction import Transaction, transaction

_PASSING_KEYS = ("verbose", "default_min_lr", "mode_worse")
"""What schedulers have in only some of PyTorch's versions."""


@dataclass(frozen=True)
class Targets:
    model: nn.Module | None = None
    optimizer: Optimizer | None = None
    scheduler: Any = None
    rng: bool = False


@dataclass
class _Misshapen(Exception):
    """Shapes are compared only after `load_state_dict` has failed, as hooks may resize tensors to fit."""

    entries: dict[str, str] = field(default_factory=dict)


def restore(
    checkpoint: Checkpoint,
    targets: Targets,
    strict: bool,
    rename: Rename = None,
    source: Container | None = None,
) -> None:
    """`source` is the file that the checkpoint's tensors are mapped from, if any."""
    for section in ("model", "optimizer", "scheduler"):
        if getattr(targets, section) is not None and getattr(checkpoint, section) is None:
            raise RecordError(f"it holds no {section}; leave out {section}=")
    if targets.rng and checkpoint.rng is None:
        raise RecordError("it holds no random state; leave out rng=True")

    def attempt(misshapen: dict[str, str]) -> None:
        found = Mismatches()
        found.add("misshapen", misshapen.values())
        with transaction(source) as changes:
            if targets.model is not None and checkpoint.model:
                _restore_model(checkpoint.model, targets.model, rename, set(misshapen), changes, found)
            if targets.scheduler is not None and checkpoint.scheduler:
                _restore_scheduler(checkpoint.scheduler, targets.scheduler, changes, found)
            if targets.optimizer is not None and checkpoint.optimizer:
                names = None if targets.model is None else Names(targets.model)
                ordered = targets.scheduler is not None
                restore_optimizer(checkpoint.optimizer, targets.optimizer, names, rename, ordered, changes, found)
            if targets.rng and checkpoint.rng is not None:
                changes.undo.callback(set_generator_states, generator_states())
                set_generator_states(checkpoint.rng)
            found.report(strict)

    try:
        return attempt({})
    except _Misshapen as misshapen:
        entries = misshapen.entries
    return attempt(entries)


def _restore_model(
    saved: ModelState, model: nn.Module, rename: Rename, skip: set[str], changes: Transaction, found: Mismatches
) -> None:
    names = Names(model)
    live = model.state_dict(keep_vars=True)
    for key, value in live.items():
        if isinstance(value, Tensor) and value.is_meta:
            raise RecordError(f"the model's {key} is on the meta device; call model.to_empty(device=...) first")
    _guard(model, live, changes)
    entries = {key: value for key, value in renamed(saved.state_dict(), rename).items() if key not in skip}
    for key, value in entries.items():
        # A module may keep its extra state, which must then outlive the file.
        if not isinstance(value, Tensor) or key.rpartition(".")[2] == EXTRA_STATE:
            entries[key] = detached(value)
    state = OrderedDict((names.live(key), value) for key, value in entries.items())
    versions = {names.live(path): version for path, version in _by_module(saved.versions, rename).items()}
    setattr(state, VERSIONS, copy.deepcopy({**getattr(live, VERSIONS, {}), **versions}))
    changes.expect(entries, may_repeat=bool(_misshapen(state, live, names)))
    try:
        with changes:
            missing, unexpected = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        if not skip and (misshapen := _misshapen(state, live, names)):
            raise _Misshapen(misshapen) from error
        raise
    changes.check()
    # Some writers keep only one name of a tied tensor, which fills it under all.
    tied = covered({key: live.get(key) for key in missing}, (live.get(key) for key in state))
    unfilled = (key for key in missing if key not in tied)
    found.add("missing", (key for key in map(names.stored, unfilled) if key not in skip))
    found.add("unexpected", map(names.stored, unexpected))
    norms = {path: entry for path, entry in saved.entries.items() if isinstance(entry, BatchNormRecord)}
    for path, norm in _by_module(norms, rename).items():
        if path in names.modules and is_batch_norm(names.modules[path]) and join(path, "running_var") not in skip:
            norm.configure(names.modules[path])


def _misshapen(state: dict[str, Any], live: dict[str, Any], names: Names) -> dict[str, str]:
    pairs = ((names.stored(key), state[key], ours) for key, ours in live.items() if key in state)
    return {
        key: f"{key} (the file has {_shape(value)}, the model {_shape(ours)})"
        for key, value, ours in pairs
        if isinstance(ours, Tensor) and not nn.parameter.is_lazy(ours) and not key.endswith(EXTRA_STATE)
        if _shape(value) != _shape(ours)
    }


def _shape(value: Any) -> object:
    return list(value.shape) if isinstance(value, Tensor) else brief(value)


def _by_module(entries: dict[str, Any], rename: Rename) -> dict[str, Any]:
    """Renames modules' paths. A function is written for the keys of tensors, so it is shown one."""
    new_name = renamer(rename)
    keys = ((new_name(join(path, "weight")), entry) for path, entry in entries.items())
    return {key.rpartition(".")[0]: entry for key, entry in keys if key is not None}


def _guard(model: nn.Module, live: dict[str, Any], changes: Transaction) -> None:
    changes.guard_tensors(t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t))
    for path, module in model.named_modules():
        changes.guard_attributes(module)
        if join(path, EXTRA_STATE) in live:
            changes.undo.callback(_reset_extra_state, module, copy.deepcopy(live[join(path, EXTRA_STATE)]))


def _reset_extra_state(module: nn.Module, state: Any) -> None:
    # The error that started the undoing is the one to show.
    with suppress(Exception):
        module.set_extra_state(state)


def _restore_scheduler(saved: SchedulerState, scheduler: Any, changes: Transaction, found: Mismatches) -> None:
    live = capture_scheduler(scheduler)
    if saved.kind == UNNAMED and (differing := _differing_keys(saved.state, live.state, scheduler)):
        found.add("of another kind", [f"the scheduler (the file's and your {live.kind} differ in {listed(differing)})"])
        return
    if saved.kind not in (UNNAMED, live.kind):
        found.add("of another kind", [f"the scheduler (the file has {saved.kind}, you gave {live.kind})"])
        return
    changes.undo.callback(scheduler.load_state_dict, detached(live.state))
    changes.guard_attributes(scheduler)
    scheduler.load_state_dict(detached(saved.state))


def _differing_keys(saved: dict[str, Any], live: dict[str, Any], scheduler: Any) -> list[str]:
    """All that tells schedulers apart in a file that does not name them."""
    # Others' schedulers may gain attributes as they run.
    is_pytorchs = type(scheduler).__module__ == lr_scheduler.__name__
    keys = map(str, live.keys() ^ saved.keys() if is_pytorchs else live.keys() - saved.keys())
    return sorted(key for key in keys if not key.startswith("_") and key not in _PASSING_KEYS)
