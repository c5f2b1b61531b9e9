"""Random operators. Each rank draws from its own generator, so copies must be made to agree afterwards."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fuseline import torch_internals
from fuseline.distributed.collectives import from_first, ranks_along
from fuseline.distributed.pieces import piece_as, settled, without_terms, wrap


def _draw(operator: Any, like: DTensor, *arguments: Any, **keywords: Any) -> Any:
    mesh, sbp = like.device_mesh, without_terms(settled(like.placements))
    in_place = operator.overloadpacket.__name__.endswith("_")
    if in_place and sbp != like.placements:
        raise RuntimeError(f"{operator.overloadpacket} cannot fill a partial sum; convert it with to_global first")
    copies = ranks_along(mesh, [axis for axis, each in enumerate(sbp) if each.is_replicate()])
    piece, *others = torch_internals.tree_map_only(DTensor, lambda t: piece_as(t, sbp), (like, *arguments))

    def agreed(drawn: Tensor) -> Tensor:
        return from_first(drawn, copies) if copies else drawn

    drawn = operator(piece, *others, **keywords)
    if in_place:
        piece.copy_(agreed(drawn))
        return like
    return torch_internals.tree_map_only(Tensor, lambda each: wrap(agreed(each), like.shape, mesh, sbp), drawn)


_NAMES = ("native_dropout", "bernoulli", "rand_like", "randn_like", "randint_like", "normal_", "uniform_")
RULES: dict[str, Any] = dict.fromkeys(
    [*(f"aten.{name}.default" for name in _NAMES), "aten.bernoulli_.float", "aten.randint_like.low_dtype"], _draw
)
