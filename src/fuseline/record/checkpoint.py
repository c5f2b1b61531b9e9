"""Everything that one file holds, in PyTorch's terms. All formats are read into this and written from it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fuseline.record.precision import Role
from fuseline.record.records import AdamState, BatchNormRecord, TensorRecord, is_adam_state

UNNAMED = ""
"""The kind of an optimizer or a scheduler from a file of PyTorch's, which does not name it."""
RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass
class ModelState:
    entries: dict[str, Any]
    """By `state_dict` key: a `TensorRecord` or a module's extra state. By module path: a `BatchNormRecord`."""
    versions: dict[str, Any] = field(default_factory=dict)
    """By module path, what tells a module which of its past layouts the entries have."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, entry in self.entries.items():
            if isinstance(entry, BatchNormRecord):
                state |= {join(key, name): tensor for name, tensor in entry.to_state().items()}
            else:
                state[key] = plain(entry)
        return state


@dataclass
class OptimizerState:
    kind: str
    groups: list[dict[str, Any]]
    """The hyperparameters, with the parameters' names under `params`."""
    states: dict[str, Any]
    """By parameter name: an `AdamState`, or a dictionary with `TensorRecord`s for tensors."""
    dtypes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By parameter name and key, the live dtype of a state that did not have its parameter's."""

    def state_of(self, name: str) -> dict[str, Any]:
        state = self.states[name]
        return state.to_torch() if isinstance(state, AdamState) else {key: plain(v) for key, v in state.items()}


@dataclass
class SchedulerState:
    kind: str
    state: dict[str, Any]


@dataclass
class Checkpoint:
    model: ModelState | None = None
    optimizer: OptimizerState | None = None
    scheduler: SchedulerState | None = None
    rng: dict[str, Any] | None = None
    extra: Any = None


def join(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def plain(entry: Any) -> Any:
    return entry.tensor if isinstance(entry, TensorRecord) else entry


def role_by_name(key: str) -> Role:
    """For files that do not say which tensors are parameters."""
    return Role.STATISTIC if key.endswith(RUNNING_STATISTICS) else Role.WEIGHT


def model_from_tensors(tensors: Mapping[str, Tensor]) -> ModelState:
    return ModelState({key: TensorRecord(tensor, role_by_name(key)) for key, tensor in tensors.items()})


def state_record(state: Mapping[str, Any], shape: Collection[int]) -> AdamState | dict[str, Any]:
    """One parameter's state. Only tensors of its shape are moments: the rest are counters and small factors."""
    if is_adam_state(state) and all(value.shape == shape for key, value in state.items() if key != "step"):
        return AdamState.from_torch(state)
    return {
        key: TensorRecord(value, Role.MOMENT)
        if isinstance(value, Tensor) and value.dim() and value.shape == shape and key != "step"
        else value
        for key, value in state.items()
    }
