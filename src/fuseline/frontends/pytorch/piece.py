"""A piece of Dynamo's graph as one operator. Kernels need their sizes, so it is traced when it is first called."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fuseline import progress
from fuseline.cache import remembered
from fuseline.frontends.pytorch import notices, torch_internals
from fuseline.frontends.pytorch.derivatives import Operator, differentiable
from fuseline.frontends.pytorch.fallbacks import PLAIN
from fuseline.frontends.pytorch.lowering import ChoiceError, NoGainError
from fuseline.frontends.pytorch.passes import Trace
from fuseline.frontends.pytorch.recipes import Recipe, as_function, is_plain, key_of, start_passes
from fuseline.frontends.pytorch.substitutions import run_substituted
from fuseline.ir.layout import reach
from fuseline.ir.operators import DeclinedError
from fuseline.ir.program import Fallback
from fuseline.ir.terms import External
from fuseline.runtime.runner import record


class Tally(threading.local):
    """How many pieces this thread has run, and how many of them in PyTorch, as nothing would have gained."""

    pieces = 0
    without_gain = 0


tally = Tally()


class Piece:
    def __init__(self, module: fx.GraphModule, frozen: bool) -> None:
        self._module, self._frozen = module, frozen
        # Dynamo's guards vouch for the other arguments.
        self._varying = [i for i, node in enumerate(module.graph.find_nodes(op="placeholder")) if _varies(node)]
        self._variants: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()

    def __call__(self, *arguments: Any) -> Any:
        if torch_internals.is_transforming():
            return self._module.forward(*arguments)
        key = (torch.is_grad_enabled(), *map(_signature, map(arguments.__getitem__, self._varying)))
        if (variant := self._variants.get(key)) is None:
            variant = self._variants[key] = self._compile(arguments)
            if len(self._variants) > torch_internals.RECOMPILE_LIMIT:
                self._variants.popitem(last=False)
        tally.pieces += 1
        return variant(*arguments)

    def _compile(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        try:
            with progress.waiting("tracing the operators"):
                return _Variant(self._module, arguments, self._frozen)
        except DeclinedError as declined:
            if not isinstance(declined, ChoiceError):
                notices.tell(str(declined))
            return _left_to_pytorch(self._module, str(declined), isinstance(declined, NoGainError))


class _Traced(NamedTuple):
    recipe: Recipe
    trace: Trace
    if_portable: Recipe | None
    """The recipe again, if it can do without the trace."""


class _Variant:
    """For one signature."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any], frozen: bool) -> None:
        self._module = module
        self._constants = {position: a for position, a in enumerate(arguments) if not isinstance(a, Tensor)}
        self._positions = [position for position in range(len(arguments)) if position not in self._constants]
        tensors = [arguments[position] for position in self._positions]
        traced = cache(lambda: self._trace(tensors, frozen))
        key = key_of(module, arguments, frozen)
        if recipe := remembered(key, lambda: traced().if_portable) if key else traced().if_portable:
            compiled = as_function(recipe, start_passes(recipe.planned, frozen))
        else:
            recipe, trace, _ = traced()
            compiled = trace.wrapping(*start_passes(recipe.planned, frozen, trace.objects))
        self._written, self._new, self._results = recipe.written, recipe.new, recipe.results
        # Another piece may update a vector that this one only reads, as spectral norm's.
        state = [i for i, x in enumerate(tensors) if i in self._written or (x.dim() <= 1 and not x.requires_grad)]
        self._run = differentiable(Operator(compiled, self._plain, state)) if recipe.planned.gates else compiled
        self._overlapping = _left_to_pytorch(module, "it changes a tensor that shares its memory with another")

    def __call__(self, *arguments: Any) -> Any:
        tensors = list(map(arguments.__getitem__, self._positions))
        if self._written:
            memory = list(map(torch_internals.memory_identity, tensors))
            if len(set(memory)) < len(memory) and _overlap(tensors, memory, self._written):
                return self._overlapping(*arguments)
        tensors += self._run(*tensors)
        return tuple(tensors[result] if isinstance(result, int) else result[0] for result in self._results)

    def _arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        known = self._constants | dict(zip(self._positions, tensors, strict=True))
        return [known[position] for position in range(len(known))]

    def _plain(self, *tensors: Tensor) -> list[Tensor]:
        with torch_internals.without_function_modes():
            results = self._module.forward(*self._arguments(tensors))
        return [results[position] for position in self._new]

    def _trace(self, examples: Sequence[Tensor], frozen: bool) -> _Traced:
        seen: dict[str, Any] = {}
        is_usual = all(map(is_plain, examples))

        def function(*tensors: Tensor) -> list[Tensor]:
            nonlocal is_usual
            before = [_state_of(tensor) for tensor in tensors]
            results = run_substituted(self._module, self._arguments(tensors)) or ()
            others = [value for value in (*self._constants.values(), *results) if not isinstance(value, Tensor)]
            if any(isinstance(leaf, Tensor) for leaf in torch_internals.tree_leaves(others)):
                raise DeclinedError("it hands on a container of tensors")
            indices, new = {id(tensor): index for index, tensor in enumerate(tensors)}, list[int]()
            for position, result in enumerate(results):
                if isinstance(result, Tensor) and id(result) not in indices:
                    indices[id(result)] = len(tensors) + len(new)
                    new.append(position)
            seen.update(
                written=tuple(index for index, tensor in enumerate(tensors) if torch_internals.was_written(tensor)),
                new=tuple(new),
                learning=tuple(results[position].requires_grad for position in new),
                results=tuple(indices[id(each)] if isinstance(each, Tensor) else (each,) for each in results),
            )
            is_usual &= before == [_state_of(tensor) for tensor in tensors]
            is_usual &= all(isinstance(each, PLAIN) for each in results if not isinstance(each, Tensor))
            is_usual &= not any(map(torch_internals.is_global, results))
            return [results[position] for position in new]

        trace = Trace(function, _stand_ins(examples), frozen)
        recipe = Recipe(trace.planned, **seen)
        if any(examples[index].requires_grad for index in recipe.written):
            raise DeclinedError("it changes a tensor that requires a gradient, and does not return it")
        is_usual &= recipe.is_whole(len(examples)) and not trace.has_aliases and not trace.objects
        return _Traced(recipe, trace, recipe if is_usual else None)


def _state_of(tensor: Tensor) -> tuple[Any, ...]:
    return *_signature(tensor), tensor.requires_grad


def _left_to_pytorch(module: fx.GraphModule, reason: str, is_without_gain: bool = False) -> Callable[..., Any]:
    instruction = Fallback(External("graph", reason), (), ())

    def run(*arguments: Any) -> Any:
        tally.without_gain += is_without_gain
        start = time.perf_counter()
        results = module.forward(*arguments)
        record(instruction, time.perf_counter() - start, {})
        return results

    return run


def _stand_ins(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors that are apart and have no history, so that a trace builds in neither."""
    seen, stand_ins = set(), []
    for tensor in tensors:
        # DTensor would make an inference tensor, which cannot be a view of an ordinary one.
        with torch.inference_mode(tensor.is_inference()) if torch_internals.is_global(tensor) else nullcontext():
            memory, alike = torch_internals.memory_identity(tensor), tensor.detach()
        if memory in seen:
            alike = alike.new_empty_strided(alike.shape, alike.stride()) if is_plain(alike) else alike.clone()
        seen.add(memory)
        stand_ins.append(alike.requires_grad_() if tensor.requires_grad else alike)
    return stand_ins


def _overlap(tensors: Sequence[Tensor], memory: list[int], written: Sequence[int]) -> bool:
    """Buffers that are slices of one flat tensor share a storage, and still do not."""
    return any(
        memory[other] == memory[index] and other != index and _meet(tensors[index], tensors[other])
        for index in written
        for other in range(len(tensors))
    )


def _meet(first: Tensor, second: Tensor) -> bool:
    def span(tensor: Tensor) -> tuple[int, int]:
        start = int(tensor.storage_offset())
        return start * tensor.itemsize, (start + reach(tensor.shape, tensor.stride())) * tensor.itemsize

    (start, end), (other_start, other_end) = span(first), span(second)
    return start < other_end and other_start < end


def _varies(placeholder: fx.Node) -> bool:
    example = placeholder.meta.get("example_value")
    if not isinstance(example, Tensor) or torch_internals.is_wrapped_number(placeholder):
        return True
    strides = example.stride() if example.layout is torch.strided else ()
    return not all(isinstance(number, int) for number in (*example.shape, *strides))


def _signature(argument: Any) -> tuple[Any, ...]:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride() if argument.layout is torch.strided else None
    return type(argument), argument if isinstance(argument, Hashable) else id(argument)
