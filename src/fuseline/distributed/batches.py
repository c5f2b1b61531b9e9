"""How the samples of one operator's operands are spread over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuseline.distributed import collectives
from fuseline.distributed.pieces import Sbp, piece_as, wrap
from fuseline.distributed.sbp import broadcast, partial_sum, split


@dataclass(frozen=True)
class Batch:
    mesh: DeviceMesh
    sbp: Sbp
    size: int

    @classmethod
    def of(cls, *tensors: Any) -> "Batch":
        """From the operands whose first axis is the batch."""
        return cls(tensors[0].device_mesh, cls.sbp_for(tensors), tensors[0].shape[0])

    @staticmethod
    def sbp_for(tensors: Sequence[DTensor]) -> Sbp:
        """What is not broadcast becomes a split of the batch, the one other layout that keeps each sample whole."""
        axes = zip(*(tensor.placements for tensor in tensors), strict=True)
        return tuple(broadcast if all(each.is_replicate() for each in axis) else split(0) for axis in axes)

    @staticmethod
    def sbp_of_sums(sbp: Sbp) -> Sbp:
        return tuple(broadcast if each.is_replicate() else partial_sum for each in sbp)

    @property
    def everywhere(self) -> Sbp:
        return (broadcast,) * len(self.sbp)

    @property
    def ranks(self) -> str:
        """Those that hold different samples than this one, as the collectives name them."""
        return collectives.ranks_along(self.mesh, [axis for axis, each in enumerate(self.sbp) if each.is_shard()])

    def own_samples(self, tensor: Any) -> Any:
        return None if tensor is None else piece_as(tensor, self.sbp)

    def all_of(self, tensor: Any) -> Any:
        return None if tensor is None else piece_as(tensor, self.everywhere)

    def from_samples(self, piece: Tensor | None) -> Any:
        return None if piece is None else wrap(piece, (self.size, *piece.shape[1:]), self.mesh, self.sbp)

    def from_copy(self, piece: Tensor | None) -> Any:
        return None if piece is None else wrap(piece, piece.shape, self.mesh, self.everywhere)

    def from_term(self, piece: Tensor | None) -> Any:
        """A sum over this rank's samples."""
        return None if piece is None else wrap(piece, piece.shape, self.mesh, self.sbp_of_sums(self.sbp))
