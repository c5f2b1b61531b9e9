"""Loading that happens wholly or not at all, with no second copy of the state.

Modules load through their own `load_state_dict`, hooks and all, but the copies that it asks for are held back until
everything has been accepted. Only a tensor that a hook looks at is filled early, and its old values are kept.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuseline.frontends.pytorch import torch_internals
from fuseline.record.container import Container
from fuseline.record.errors import RecordError
from fuseline.record.precision import check_range

_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "is_meta", "is_cuda", "is_sparse", "requires_grad", "grad")
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "is_floating_point", "is_complex")),
    Tensor.__len__,
    Tensor.__hash__,
    torch.is_floating_point,
    torch.empty_like,
}
_MAY_RETURN_ITSELF = {Tensor.to, Tensor.cpu}


def fill(target: Tensor, stored: Tensor, source: Container | None = None) -> None:
    """Every stored value reaches a live tensor through here. `source` is the file that `stored` is mapped from."""
    if source and source.read_into(target, stored):
        return
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if torch_internals.is_global(target) and not torch_internals.is_global(stored):
            from fuseline.record import ranks

            ranks.fill_own_piece(target, stored)
        else:
            target.copy_(stored)
    if source:
        source.release()


class Transaction(TorchFunctionMode):
    """As a context, it holds back the copies from `stored` tensors. `commit` makes them."""

    def __init__(self, source: Container | None) -> None:
        super().__init__()
        self.undo = ExitStack()
        self._source = source
        self._stored: dict[int, tuple[str, Tensor]] = {}
        self._guarded: dict[int, list[Tensor]] = {}
        self._held: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._used: set[int] = set()
        self._pristine: set[int] = set()
        self._problems: list[RecordError] = []

    def expect(self, stored: Mapping[str, Any], may_repeat: bool = False) -> None:
        """If loading may be repeated, undoing it also undoes what hooks have done to `stored`."""
        self._stored |= {id(tensor): (name, tensor) for name, tensor in stored.items() if isinstance(tensor, Tensor)}
        self._pristine = {key for key, (_, tensor) in self._stored.items() if may_repeat and not _is_expanded(tensor)}

    def guard_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._guarded.setdefault(_memory(tensor), []).append(tensor)

    def guard_attributes(self, instance: object) -> None:
        """Keeps the attributes of an object, and the members of those that are dictionaries or lists."""
        attributes = getattr(instance, "__dict__", {})
        for holder in (attributes, *attributes.values()):
            if isinstance(holder, dict):
                self.undo.callback(_reset_dictionary, holder, dict(holder))
            elif isinstance(holder, list):
                self.undo.callback(holder.__setitem__, slice(None), list(holder))

    def hold(self, name: str, target: Tensor, stored: Tensor) -> None:
        check_range(name, stored, target.dtype, "load it into a model of a wider dtype")
        if _is_expanded(target):
            raise RecordError(f"the model's {name} is expanded, so it cannot be written to; make it contiguous")
        copies = self._held.setdefault(_memory(target), [])
        for other, values in copies:
            if other is target and values is not stored and not _same(values, stored):
                raise RecordError(f"{name} is tied to a tensor for which the file has other values; drop one by rename")
        copies.append((target, stored))
        if self._source and target.dtype != stored.dtype:
            self._source.release()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is Tensor.copy_ and len(arguments) > 1 and id(arguments[1]) in self._stored:
            target, stored = arguments[:2]
            if _memory(target) in self._guarded and target.shape == stored.shape and _memory(stored) not in self._used:
                # PyTorch would bury an error in its own message.
                try:
                    self.hold(self._stored[id(stored)][0], target, stored)
                except RecordError as error:
                    self._problems.append(error)
                return target
        if function in _MAY_RETURN_ITSELF and function(*arguments, **keywords) is arguments[0]:
            return arguments[0]
        if function not in _READS_NO_VALUES:
            for tensor in _tensors_in([arguments, keywords]):
                self._bring_up_to_date(_memory(tensor))
                if id(tensor) in self._stored:
                    # Going back to the file would undo whatever the hook does to it.
                    self._source = None
                if id(tensor) in self._pristine:
                    self._pristine.remove(id(tensor))
                    self.undo.callback(_reset_tensor, tensor, tensor.detach(), tensor.detach().clone())
        return function(*arguments, **keywords)

    def check(self) -> None:
        if self._problems:
            raise self._problems[0]

    def commit(self) -> None:
        self.check()
        self.undo.pop_all()
        copies = [copy for copies in self._held.values() for copy in copies][::-1]
        try:
            self._make(copies)
        except KeyboardInterrupt:
            # There is no way back from here, and a whole new state is better than half of one.
            self._make(copies)
            raise

    def _make(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        while copies:
            fill(*copies[-1], self._source)
            copies.pop()

    def _bring_up_to_date(self, memory: int) -> None:
        self._used.add(memory)
        copies = self._held.pop(memory, [])
        for tensor in self._guarded.pop(memory, []):
            self.undo.callback(_reset_tensor, tensor, tensor.detach(), tensor.detach().clone())
        for target, stored in copies:
            fill(target, stored)


@contextmanager
def transaction(source: Container | None) -> Iterator[Transaction]:
    """Commits at the end of the block, or undoes everything if the block raises."""
    changes = Transaction(source)
    with changes.undo:
        yield changes
        changes.commit()


def _reset_dictionary(dictionary: dict[Any, Any], members: dict[Any, Any]) -> None:
    dictionary.clear()
    for key, member in members.items():
        dictionary[key] = member


def _reset_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    # A hook may have resized the tensor, or given it other memory.
    fill(memory, values)
    tensor.data = memory


def _memory(tensor: Tensor) -> int:
    """Equal for all views of the same memory."""
    with suppress(NotImplementedError, RuntimeError, ValueError):
        return tensor.untyped_storage().data_ptr() or id(tensor)
    return id(tensor)


def _is_expanded(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or not tensor.numel():
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(member)
