"""Matches an optimizer's saved state to its parameters by name."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fuseline.record.checkpoint import UNNAMED, OptimizerState, join
from fuseline.record.mismatches import Mismatches
from fuseline.record.names import Names, Rename, kind_of, parameter_names, parameters_of, renamed
from fuseline.record.precision import Role
from fuseline.record.records import AdamState, TensorRecord
from fuseline.record.structure import detached
from fuseline.record.transaction import Transaction

_SAME_STATE = {"Adam", "AdamW"}
# The state that an optimizer's step reads if a hyperparameter is set.
_NEEDED = {
    "Adam": {"amsgrad": "max_exp_avg_sq"},
    "AdamW": {"amsgrad": "max_exp_avg_sq"},
    "RMSprop": {"centered": "grad_avg", "momentum": "momentum_buffer"},
}
# The first of these hyperparameters that an optimizer has tells which of PyTorch's it is.
_MARKS = {
    "amsgrad": "Adam",
    "ns_steps": "Muon",
    "nesterov": "SGD",
    "centered": "RMSprop",
    "lr_decay": "Adagrad",
    "rho": "Adadelta",
    "momentum_decay": "NAdam",
    "lambd": "ASGD",
    "etas": "Rprop",
    "history_size": "LBFGS",
    "beta2_decay": "Adafactor",
}


def restore_optimizer(
    saved: OptimizerState,
    optimizer: Optimizer,
    names: Names | None,
    rename: Rename,
    ordered: bool,
    changes: Transaction,
    found: Mismatches,
) -> None:
    """With `ordered`, groups must also be in the file's order, by which a scheduler knows them."""
    aliases, kind = parameter_names(optimizer, names), kind_of(optimizer)
    has_hyperparameters = any(len(group) > 1 for group in saved.groups)
    theirs, ours = (
        _apparent_kinds(saved.groups, optimizer.param_groups) if saved.kind == UNNAMED else (saved.kind, kind)
    )
    if ours != theirs and (has_hyperparameters or {ours, theirs} != _SAME_STATE):
        found.add("of another kind", [f"the optimizer (the file has {theirs}, you gave {kind})"])
        return
    group_of = {name: number for number, group in enumerate(saved.groups) for name in group["params"]}
    matches = iter(_match([member for group in aliases for member in group], list(group_of), rename, found))

    states, groups, count = {}, [], 0
    for number, live in enumerate(optimizer.param_groups):
        members = [(parameter, next(matches)) for parameter in live["params"]]
        sources = {group_of[name] for _, name in members if name is not None}
        if not members and number < len(saved.groups):
            sources = {number}
        group = dict(live)
        if len(sources) > 1 or (ordered and sources - {number}):
            found.add("grouped otherwise", [f"parameter group {number} (in the file, group {sorted(sources)})"])
        elif sources:
            group |= detached(saved.groups[sources.pop()])
        groups.append(group | {"params": list(range(count, count + len(members)))})
        needed = [key for setting, key in _NEEDED.get(kind, {}).items() if group.get(setting)]
        for parameter, name in members:
            state = optimizer.state.get(parameter)
            if name in saved.states and name is not None and _fits(saved, name, parameter, needed, found):
                state = _prepared(saved, name, parameter, state or {}, changes)
            elif name is not None and name not in saved.states:
                state = None
            if state:
                states[count] = state
            count += 1

    changes.guard_attributes(optimizer)
    own_dtypes = _of_own_dtype(states, optimizer)
    with changes:
        optimizer.load_state_dict({"state": states, "param_groups": groups})
    for parameter, key, tensor in own_dtypes:
        optimizer.state[parameter][key] = tensor


def _apparent_kinds(saved: list[dict[str, Any]], live: list[dict[str, Any]]) -> tuple[str, str]:
    """Both sides by their hyperparameters, so that any optimizer matches its own state dict."""
    sides = [groups[0] if groups else {} for groups in (saved, live)]
    # Before PyTorch 2.6, nothing in a state dict told AdamW from Adam.
    tells_decay = all("decoupled_weight_decay" in group for group in sides)

    def kind(group: dict[str, Any]) -> str:
        marked = next((_MARKS[key] for key in _MARKS if key in group), "another")
        return "AdamW" if marked == "Adam" and tells_decay and group["decoupled_weight_decay"] is True else marked

    return kind(sides[0]), kind(sides[1])


def _match(aliases: list[list[str]], saved: list[str], rename: Rename, found: Mismatches) -> list[str | None]:
    """The saved name for each parameter. If either side knew no model, there is only their order to go by."""
    nameless = any(all(name.startswith("#") for name in side) for side in (saved, [names[0] for names in aliases]))
    if nameless and len(saved) == len(aliases):
        return list(saved)
    by_new_name = renamed({name: name for name in saved if not name.startswith("#")}, rename)
    by_new_name |= {name: name for name in saved if name.startswith("#")}
    matches = [next((by_new_name[name] for name in names if name in by_new_name), None) for names in aliases]
    pairs = zip(aliases, matches, strict=True)
    found.add("missing from the optimizer's record", (names[0] for names, match in pairs if match is None))
    matched = set(matches)
    found.add("unexpected in the optimizer's record", (new for new, old in by_new_name.items() if old not in matched))
    return matches


def _fits(saved: OptimizerState, name: str, parameter: Tensor, needed: list[str], found: Mismatches) -> bool:
    record, state = saved.states[name], saved.state_of(name)
    if isinstance(record, AdamState):
        moments = [key for key in state if key != "step"]
    else:
        moments = [key for key, v in record.items() if isinstance(v, TensorRecord) and v.kind is Role.MOMENT]
    misshapen = [
        f"{join(name, key)} (the file has {list(state[key].shape)}, the parameter {list(parameter.shape)})"
        for key in moments
        if state[key].shape != parameter.shape
    ]
    missing = [join(name, key) for key in needed if key not in state]
    found.add("misshapen in the optimizer's record", misshapen)
    found.add("missing from the optimizer's record", missing)
    return not misshapen and not missing


def _prepared(
    saved: OptimizerState, name: str, parameter: Tensor, live: dict[str, Any], changes: Transaction
) -> dict[str, Any]:
    """The state, with the tensors of the parameter's shape still to be filled. It reuses those that it has."""
    state = {}
    for key, value in saved.state_of(name).items():
        if not isinstance(value, Tensor) or key == "step":
            state[key] = detached(value)
            continue
        dtype, target = saved.dtypes.get(name, {}).get(key, parameter.dtype), live.get(key)
        if value.shape != parameter.shape:
            # Factors are global if their parameter is, and single numbers never are.
            like = parameter if value.dim() else torch.empty((), device=parameter.device)
            target = like.new_empty(value.shape, dtype=dtype)
        elif isinstance(target, Tensor) and _layout(target) == _layout(parameter) and target.dtype == dtype:
            changes.guard_tensors([target])
        else:
            # Fused optimizers take the moments' strides to be the parameter's.
            target = torch.empty_like(parameter, dtype=dtype)
        changes.hold(join("optimizer", name, key), target, value)
        state[key] = target
    return state


def _layout(tensor: Tensor) -> object:
    return tensor.layout is torch.strided and (tensor.shape, tensor.stride(), tensor.device)


def _of_own_dtype(states: dict[int, dict[str, Any]], optimizer: Optimizer) -> list[tuple[Tensor, str, Tensor]]:
    """`load_state_dict` casts all state to its parameter's dtype, which would round a wider one."""
    return [
        (parameter, key, value)
        for number, parameter in enumerate(parameters_of(optimizer))
        for key, value in states.get(number, {}).items()
        if isinstance(value, Tensor) and key != "step" and value.dtype != parameter.dtype
    ]
