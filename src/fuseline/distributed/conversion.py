"""`to_global` and `to_local`, for tensors, containers and modules alike."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement

from fuseline.distributed import modules, operators, placements, volumes
from fuseline.distributed.agreement import agree, normalized
from fuseline.distributed.pieces import Sbp, is_sbp, settled
from fuseline.distributed.sbp import split
from fuseline.distributed.tensors import global_to_global, global_to_local, local_to_global
from fuseline.frontends.pytorch import torch_internals
from fuseline.warning import warn

Item = TypeVar("Item")
SbpChoice = Placement | Sequence[Placement] | Callable[[Tensor], Placement | Sequence[Placement]]
Named = Sequence[tuple[str, Tensor]]


def to_global(
    item: Item,
    placement: placements.placement | None = None,
    sbp: SbpChoice | None = None,
    *,
    per_rank_statistics: bool | None = None,
    spatial: bool | None = None,
) -> Item:
    """Makes a tensor, a module, or the tensors and modules in nested containers global. Every rank must call it.

    A local tensor is taken as this rank's piece, of any length along a split axis; with `sbp.broadcast`, the first
    rank's counts. A global tensor keeps its value, and whichever of `placement` and `sbp` is left out. Both are
    differentiable. `sbp` is one for each axis of the placement, or a function from a tensor to that.

    A module is converted in place and gets new parameters, so build its optimizer afterwards. Its batch norms use
    the whole batch's statistics, unless `per_rank_statistics` is true. With `spatial=True`, an input that is split
    along a spatial axis stays split through the module and its loss. Both hold until a later call gives them anew.
    """
    if placement is not None and not isinstance(placement, placements.placement):
        raise TypeError(f'to_global: expected a placement, got {placement!r}; write placement("cpu", [0, 1])')

    if spatial and per_rank_statistics:
        raise ValueError("to_global: with spatial=True no rank has whole samples; leave out per_rank_statistics")

    def finish(module: nn.Module) -> None:
        modules.adapt_layers(module, per_rank_statistics)
        state = (placements.placement.of(tensor) for tensor in (*module.parameters(), *module.buffers()))
        if where := placement or next(state, None):
            volumes.adapt_layers(module, where, volumes.is_spatial(module) if spatial is None else spatial)

    def convert(named: Named) -> list[Tensor]:
        local = [(name, t, _sbp_for(name, t, placement, sbp)) for name, t in named if not isinstance(t, DTensor)]
        wholes = iter(agree(local, placement) if local and placement else ())
        results = []
        for name, tensor in named:
            if isinstance(tensor, DTensor):
                where = placement or placements.placement.of(tensor)
                wanted = normalized(_sbp_for(name, tensor, where, sbp), tensor.dim(), name)
                results.append(global_to_global(tensor, where, None if sbp is None else wanted))
            else:
                assert placement is not None
                results.append(local_to_global(tensor, next(wholes), placement))
        return results

    result = _apply(item, convert, finish)
    for tensor in torch_internals.tree_leaves(result) if spatial else ():
        if isinstance(tensor, DTensor):
            operators.keep_volumes_split(tensor.device_mesh)
    return result


def to_local(item: Item) -> Item:
    """This rank's piece of each global tensor in a tensor, module or container, with no communication or copy.

    It is the rank's own term of a partial sum, and an empty tensor outside the placement. The gradients that the
    ranks give to their copies of a broadcast tensor add up.
    """
    if isinstance(item, Tensor) and not isinstance(item, DTensor):
        raise TypeError(f"to_local: this tensor of shape {tuple(item.shape)} is local already")

    def convert(named: Named) -> list[Tensor]:
        return [global_to_local(tensor) if isinstance(tensor, DTensor) else tensor for _, tensor in named]

    def finish(module: nn.Module) -> None:
        modules.restore_layers(module)
        volumes.restore_layers(module)

    return _apply(item, convert, finish)


def to_consistent(item: Item, *arguments: Any, **keywords: Any) -> Item:
    """The old name of `to_global`."""
    warn_of_old_name()
    return to_global(item, *arguments, **keywords)


def warn_of_old_name() -> None:
    warn("to_consistent is the old name of to_global; call that instead", FutureWarning)


def _apply(item: Item, convert: Callable[[Named], list[Tensor]], finish: Callable[[nn.Module], None]) -> Item:
    leaves = torch_internals.tree_leaves_with_paths(item)
    found = [leaf for _, leaf in leaves if isinstance(leaf, nn.Module)]
    if not found and len(leaves) == 1 and leaves[0][1] is item and not isinstance(item, Tensor):
        raise TypeError(f"expected a tensor, a module, or a list, tuple or dict of them; got {type(item).__name__}")
    modules.convert_state(found, convert)
    for module in found:
        finish(module)
    # A tensor that appears twice is converted once, and so stays one tensor.
    tensors = {id(leaf): (path or "the tensor", leaf) for path, leaf in leaves if isinstance(leaf, Tensor)}
    if not tensors:
        return item
    converted = dict(zip(tensors, convert(list(tensors.values())), strict=True))
    result: Item = torch_internals.tree_map_only(Tensor, lambda tensor: converted[id(tensor)], item)
    return result


def _sbp_for(name: str, tensor: Tensor, where: placements.placement | None, choice: SbpChoice | None) -> Sbp:
    if where is None or (choice is None and not isinstance(tensor, DTensor)):
        raise ValueError(f"to_global: {name} is local, so it needs both a placement and an sbp")
    if choice is None:
        assert isinstance(tensor, DTensor)
        choice = settled(tensor.placements)
    # `sbp.split` is callable too, but here it is a slip.
    chosen = choice(tensor) if callable(choice) and id(choice) != id(split) else choice
    sbp = tuple(chosen) if isinstance(chosen, list | tuple) else (chosen,)
    if not all(map(is_sbp, sbp)):
        raise TypeError(
            f"to_global: the sbp of {name} is {chosen!r}; use sbp.broadcast, sbp.split(0) or sbp.partial_sum"
        )
    if len(sbp) != (axes := numpy.ndim(where.ranks)):
        raise ValueError(f"to_global: {name} has {len(sbp)} sbp and {where} has {axes} axes; give one for each axis")
    return sbp
