"""A volume's planes over the ranks, and the windows of them that each rank needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fuseline.distributed import collectives
from fuseline.distributed.placements import is_member
from fuseline.frontends.pytorch.planes import extend
from fuseline.frontends.pytorch.transfers import exchange

spatial_meshes: set[DeviceMesh] = set()
"""Those that have had a model with `spatial=True`. None is taken out, as ranks free their models at different times."""
NOTHING = range(0)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


@dataclass(frozen=True)
class Cut:
    mesh: DeviceMesh
    along: int
    """The grid's axis."""
    axis: int
    """The tensors' axis, counted from the last as -1, so that labels without channels have the same."""

    @classmethod
    def of(cls, tensors: Sequence[DTensor], first_axis: int = 2) -> "Cut | None":
        """Of the first that has one, among the tensors with the most axes."""
        mesh, rank = tensors[0].device_mesh, max(tensor.dim() for tensor in tensors)
        if mesh not in spatial_meshes or not is_member(mesh) or rank < 3:
            return None
        sbps = (enumerate(tensor.placements) for tensor in tensors if tensor.dim() == rank)
        splits = ((along, each.dim) for sbp in sbps for along, each in sbp if isinstance(each, Shard))
        return next((cls(mesh, along, axis - rank) for along, axis in splits if axis >= first_axis), None)

    @property
    def me(self) -> int:
        return (self.mesh.get_coordinate() or ())[self.along]

    @property
    def ranks(self) -> str:
        return collectives.ranks_along(self.mesh, [self.along])

    def planes(self, length: int) -> list[range]:
        """Each rank's, as `torch.chunk` cuts them."""
        most = -(-length // (count := self.mesh.size(self.along)))
        return [range(min(rank * most, length), min((rank + 1) * most, length)) for rank in range(count)]

    def window(
        self,
        piece: Tensor,
        held: Sequence[range],
        wanted: Sequence[range],
        fill: float = 0,
        fetched: Sequence[range] | None = None,
    ) -> Tensor:
        """This rank's wanted planes, with `fill` beyond the volume. Of other ranks' it gets only the `fetched` ones."""
        if all(map(range.__eq__, held, wanted)):
            return piece
        own, axis = wanted[self.me], self.axis % piece.dim()
        signal, arrivals = self._exchange(piece, held, fetched or wanted)
        starts = [planes.start - own.start for planes in (held[self.me], *(planes for planes, _ in arrivals))]
        return extend([piece, *(halo for _, halo in arrivals)], signal, axis, starts, len(own), fill)

    def fold(self, terms: Tensor, covered: Sequence[range], wanted: Sequence[range]) -> Tensor:
        """The transpose of `window`: this rank's wanted planes, as the sum of all ranks' terms that cover them."""
        if all(map(range.__eq__, covered, wanted)):
            return terms
        own, axis = wanted[self.me], self.axis % terms.dim()
        signal, arrivals = self._exchange(terms, covered, wanted)
        total = extend([terms], signal, axis, [covered[self.me].start - own.start], len(own), 0.0)
        for planes, halo in arrivals:
            # Only a later part is waited for, so the first is put out of sight.
            total = total + extend([terms, halo], signal, axis, [len(own), planes.start - own.start], len(own), 0.0)
        return total

    def _exchange(
        self, piece: Tensor, held: Sequence[range], wanted: Sequence[range]
    ) -> tuple[Tensor | None, list[tuple[range, Tensor]]]:
        """The signal, and what is arriving. If no rank needs another's planes, there is neither."""
        ranks, me = range(len(held)), self.me
        if not any(overlap(held[source], wanted[target]) for source in ranks for target in ranks if source != target):
            return None, []
        others = [rank for rank in ranks if rank != me]
        sent = {rank: planes for rank in others if (planes := overlap(held[me], wanted[rank]))}
        received = {rank: planes for rank in others if (planes := overlap(held[rank], wanted[me]))}
        parts = (piece.narrow(self.axis, planes.start - held[me].start, len(planes)) for planes in sent.values())
        messages = [part.movedim(1, -1).clone(memory_format=torch.contiguous_format) for part in parts]
        like, lengths = torch.empty(0, dtype=piece.dtype, device=piece.device), list(map(len, received.values()))
        shape = [-1 if axis == self.axis % piece.dim() else size for axis, size in enumerate(piece.shape)]
        signal, *halos = exchange(like, messages, [*sent], shape, lengths, [*received], self.ranks, True)
        return signal, [(planes, halo.movedim(-1, 1)) for planes, halo in zip(received.values(), halos, strict=True)]
