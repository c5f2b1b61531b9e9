"""Takes the records of live objects. They share the objects' tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fuseline.frontends.pytorch.torch_internals import EXTRA_STATE, VERSIONS
from fuseline.record.checkpoint import ModelState, OptimizerState, SchedulerState, join, state_record
from fuseline.record.errors import RecordError
from fuseline.record.names import Names, kind_of, parameter_names, parameters_of
from fuseline.record.precision import Role
from fuseline.record.records import BATCH_NORM_KEYS, BatchNormRecord, TensorRecord, is_batch_norm


def capture_model(model: nn.Module) -> ModelState:
    names = Names(model)
    for name, parameter in names.parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise RecordError(f"{name} has no values yet; run the model once before saving it")
    live = model.state_dict()
    state = {names.stored(key): value for key, value in live.items()}
    entries: dict[str, Any] = {}
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        module = names.modules.get(path)
        if module is not None and name in BATCH_NORM_KEYS.values() and is_batch_norm(module):
            if path not in entries:
                own = {name: state[join(path, name)] for name in BATCH_NORM_KEYS.values() if join(path, name) in state}
                entries[path] = BatchNormRecord.from_state(own, module)
        elif isinstance(value, Tensor) and name != EXTRA_STATE:
            entries[key] = TensorRecord(value, Role.WEIGHT if key in names.parameters else Role.STATISTIC)
        else:
            entries[key] = value
    return ModelState(entries, {names.stored(path): version for path, version in getattr(live, VERSIONS, {}).items()})


def capture_optimizer(optimizer: Optimizer, model: nn.Module | None) -> OptimizerState:
    groups = parameter_names(optimizer, None if model is None else Names(model))
    names = [[aliases[0] for aliases in group] for group in groups]
    live = optimizer.state_dict()
    numbers = [number for group in live["param_groups"] for number in group["params"]]
    if strays := set(live["state"]) - set(numbers):
        raise RecordError(
            f"the optimizer keeps state under {sorted(map(str, strays))}, which are not its parameters; "
            "save its state_dict() in extra instead"
        )
    captured = OptimizerState(kind_of(optimizer), [], {})
    for group, members in zip(live["param_groups"], names, strict=True):
        captured.groups.append({key: v for key, v in group.items() if key != "param_names"} | {"params": members})
    flat = (name for group in names for name in group)
    for number, name, parameter in zip(numbers, flat, parameters_of(optimizer), strict=True):
        if state := live["state"].get(number):
            captured.states[name] = state_record(state, parameter.shape)
            if dtypes := _own_dtypes(state, parameter):
                captured.dtypes[name] = dtypes
    return captured


def _own_dtypes(state: dict[str, Any], parameter: Tensor) -> dict[str, torch.dtype]:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    return {key: tensor.dtype for key, tensor in tensors.items() if tensor.dtype != parameter.dtype}


def capture_scheduler(scheduler: Any) -> SchedulerState:
    if not hasattr(scheduler, "state_dict") or not hasattr(scheduler, "load_state_dict"):
        raise TypeError(f"the scheduler is a {type(scheduler).__name__}; give an object with a state_dict method")
    return SchedulerState(kind_of(scheduler), scheduler.state_dict())
