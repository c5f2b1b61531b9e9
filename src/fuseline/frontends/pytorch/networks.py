"""Which of the modules that a program calls are networks, and which are its losses, transforms and wrappers."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fuseline.frontends.pytorch import torch_internals

_LOSS_WORDS = frozenset({"criterion", "loss", "losses", "lpips", "perceptual"})
_LOSS_PACKAGES = frozenset({"loss", "losses", "lpips", "metrics", "torchmetrics"})
_TRANSFORM_WORDS = frozenset({"augment", "augmentation", "transform", "transforms"})
_TRANSFORM_PACKAGES = frozenset({"augmentation", "augmentations", "transforms"})
_WRAPPING_PACKAGES = ("torch.distributed.", "torch.nn.parallel.")
_CALLERS = {
    "torch.utils.data._utils.": "part of data loading",
    "torch.export.": "being exported",
    "torch.fx.": "being exported",
    "torch.jit.": "being exported",
    "torch.onnx.": "being exported",
    # They compare with plain PyTorch.
    "fuseline.tools.": "called by Fuseline's own tools",
}
_A_LOSS, _A_TRANSFORM = "a loss or a metric", "a transform"


def convolution_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    """Less fixed filters, which work on one channel at a time and do not learn: blurs, edge detectors, windows."""
    for layer in module.modules():
        # Three axes may also be an embedding's. A parametrization, such as weight norm, moves the weight further in.
        is_1d = isinstance(layer, nn.Conv1d | nn.ConvTranspose1d)
        for weight in nn.Module.parameters(layer, recurse=is_1d):
            if nn.parameter.is_lazy(weight):
                if hasattr(layer, "kernel_size"):
                    yield weight
            elif weight.dim() >= (3 if is_1d else 4) and (weight.requires_grad or weight.shape[1] > 1):
                yield weight


def other_purpose(module: nn.Module) -> str | None:
    """What it is, if not a network. Its class and those that it inherits from tell."""
    kind: type = type(module)
    return _purpose_of_class(kind)


def is_wrapper(module: nn.Module) -> bool:
    """Whether the networks are to be looked for among the modules that it calls."""
    if type(module).__module__.startswith(_WRAPPING_PACKAGES) or _calls_a_loss(module):
        return True
    if isinstance(module, ParametrizationList):
        # It holds a weight, and is called whenever that is read.
        return True
    if type(module).__getattr__ is not nn.Module.__getattr__ and len(list(module.children())) == 1:
        # It stands in for its one child, as Fabric's wrapper does.
        return True
    # Compiling it would compile those too.
    return any(
        torch_internals.is_compiled_by_pytorch(part)
        or (_is_loss(part) and any(True for _ in convolution_weights(part)))
        for child in module.children()
        for part in child.modules()
    )


def purpose_of_callers(frames: Iterable[FrameType]) -> str | None:
    """A loss or a transform need not be a module, and may call a CNN of its own."""
    for frame in frames:
        if purpose := _purpose_of_function(str(frame.f_globals.get("__name__")), frame.f_code.co_qualname):
            return purpose
    return None


def is_redirected(module: nn.Module, frames: Iterable[FrameType]) -> bool:
    """To run a step within DistributedDataParallel, Lightning puts that step in the place of `forward`."""
    forward = vars(module).get("forward")
    if forward is None or getattr(forward, "__self__", None) is module:
        return False
    return any(str(frame.f_globals.get("__name__")).startswith(_WRAPPING_PACKAGES) for frame in frames)


def whole_network(module: nn.Module, frames: Iterable[FrameType]) -> nn.Module:
    """The outermost that holds this module, of those whose `forward` the program has called directly."""
    whole = module
    for frame in frames:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if not isinstance(owner, nn.Module) or all(part is not whole for part in owner.modules()):
                continue
            if other_purpose(owner) or not is_wrapper(owner):
                whole = owner
    return whole


def why_not_now(weight: torch.Tensor) -> str | None:
    if not weight.is_cpu:
        return "on a GPU" if weight.is_cuda else f"on the device {weight.device.type}"
    if weight.dtype is not torch.float32:
        return f"in {str(weight.dtype).removeprefix('torch.')}, and the kernels take float32"
    return "under autocast, and the kernels take float32" if torch.is_autocast_enabled("cpu") else None


def _is_loss(module: nn.Module) -> bool:
    return other_purpose(module) == _A_LOSS


def _calls_a_loss(module: nn.Module) -> bool:
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return any(name in names and (_is_loss(child) or _calls_a_loss(child)) for name, child in module.named_children())


@cache
def _purpose_of_class(kind: type) -> str | None:
    return next(filter(None, (_purpose_by_name(base.__module__, base.__name__) for base in kind.__mro__)), None)


@cache
def _purpose_of_function(home: str, name: str) -> str | None:
    for package, purpose in _CALLERS.items():
        if f"{home}.".startswith(package):
            return purpose
    *outer, method = name.split(".")
    # Other functions do not count: a `compute_loss` calls the network first.
    if outer and method in ("forward", "__call__") and (found := _purpose_by_name(home, outer[-1])):
        return f"part of {found}"
    return None


def _purpose_by_name(home: str, name: str) -> str | None:
    packages = home.lower().split(".")
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    # As in `ModelWithLoss` and `LossWrapper`.
    if not words or "with" in words or "wrapper" in words:
        return None
    if not _LOSS_WORDS.isdisjoint(words) or not _LOSS_PACKAGES.isdisjoint(packages):
        return _A_LOSS
    return _A_TRANSFORM if words[-1] in _TRANSFORM_WORDS or not _TRANSFORM_PACKAGES.isdisjoint(packages) else None
