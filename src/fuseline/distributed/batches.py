"""How the samples of one operator's operands, and perhaps their planes, are spread over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuseline.distributed import collectives
from fuseline.distributed.cuts import Cut
from fuseline.distributed.gradients import summed_early
from fuseline.distributed.pieces import Sbp, piece_as, wrap
from fuseline.distributed.sbp import broadcast, partial_sum, split


@dataclass(frozen=True)
class Batch:
    mesh: DeviceMesh
    sbp: Sbp
    shape: Sequence[int]
    """Both are those of the first operand with the most axes."""
    cut: Cut | None = None

    @classmethod
    def of(cls, *tensors: Any, first_cut_axis: int = 2) -> "Batch":
        """From the operands whose first axis is the batch."""
        shape, cut, sbp = (
            max(tensors, key=Tensor.dim).shape,
            Cut.of(tensors, first_cut_axis),
            list(cls.sbp_for(tensors)),
        )
        if cut:
            sbp[cut.along] = split(len(shape) + cut.axis)
        return cls(tensors[0].device_mesh, tuple(sbp), shape, cut)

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
    def uncut(self) -> "Batch":
        """For what is the same on all ranks that share a sample."""
        sbp = tuple(broadcast if self.cut and along == self.cut.along else each for along, each in enumerate(self.sbp))
        return replace(self, sbp=sbp, cut=None)

    @property
    def ranks(self) -> str:
        """Those that hold different samples than this one, as the collectives name them."""
        return collectives.ranks_along(self.mesh, [axis for axis, each in enumerate(self.sbp) if each.is_shard()])

    def own_samples(self, tensor: Any) -> Any:
        return None if tensor is None else piece_as(tensor, self._sbp_with(tensor.dim()))

    def _sbp_with(self, axes: int) -> Sbp:
        cut = self.cut
        return tuple(
            split(axes + cut.axis) if cut and along == cut.along else each for along, each in enumerate(self.sbp)
        )

    def all_of(self, tensor: Any) -> Any:
        return None if tensor is None else piece_as(tensor, self.everywhere)

    def from_samples(self, piece: Tensor | None, planes: int | None = None) -> Any:
        """`planes` is the whole's length along the cut, if it is not the operands'."""
        if piece is None:
            return None
        shape = [self.shape[0], *piece.shape[1:]]
        if self.cut:
            shape[self.cut.axis] = self.shape[self.cut.axis] if planes is None else planes
        return wrap(piece, shape, self.mesh, self._sbp_with(piece.dim()))

    def from_copy(self, piece: Tensor | None) -> Any:
        return None if piece is None else wrap(piece, piece.shape, self.mesh, self.everywhere)

    def from_term(self, piece: Tensor | None) -> Any:
        """A sum over this rank's samples."""
        return None if piece is None else wrap(piece, piece.shape, self.mesh, self.sbp_of_sums(self.sbp))

    def from_gradient(self, piece: Tensor | None, weights: Sequence[Tensor]) -> Any:
        """A term of the gradient of one of these, which all samples use."""
        return None if piece is None else summed_early(self.from_term(piece), weights)
