"""Backward hooks for modules that take and return their tensors inside other objects.

PyTorch only sees tensors that are passed and returned by position. So the hooks go on a stand-in that does that.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fuseline.concepts.answer import Answer
from fuseline.concepts.plates import ByMember


class StandIn(nn.Module):
    def forward(self, *inputs: Tensor, run: Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return run(inputs)

    def around(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """The function's result, with its tensors and those of the arguments led through the hooks."""
        results = []

        def run(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            positional, named = _with_tensors((arguments, options), iter(inputs))
            results.append(function(*positional, **named))
            return _tensors(results[0])

        outputs = self(*_tensors((arguments, options)), run=run)
        return _with_tensors(results[0], iter(outputs))


def call_for(owner: nn.Module, hook: Callable[..., Any], _stand_in: nn.Module, *gradients: Any) -> Any:
    return hook(owner, *gradients)


def _tensors(tree: Any) -> tuple[Tensor, ...]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _map(note, tree)
    return tuple(found)


def _with_tensors(tree: Any, tensors: Iterator[Tensor]) -> Any:
    return _map(lambda _: next(tensors), tree)


def _map(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Answer):
        return dataclasses.replace(tree, **_map(function, vars(tree)))
    if isinstance(tree, dict | ByMember):
        return {key: _map(function, value) for key, value in tree.items()}
    return type(tree)(_map(function, each) for each in tree) if type(tree) in (list, tuple) else tree
