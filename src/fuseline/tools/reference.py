"""Modes under which a float64 copy of a model is a fair reference for a float32 run."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuseline.frontends.pytorch import torch_internals

# Numbers this near, beside their tensor's root mean square, count as equal but for rounding.
NEARNESS = 1e-3
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)

# Functions whose gradient jumps. An input that rounds to the other side of the jump moves a gradient by 1e-3.
_KINKED = (
    *(torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, torch.prelu),
    *(torch.clamp, Tensor.clamp, torch.abs, Tensor.abs),
    *(functional.relu, functional.leaky_relu, functional.relu6, functional.hardtanh),
    *(functional.hardswish, functional.hardsigmoid),
    *(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d),
    *(functional.max_pool1d_with_indices, functional.max_pool2d_with_indices, functional.max_pool3d_with_indices),
)


class InFloat64(TorchFunctionMode):
    """Widens what `Module.double` cannot reach, and draws the random numbers that a float32 run would."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _DRAWS:
            return function(*arguments, **keywords | {"dtype": torch.float32}).double()
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            return function(*arguments, **keywords)
        arguments, keywords = _widened((arguments, keywords))
        result = function(*arguments, **keywords)
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(values: Any) -> Any:
    return torch_internals.tree_map_only(Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, values)


class RecordKinks(TorchFunctionMode):
    """Keeps what each kinked function is given."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _KINKED and arguments:
            self.inputs.append(arguments[0].detach().clone())
        return function(*arguments, **(keywords or {}))


class FollowKinks(TorchFunctionMode):
    """Gives each kinked function the numbers that another run gave it, so that both take the same branches.

    Only numbers that agree to within rounding are taken over, so a wrong one cannot make itself right.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._inputs = iter(inputs)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _KINKED and arguments:
            x, theirs = arguments[0], next(self._inputs, None)
            if theirs is not None and theirs.shape == x.shape and x.is_floating_point():
                if 0 in x.stride():
                    arguments = (x := x.contiguous(), *arguments[1:])
                ours = x.detach()
                close = (theirs - ours).abs() <= NEARNESS * ours.square().mean().sqrt()
                # Autograd must not see this as a change, and a function that works in place must find it there.
                x.data.copy_(torch.where(close, theirs, ours))
        return function(*arguments, **(keywords or {}))
