"""Which models keep a volume split.

The rules act on a whole placement, since losses and backward run outside any model. So a model that did not ask for
them is made to convert its volumes itself, from when another on its placement does.
"""

import weakref
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Shard

from fuseline.distributed import operators
from fuseline.distributed.cuts import spatial_meshes
from fuseline.distributed.placements import mesh_of, placement
from fuseline.distributed.sbp import split
from fuseline.distributed.spatial.gathering import LABEL, Label

_FAMILIES = {f"torch.nn.modules.{name}" for name in ("conv", "pooling", "upsampling", "batchnorm", "instancenorm")}
_HOOK = "_fuseline_samples_hook"
_waiting: weakref.WeakKeyDictionary[nn.Module, placement] = weakref.WeakKeyDictionary()
"""The other models' layers that have no hook yet."""


class _Label(Label):
    """A model that is unpickled in another process brings the rules along."""

    def __init__(self, name: str, where: placement) -> None:
        super().__init__(name)
        self.where = where
        operators.keep_volumes_split(mesh_of(where))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Label, (self.name, self.where)


def is_spatial(module: nn.Module) -> bool:
    return LABEL in vars(module)


def adapt_layers(module: nn.Module, where: placement, spatial: bool) -> None:
    restore_layers(module)
    for name, layer in module.named_modules():
        if spatial:
            title = f"The layer {name} ({type(layer).__name__})" if name else f"{type(layer).__name__}.forward"
            setattr(layer, LABEL, _Label(title, where))
        elif isinstance(layer, nn.GroupNorm) or any(kind.__module__ in _FAMILIES for kind in type(layer).__mro__):
            _waiting[layer] = where
    for layer in [layer for layer, its in _waiting.items() if spatial_meshes and mesh_of(its) in spatial_meshes]:
        del _waiting[layer]
        setattr(layer, _HOOK, layer.register_forward_pre_hook(_by_samples))


def restore_layers(module: nn.Module) -> None:
    for layer in module.modules():
        _waiting.pop(layer, None)
        vars(layer).pop(LABEL, None)
        if hook := vars(layer).pop(_HOOK, None):
            hook.remove()


def _by_samples(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not inputs or not isinstance(x := inputs[0], DTensor):
        return None
    sbp = tuple(split(0) if isinstance(each, Shard) else each for each in x.placements)
    return None if sbp == x.placements else (x.redistribute(x.device_mesh, sbp), *inputs[1:])
