"""Gathers a volume for an operator that needs all of it, and says so once for each layer."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from fuseline.distributed.cuts import spatial_meshes
from fuseline.distributed.pieces import piece_as, tensors_in, wrap
from fuseline.distributed.placements import is_member
from fuseline.distributed.sbp import broadcast
from fuseline.frontends.pytorch import torch_internals
from fuseline.warning import warn

LABEL = "_fuseline_spatial"
"""The attribute in which each layer of a spatial model holds its `Label`."""
_NOT_ON_COPIES = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
_NOT_THE_USERS = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])


class Label:
    def __init__(self, name: str) -> None:
        self.name, self.is_told = name, False


class CannotStaySplitError(Exception):
    """From a rule, before it has sent anything. `keeping` is how many of a tensor's cuts may stay."""

    def __init__(self, reason: str, keeping: int = 0) -> None:
        super().__init__(reason)
        self.keeping = keeping


def cut_axes(tensor: DTensor) -> list[int]:
    """The grid's axes along which it is split in another way than by samples. Labels have their planes at axis 1."""
    splits = [along for along, each in enumerate(tensor.placements) if isinstance(each, Shard) and each.dim]
    return splits if tensor.dim() > 2 else []


def on_gathered(
    reason: CannotStaySplitError, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    tensors = [each for each in tensors_in(arguments, keywords) if isinstance(each, DTensor)]
    tell_of_gathering(str(reason), tensors)
    wholes = {id(tensor): _gathered(tensor, reason.keeping) for tensor in tensors}
    local, named = torch_internals.tree_map_only(DTensor, lambda tensor: wholes[id(tensor)], (arguments, keywords))
    result = operator(*local, **named)
    written = tensors_in(torch_internals.written_arguments(operator, arguments, keywords), {})
    for tensor in (each for each in written if wholes.get(id(each), each) is not each):
        if is_member(tensor.device_mesh):
            torch_internals.piece_of(tensor).copy_(piece_as(wholes[id(tensor)], tensor.placements))
    originals = {id(wholes[id(tensor)]): tensor for tensor in written if id(tensor) in wholes}
    return torch_internals.tree_map_only(DTensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _gathered(tensor: Any, keeping: int) -> DTensor:
    axes = cut_axes(tensor) if tensor.dim() > 2 else [n for n, each in enumerate(tensor.placements) if each.is_shard()]
    sbp = tuple(broadcast if along in axes[keeping:] else each for along, each in enumerate(tensor.placements))
    return tensor if sbp == tensor.placements else wrap(piece_as(tensor, sbp), tensor.shape, tensor.device_mesh, sbp)


def on_copies(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    """The rule of all operators that have no other. DTensor lacks many that a gathered volume and its gradient meet."""
    tensors = tensors_in(arguments, keywords)
    if not all(isinstance(each, DTensor) and all(sbp == broadcast for sbp in each.placements) for each in tensors):
        return NotImplemented
    mesh, sbp = tensors[0].device_mesh, tensors[0].placements
    is_ours = mesh in spatial_meshes and is_member(mesh) and all(each.device_mesh == mesh for each in tensors)
    if (
        not is_ours
        or operator.is_view
        or not _NOT_ON_COPIES.isdisjoint(operator.tags)
        or torch_internals.in_parts(operator)
    ):
        return NotImplemented
    originals = {id(torch_internals.piece_of(tensor)): tensor for tensor in tensors}
    local, named = torch_internals.tree_map_only(DTensor, torch_internals.piece_of, (arguments, keywords))

    def as_global(piece: torch.Tensor) -> DTensor:
        if id(piece) in originals and originals[id(piece)].shape == piece.shape:
            return originals[id(piece)]  # type: ignore[no-any-return]
        return torch_internals.global_tensor(piece, mesh, sbp, piece.shape, piece.stride())

    return torch_internals.tree_map_only(torch.Tensor, as_global, operator(*local, **named))


def tell_of_gathering(reason: str, tensors: list[Any]) -> None:
    """Unless there are fewer planes than ranks, which is nothing to mend."""
    mesh, piece = tensors[0].device_mesh, torch_internals.piece_of(tensors[0])
    planes = [(t.shape[t.placements[along].dim], mesh.size(along)) for t in tensors for along in cut_axes(t)]
    # Dynamo only looks at the shapes. The operator comes again when AOTAutograd traces it, or when it runs.
    is_preview = torch_internals.is_traced(piece) and not torch_internals.is_functional(piece)
    if (
        is_preview
        or torch_internals.is_in_backward()
        or not is_member(mesh)
        or not any(n >= ranks > 1 for n, ranks in planes)
    ):
        return
    if not (label := _current_label()).is_told:
        label.is_told = True
        warn(
            f"{label.name} gathers the whole volume on every rank, because {reason}. What is computed from it takes as "
            "much memory and time as in one process, until it meets a split tensor again."
        )


def _current_label() -> Label:
    """Of the innermost layer that is running or being traced, or else of the user's line."""
    frame, line = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        for owner in map(frame.f_locals.get, ("self", "module")):
            if isinstance(owner, nn.Module) and LABEL in vars(owner):
                inner = dict(owner.named_modules(remove_duplicate=False)).get(torch_internals.layer_name(), owner)
                label: Label = vars(inner).get(LABEL, vars(owner)[LABEL])
                return label
        if not line and not frame.f_code.co_filename.startswith((*_NOT_THE_USERS, "<")):
            line = f"Line {frame.f_lineno} of {frame.f_code.co_filename}"
    return _lines.setdefault(line, Label(line or "An operator"))


_lines: dict[str | None, Label] = {}
