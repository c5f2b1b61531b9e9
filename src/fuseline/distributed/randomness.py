"""Random operators. Each rank draws from its own generator, so copies must be made to agree afterwards."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fuseline.distributed.collectives import from_first, ranks_along
from fuseline.distributed.pieces import piece_as, settled, without_terms, wrap
from fuseline.distributed.sbp import broadcast
from fuseline.frontends.pytorch import torch_internals


def _draw(operator: Any, like: DTensor, *arguments: Any, **keywords: Any) -> Any:
    mesh, sbp = like.device_mesh, without_terms(settled(like.placements))
    in_place = operator.overloadpacket.__name__.endswith("_")
    if in_place and sbp != like.placements:
        raise RuntimeError(f"{operator.overloadpacket} cannot fill a partial sum; convert it with to_global first")
    copies = ranks_along(mesh, [axis for axis, each in enumerate(sbp) if each.is_replicate()])
    piece = piece_as(like, sbp)
    others = torch_internals.tree_map_only(DTensor, lambda t: piece_as(t.expand(like.shape), sbp), arguments)

    def agreed(drawn: Tensor) -> Tensor:
        return from_first(drawn, copies) if copies else drawn

    drawn = operator(piece, *others, **keywords)
    if in_place:
        piece.copy_(agreed(drawn))
        return like
    return torch_internals.tree_map_only(Tensor, lambda each: wrap(agreed(each), like.shape, mesh, sbp), drawn)


def _choose(operator: Any, weights: DTensor, *arguments: Any, **keywords: Any) -> Any:
    mesh = weights.device_mesh
    everywhere, copies = (broadcast,) * mesh.ndim, ranks_along(mesh, range(mesh.ndim))
    chosen = from_first(operator(piece_as(weights, everywhere), *arguments, **keywords), copies)
    return wrap(chosen, chosen.shape, mesh, everywhere)


def _refuse(operator: Any, *_: Any, **__: Any) -> Any:
    raise NotImplementedError(f"{operator.overloadpacket} has no rule for global tensors; apply it after to_local")


_EACH_NUMBER = (
    *("native_dropout", "bernoulli", "bernoulli_", "rand_like", "randn_like", "randint_like", "random_", "poisson"),
    *("normal_", "uniform_", "exponential_", "cauchy_", "geometric_", "log_normal_", "binomial", "_standard_gamma"),
)
_BY_FAMILY: dict[str, Any] = dict.fromkeys(_EACH_NUMBER, _draw) | {"multinomial": _choose}
_BY_FAMILY |= dict.fromkeys(("normal", "rrelu_with_noise", "rrelu_with_noise_", "_sample_dirichlet"), _refuse)
RULES = {
    name: _BY_FAMILY[family]
    for name in torch_internals.operator_names()
    if name.startswith("aten.") and (family := name.split(".")[1]) in _BY_FAMILY and not name.endswith("out")
}
