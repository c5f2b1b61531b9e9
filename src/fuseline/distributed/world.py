"""The process group, and how its ranks come to the same conclusion."""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from fuseline.distributed.lone_store import lone_store
from fuseline.settings import read_settings

Item = TypeVar("Item")

on_start: list[Callable[[], None]] = []
"""What global tensors need of the process, and a mere import must not do to it. Each `start` calls them."""


def timeout() -> timedelta:
    return timedelta(seconds=read_settings().timeout)


def start() -> None:
    """Joins the ranks that `torchrun` started, or makes a world of one. A group that the user started is kept."""
    for prepare in on_start:
        prepare()
    if distributed.is_initialized():
        return
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    if has_nccl:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    store: Any = getattr(distributed, "HashStore", lone_store)()
    rank, size = 0, 1
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        store, rank, size = next(rendezvous("env://", timeout=timeout()))
        store = distributed.PrefixStore(_name_of_this_start(store, rank, size), store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    with making_groups():
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout())
    atexit.register(_stop)


@contextmanager
def making_groups() -> Iterator[None]:
    """Threads that start within it never preempt another when they wake.

    Gloo's would preempt the sender that holds their lock, and spin for a whole time slice. With all cores of a Zen 3 in
    use, that took a small collective from 0.9 ms to 3.4.
    """
    with ExitStack() as undo:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _name_of_this_start(store: Any, rank: int, size: int) -> str:
    """`torchrun` keeps its store over a restart, so new ranks would find the addresses of dead ones in it.

    Hosts may count restarts differently. So rank 0 draws a name, and answers each rank's latest greeting with it.
    """
    name: str = uuid.uuid4().hex
    if rank:
        store.set(f"fuseline/greeting/{rank}", name)
        name = str(store.get(f"fuseline/answer/{name}"), "ascii")
        store.set(f"fuseline/{name}/{rank}", "here")
        return name
    deadline = time.monotonic() + timeout().total_seconds()
    for other in range(1, size):
        while not store.check([f"fuseline/{name}/{other}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} has not started within {timeout()}; FUSELINE_TIMEOUT sets that limit")
            store.set(f"fuseline/answer/{store.get(f'fuseline/greeting/{other}').decode()}", name)
            time.sleep(0.01)
    return name


def _stop() -> None:
    # Gloo's threads abort the process if they outlive the interpreter.
    if distributed.is_initialized():
        distributed.destroy_process_group()


def from_every_rank(item: Item) -> list[Item]:
    """All ranks get the same list, so whatever they conclude from it, errors included, they conclude together."""
    items: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(items, item)
    return items
