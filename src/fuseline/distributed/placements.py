"""Where a global tensor lives."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuseline.distributed import world

_AXIS_PREFIX = "fuseline_"
"""In the names of our meshes' axes. It tells them from other libraries' meshes, also in a deep copy."""
background_groups: dict[DeviceMesh, Any] = {}
"""Of all of a mesh's ranks, with connections of its own, so that a long message holds no short one up."""


@dataclass(frozen=True, init=False, repr=False)
class placement:
    """A device type, `"cpu"` or `"cuda"`, and the ranks that hold a global tensor.

    The ranks may be any part of the world. Nested lists make a grid, which takes one sbp for each of its axes.
    The first placement starts the process group. Placements compare by value, and can be hashed and pickled.
    """

    type: str
    ranks: tuple[Any, ...]

    def __init__(self, type: str, ranks: Any) -> None:
        if type not in ("cpu", "cuda"):
            raise ValueError(f'placement: the device type is {type!r}; use "cpu" or "cuda"')
        if type == "cuda" and not torch.cuda.is_available():
            raise ValueError('placement: the device type is "cuda", and PyTorch finds no such device; use "cpu"')
        grid = numpy.array(ranks.tolist() if hasattr(ranks, "tolist") else ranks, dtype=object)
        if not grid.ndim or not grid.size or not all(isinstance(rank, int | numpy.integer) for rank in grid.flat):
            raise ValueError(f"placement: the ranks are {ranks!r}; give a list of them, or lists of equal length")
        # A process group sorts its ranks, so DTensor would join the pieces of any other order the wrong way round.
        ascends = all((numpy.diff(grid, axis=axis) > 0).all() for axis in range(grid.ndim))
        if not ascends or len(set(grid.flat)) < grid.size:
            raise ValueError(f"placement: the ranks are {ranks!r}; name each once, rising along each axis")
        world.start()
        size = distributed.get_world_size()
        if strangers := [rank for rank in grid.flat if not 0 <= rank < size]:
            raise ValueError(
                f"placement: there is no rank {strangers[0]} in a world of {size}; start more with "
                f'`torchrun --nproc-per-node`, or use placement.all("{type}")'
            )
        object.__setattr__(self, "type", type)
        object.__setattr__(self, "ranks", _as_tuples(grid.astype(int).tolist()))

    @classmethod
    def all(cls, type: str) -> placement:
        """Every rank of the world, in a row."""
        world.start()
        return cls(type, range(distributed.get_world_size()))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> placement:
        """Where a global tensor lives. Its sbp, one for each axis of the grid, are its `placements`."""
        if not isinstance(tensor, DTensor):
            raise TypeError(f"placement.of: expected a global tensor, got {type(tensor).__name__}; call to_global")
        return cls(tensor.device_mesh.device_type, tensor.device_mesh.mesh)

    def __repr__(self) -> str:
        return f"placement({self.type!r}, {numpy.array(self.ranks).tolist()})"


def _as_tuples(ranks: Any) -> Any:
    return tuple(map(_as_tuples, ranks)) if isinstance(ranks, list) else ranks


def mesh_of(where: placement) -> DeviceMesh:
    """The first call for a placement makes process groups, in which the whole world takes part."""
    world.start()
    return _mesh(where, distributed.group.WORLD)


@cache
def _mesh(where: placement, _world: object) -> DeviceMesh:
    """`_world` is in the key because a mesh dies with its process group."""
    grid = torch.tensor(where.ranks)
    names = tuple(f"{_AXIS_PREFIX}{axis}" for axis in range(grid.dim()))
    with world.making_groups():
        mesh = DeviceMesh(where.type, grid, mesh_dim_names=names)
        if grid.numel() > 1:
            background_groups[mesh] = distributed.new_group(grid.flatten().tolist(), world.timeout())
    for group in mesh.get_all_groups() if is_member(mesh) else ():
        if group is not distributed.group.WORLD:
            group.set_timeout(world.timeout())
    return mesh


def is_member(mesh: DeviceMesh) -> bool:
    return mesh.get_coordinate() is not None


def is_ours(mesh: DeviceMesh) -> bool:
    return (mesh.mesh_dim_names or ("",))[0].startswith(_AXIS_PREFIX)
