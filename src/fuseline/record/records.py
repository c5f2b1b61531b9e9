"""Records and their items.

A record holds live tensors. Its item has the same fields, with the tensors on the CPU at a chosen precision.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from fuseline.record.errors import RecordError, listed
from fuseline.record.formats import PathLike
from fuseline.record.precision import Precision, Role, check_precision, check_range, restore, store, stored_dtype

Item = TypeVar("Item")


class Record(Generic[Item]):
    """A dataclass of tensors, plain values and other records."""

    item_type: ClassVar[type]
    roles: ClassVar[Mapping[str, Role]] = {}

    def role(self, field: str) -> Role:
        return self.roles.get(field, Role.EXACT)

    def into_item(self, precision: Precision, *, share: bool = False) -> Item:
        """Returns a copy on the CPU at `precision`. With `share`, tensors that need no change are not copied.

        Raises:
            RecordError: if a value would overflow.
        """
        check_precision(precision)

        def convert(field: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return store(value, stored_dtype(field, value, self.role(field), precision), copy=not share)
            return value.into_item(precision, share=share) if isinstance(value, Record) else value

        item: Item = _rebuilt(self, self.item_type, convert)
        return item

    @classmethod
    def from_item(cls, item: Item, device: torch.device | str = "cpu", *, share: bool = False) -> Self:
        """Returns a copy on `device`, with half-precision tensors widened to PyTorch's default dtype.

        With `share`, the record holds the item's own tensors, neither moved nor widened.
        """
        if not isinstance(item, cls.item_type):
            raise TypeError(f"{cls.__name__}.from_item takes a {cls.item_type.__name__}, not {type(item).__name__}")

        def convert(field: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return value if share else restore(value, device)
            return _RECORD_TYPES[type(value)].from_item(value, device, share=share) if is_dataclass(value) else value

        record: Self = _rebuilt(item, cls, convert)
        return record

    def clone(self) -> Self:
        """Returns a copy that shares no memory with this record."""

        def convert(field: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.detach().clone()
            return value.clone() if isinstance(value, Record) else value

        record: Self = _rebuilt(self, type(self), convert)
        return record


class StoredItem:
    """An item that can be a file of its own."""

    def save(self, path: PathLike, *, version: str | None = None) -> None:
        """Writes it with its tensors' dtypes: for Burn if the ending is one of Burn's, and else in our format.

        Args:
            path: the file to write.
            version: the release of Burn to write for. By default, the last that reads the format.
        """
        # Files are made of records, so their modules cannot be imported before this one is complete.
        from fuseline.record.items import save_item

        save_item(self, Path(path), version)

    @classmethod
    def load(cls, path: PathLike, *, version: str | None = None) -> Self:
        """Reads a file that holds one such item, from `save` or from Burn.

        Args:
            path: the file to read.
            version: the release of Burn whose layout it has, if it claims another.

        Raises:
            RecordError: if the file is damaged or holds something else.
        """
        from fuseline.record.items import load_item

        return load_item(cls, Path(path), version)


def record_of(item: Any) -> Record[Any]:
    """The record that shares an item's tensors."""
    return next(record for record in _RECORDS if isinstance(item, record.item_type)).from_item(item, share=True)


def _rebuilt(source: Any, target: type, convert: Callable[[str, Any], Any]) -> Any:
    return target(**{field.name: convert(field.name, getattr(source, field.name)) for field in fields(source)})


def leaves(holder: Any) -> Iterator[tuple[Any, str, Any]]:
    """The innermost record or item, the field and the value, for all that is in a record or an item."""
    for field in fields(holder):
        value = getattr(holder, field.name)
        yield from leaves(value) if is_dataclass(value) else [(holder, field.name, value)]


@dataclass(eq=False)
class TensorItem:
    tensor: Tensor
    kind: Role


@dataclass(eq=False)
class TensorRecord(Record[TensorItem]):
    """Any tensor that no other record describes."""

    item_type = TensorItem

    tensor: Tensor
    kind: Role

    def role(self, field: str) -> Role:
        return self.kind


@dataclass(eq=False)
class _BatchNormFields:
    gamma: Tensor | None
    beta: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float | None
    epsilon: float
    num_batches_tracked: Tensor | None = None


@dataclass(eq=False)
class BatchNormRecordItem(_BatchNormFields, StoredItem):
    """A `BatchNormRecord` as it is stored."""


@dataclass(eq=False)
class BatchNormRecord(_BatchNormFields, Record[BatchNormRecordItem]):
    """The state of a batch norm, fused or PyTorch's. What the layer does not have is None.

    Attributes:
        gamma: the layer's `weight`.
        beta: its `bias`.
        running_mean: stored as a statistic, like `running_var`.
        momentum: None for a cumulative average.
        epsilon: its `eps`.
        num_batches_tracked: always stored exactly.
    """

    item_type = BatchNormRecordItem
    roles: ClassVar = {
        "gamma": Role.WEIGHT,
        "beta": Role.WEIGHT,
        "running_mean": Role.STATISTIC,
        "running_var": Role.STATISTIC,
    }

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """Returns a record that shares the layer's tensors, as its `state_dict` does."""
        if not is_batch_norm(module):
            raise TypeError(f"a {type(module).__name__} is not a batch norm; record.save takes any module")
        return cls.from_state(module.state_dict(), module)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], module: Any) -> Self:
        """Returns a record of the tensors in a layer's `state_dict`, with the layer's momentum and epsilon."""
        tensors = {field: state.get(key) for field, key in BATCH_NORM_KEYS.items()}
        momentum = None if module.momentum is None else float(module.momentum)
        return cls(momentum=momentum, epsilon=float(module.eps), **tensors)

    def to_state(self) -> dict[str, Tensor]:
        """Returns the tensors under the keys of the layer's `state_dict`."""
        return {key: tensor for field, key in BATCH_NORM_KEYS.items() if (tensor := getattr(self, field)) is not None}

    def load_into(self, module: nn.Module) -> None:
        """Gives the layer this state, with the momentum and epsilon.

        Raises:
            RecordError: if the layer has other tensors or shapes. It is then left as it was.
        """
        live, state = self.from_module(module).to_state(), self.to_state()
        if "num_batches_tracked" in live:
            state.setdefault("num_batches_tracked", live["num_batches_tracked"])
        ours, theirs = ([f"{key} {list(tensor.shape)}" for key, tensor in side.items()] for side in (state, live))
        if ours != theirs:
            raise RecordError(f"the record has {listed(ours)} and the layer {listed(theirs)}; build one that matches")
        for key, tensor in state.items():
            check_range(key, tensor, live[key].dtype, "keep the layer in float32")
        module.load_state_dict(state)
        self.configure(module)

    def configure(self, module: Any) -> None:
        """Gives the layer this momentum and epsilon alone."""
        module.momentum, module.eps = self.momentum, self.epsilon


BATCH_NORM_KEYS = {
    "gamma": "weight",
    "beta": "bias",
    "running_mean": "running_mean",
    "running_var": "running_var",
    "num_batches_tracked": "num_batches_tracked",
}


def is_batch_norm(module: nn.Module) -> bool:
    """Goes by attributes, because the fused layers are not subclasses of PyTorch's."""
    if not all(hasattr(module, name) for name in ("running_mean", "running_var", "momentum", "eps")):
        return False
    # Settings that are tensors belong to the state dict, and must not be replaced by numbers.
    return not any(isinstance(getattr(module, name), Tensor) for name in ("momentum", "eps"))


@dataclass(eq=False)
class _MomentumFields:
    time: int
    moment_1: Tensor
    moment_2: Tensor
    max_moment_2: Tensor | None = None


@dataclass(eq=False)
class AdaptiveMomentumStateItem(_MomentumFields, StoredItem):
    """An `AdaptiveMomentumState` as it is stored."""


@dataclass(eq=False)
class AdaptiveMomentumState(_MomentumFields, Record[AdaptiveMomentumStateItem]):
    """Adam's moving averages for one parameter, without bias correction.

    Attributes:
        time: the number of steps taken.
        moment_1: the average of the gradient.
        moment_2: the average of its square.
        max_moment_2: the largest `moment_2` so far with AMSGrad, and else None.
    """

    item_type = AdaptiveMomentumStateItem
    roles: ClassVar = dict.fromkeys(("moment_1", "moment_2", "max_moment_2"), Role.MOMENT)


ADAM_KEYS = {"moment_1": "exp_avg", "moment_2": "exp_avg_sq", "max_moment_2": "max_exp_avg_sq"}


@dataclass(eq=False)
class AdamStateItem(StoredItem):
    """An `AdamState` as it is stored."""

    momentum: AdaptiveMomentumStateItem


@dataclass(eq=False)
class AdamState(Record[AdamStateItem]):
    """What Adam or AdamW keeps for one parameter."""

    item_type = AdamStateItem

    momentum: AdaptiveMomentumState

    @classmethod
    def from_torch(cls, state: Mapping[str, Any]) -> Self:
        """Returns a record that shares the tensors of `optimizer.state[parameter]`."""
        if not is_adam_state(state):
            raise RecordError(
                f"a state with {listed(map(str, state)) or 'nothing in it'} is not Adam's; "
                "take it from an Adam or AdamW that has made a step"
            )
        moments = {field: state[key] for field, key in ADAM_KEYS.items() if key in state}
        return cls(AdaptiveMomentumState(int(state["step"]), **moments))

    def to_torch(self) -> dict[str, Tensor]:
        """Returns a value for `optimizer.state[parameter]` that shares this record's tensors."""
        moments = {key: getattr(self.momentum, field) for field, key in ADAM_KEYS.items()}
        # PyTorch counts in a float, which must be wide enough for the count.
        wide = torch.get_default_dtype() is torch.float64 or self.momentum.time > 2**24
        step = torch.tensor(float(self.momentum.time), dtype=torch.float64 if wide else torch.float32, device="cpu")
        return {"step": step} | {key: moment for key, moment in moments.items() if moment is not None}


def is_adam_state(state: Mapping[str, Any]) -> bool:
    """Optimizers that count in a Python number, or keep anything else beside the moments, do not qualify."""
    if set(state) - {"max_exp_avg_sq"} != {"step", "exp_avg", "exp_avg_sq"}:
        return False
    if not all(isinstance(value, Tensor) and value.layout is torch.strided for value in state.values()):
        return False
    step = state["step"]
    return bool(step.dim() == 0 and step.is_floating_point() and float(step).is_integer() and float(step) >= 0)


_RECORDS: tuple[type[Record[Any]], ...] = (TensorRecord, BatchNormRecord, AdaptiveMomentumState, AdamState)
_RECORD_TYPES = {record.item_type: record for record in _RECORDS}
