"""The messages with halos that are under way, for which a kernel waits only when it comes to need them.

One transfer is finished before the next starts, and before a compiled pass returns.
"""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.opaque import opaque

EARLY_SUM_BYTES = 256 << 10
"""Gradients from this size on are summed while backward runs. A smaller one is not worth a collective of its own."""
_TAG = 0x4A10
"""Keeps halos apart from the program's own messages."""


class _Transfer:
    def __init__(self, requests: Sequence[Any], messages: Sequence[Tensor]) -> None:
        self._requests, self._messages, self._lock = list(requests), messages, threading.Lock()
        self.signal = torch.tensor([ctypes.cast(_wait_in_kernel, ctypes.c_void_p).value], device="cpu")
        self.error: BaseException | None = None

    def wait(self) -> None:
        """No error can pass through a kernel. It goes on with whatever the halos hold, and `finish` raises."""
        with self._lock:
            try:
                while self._requests and not self.error:
                    self._requests.pop().wait()
            except BaseException as error:
                self.error = error
            ctypes.c_int64.from_address(self.signal.data_ptr()).value = 0


_under_way: list[_Transfer] = []


@ctypes.CFUNCTYPE(None)  # type: ignore[untyped-decorator]
def _wait_in_kernel() -> None:
    for transfer in _under_way:
        transfer.wait()


def _halos(like: Tensor, shape: list[int], lengths: list[int]) -> list[Tensor]:
    return [like.new_empty([n if size < 0 else size for size in (shape[0], *shape[2:], shape[1])]) for n in lengths]


def _results(
    like: Tensor, _messages: Any, _targets: Any, shape: list[int], lengths: list[int], *_: Any
) -> list[Tensor]:
    return [torch.empty(1, dtype=torch.int64, device="cpu"), *_halos(like, shape, lengths)]


@opaque(_results)
def exchange(
    like: Tensor,
    messages: list[Tensor],
    targets: list[int],
    shape: list[int],
    lengths: list[int],
    sources: list[int],
    group: str,
    wait: bool,
) -> list[Tensor]:
    """The signal of `ir.kernels.Span`, and what the sources send. Each has its length in place of the shape's -1.

    Messages have their channels last, as our kernels do, whether or not a rank runs those. Only our own compiler calls
    it without `wait`: another would reuse a message's memory at once.
    """
    finish()
    ranks, halos = torch_internals.group_named(group), _halos(like, shape, lengths)
    operations = [
        distributed.P2POp(operation, tensor, group=ranks, group_peer=peer, tag=_TAG)
        for operation, tensors, peers in ((distributed.irecv, halos, sources), (distributed.isend, messages, targets))
        for tensor, peer in zip(tensors, peers, strict=True)
        if tensor.numel()
    ]
    transfer = _Transfer(distributed.batch_isend_irecv(operations) if operations else (), messages + halos)
    _under_way.append(transfer)
    if wait:
        finish()
    return [transfer.signal, *halos]


def finish() -> None:
    while _under_way:
        _under_way[0].wait()
        if error := _under_way.pop(0).error:
            raise error
