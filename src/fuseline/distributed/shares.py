"""Who holds which part of a global tensor, and the one way in which parts move between ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor, distributed
from torch.distributed.tensor import Placement, Shard

Box = tuple[range, ...]
"""The indices along each axis of the whole tensor."""


@dataclass(frozen=True)
class Share:
    """A global tensor is the sum of its shares, each of which is zero outside its box."""

    box: Box
    ranks: tuple[int, ...]
    """Those that hold a copy of it."""


def shares_of(shape: Sequence[int], ranks: Sequence[object], sbp: Sequence[Placement]) -> list[Share]:
    grid = numpy.array(ranks)
    holders: dict[tuple[object, Box], list[int]] = defaultdict(list)
    for place, rank in numpy.ndenumerate(grid):
        box = [range(size) for size in shape]
        for index, pieces, each in zip(place, grid.shape, sbp, strict=True):
            if isinstance(each, Shard):
                length = -(-len(box[each.dim]) // pieces)
                box[each.dim] = box[each.dim][index * length : (index + 1) * length]
        identity = tuple(index for index, each in zip(place, sbp, strict=True) if not each.is_replicate())
        holders[identity, tuple(box)].append(int(rank))
    return [Share(box, tuple(copies)) for (_, box), copies in holders.items()]


def own_box(shares: Sequence[Share]) -> Box | None:
    return next((share.box for share in shares if distributed.get_rank() in share.ranks), None)


def transfer(piece: Tensor, sources: Sequence[Share], targets: Sequence[Share], result: Tensor) -> None:
    """Fills `result`, this rank's share of the targets, from the ranks' pieces of the sources.

    Every rank derives the same messages from the two lists. Terms are added in the order of the sources, so all
    copies of a share get the same bits.
    """
    me, device = distributed.get_rank(), result.device
    messages, arrivals = [], []
    for tag, source in enumerate(sources):
        for target in _receivers(source, targets):
            common = tuple(
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(source.box, target.box, strict=True)
            )
            for index, receiver in enumerate(target.ranks if all(common) else ()):
                sender = receiver if receiver in source.ranks else source.ranks[index % len(source.ranks)]
                if me == sender:
                    part = piece[_within(source.box, common)].to(device)
                elif me == receiver:
                    part = result.new_empty([len(indices) for indices in common])
                if me == sender != receiver:
                    messages.append(distributed.P2POp(distributed.isend, _plain(part), receiver, tag=tag))
                if me == receiver != sender:
                    messages.append(distributed.P2POp(distributed.irecv, part, sender, tag=tag))
                if me == receiver:
                    arrivals.append((_within(target.box, common), part))
    for request in distributed.batch_isend_irecv(messages) if messages else ():
        request.wait()
    result.zero_()
    filled = []
    for place, part in arrivals:
        (Tensor.add_ if place in filled else Tensor.copy_)(result[place], part)
        filled.append(place)


def _receivers(source: Share, targets: Sequence[Share]) -> list[Share]:
    """Of several terms with one box, only one may take a source: the one that already has it, or else the first."""
    terms = defaultdict(list)
    for target in targets:
        terms[target.box].append(target)
    return [max(rivals, key=lambda term: len({*term.ranks} & {*source.ranks})) for rivals in terms.values()]


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


def _plain(part: Tensor) -> Tensor:
    """A message is a tensor's memory, as it lies there."""
    return torch.resolve_neg(torch.resolve_conj(part)).contiguous()
