"""Saving and loading global tensors. The file holds them whole, so it does not depend on the number of ranks."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor, distributed

from fuseline.distributed import placement, sbp, to_global, to_local, world
from fuseline.distributed.shares import own_box, shares_of
from fuseline.frontends.pytorch import torch_internals
from fuseline.record.checkpoint import Checkpoint
from fuseline.record.container import Container
from fuseline.record.errors import RecordError, warn


def write_on_first_rank(checkpoint: Checkpoint, write: Callable[[Checkpoint], None]) -> None:
    """All ranks return once the file is complete, or all raise."""
    gathered = _gathered(checkpoint)
    if checkpoint.rng is not None:
        first, *others = world.from_every_rank(checkpoint.rng)
        gathered.rng = first | {"other_ranks": others}
    with _together():
        if distributed.get_rank() == 0:
            write(gathered)


def _gathered(value: Any) -> Any:
    if torch_internals.is_global(value):
        return to_local(to_global(value.detach(), placement(value.device.type, [0]), sbp.broadcast))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _gathered(getattr(value, field.name)) for field in fields(value)})
    if type(value) in (list, tuple):
        return type(value)(map(_gathered, value))
    return {key: _gathered(member) for key, member in value.items()} if type(value) in (dict, OrderedDict) else value


@contextmanager
def _together() -> Iterator[None]:
    """If the block fails on one rank, it fails on all."""
    try:
        yield
    except Exception as error:
        world.from_every_rank(str(error) or repr(error))
        raise
    for rank, failure in enumerate(world.from_every_rank("")):
        if failure:
            raise RecordError(f"on rank {rank}, {failure}")


def open_on_all_ranks(read: Callable[[], tuple[Checkpoint, Container | None]]) -> tuple[Checkpoint, Container | None]:
    """Once they have the same file, all ranks find the same faults in it, so loading needs no more talk."""
    with _together():
        checkpoint, container = read()
    # Our own files have their checksums in the metadata.
    metadata = sorted(container.metadata.items()) if container else []
    first, *others = world.from_every_rank(hashlib.sha256(repr(metadata).encode()).digest())
    if strays := [rank for rank, other in enumerate(others, 1) if other != first]:
        raise RecordError(f"ranks 0 and {strays[0]} see different files there; use a folder that all hosts share")
    if checkpoint.rng is not None:
        states = [checkpoint.rng, *checkpoint.rng.get("other_ranks", ())]
        if distributed.get_rank() >= len(states) > 1:
            warn(f"it has {len(states)} ranks' random states, so this rank repeats another's draws; seed it anew")
        checkpoint.rng = states[distributed.get_rank() % len(states)]
    return checkpoint, container


def fill_own_piece(target: Any, whole: Tensor) -> None:
    """Every rank has the whole, so nothing is sent."""
    shares = shares_of(target.shape, placement.of(target).ranks, target.placements)
    if (box := own_box(shares)) is not None:
        piece = torch_internals.piece_of(target)
        # Of the terms of a sum, the first takes the value.
        first = next(share for share in shares if share.box == box)
        if distributed.get_rank() in first.ranks:
            piece.copy_(whole[tuple(slice(indices.start, indices.stop) for indices in box)])
        else:
            piece.zero_()
