"""Recognises attention that is spelled out, while it is traced, and puts an operator of our own in its place.

Each step from the first product on is traced as it is, and noted. Only the last product is replaced. So the steps
before are dead code, unless the model has another use for them, such as returning its attention maps.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.attention_operator import ATTENTION
from fuseline.ir.arrangements import Arrangement
from fuseline.ir.attention import FEWEST_QUERIES, common_batch, transposes_second
from fuseline.ir.terms import Shape

_WRITES = re.compile(r".*[^_]_|__(set(item)?|i(add|sub|mul|matmul|pow|mod|and|or|xor|[a-z]*div|[lr]shift))__")


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    batch: Shape
    """The batch axes that it was broadcast to. The scores may have been reshaped since."""


@dataclass(frozen=True)
class _Scores:
    terms: tuple[_Term, ...]
    """Queries, keys, and then addends."""
    scale: float = 1
    is_softmax: bool = False


class Recognising(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Holding each tensor keeps its identity from being used again.
        self._noted: dict[int, tuple[Tensor, _Scores]] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", "").partition(".")[0], keywords or {}
        known = [self._scores(argument) for argument in arguments]
        # Tensors under inference mode have no versions that would tell which has changed.
        if _WRITES.fullmatch(name) or keywords.get("inplace") or "out" in keywords or torch_internals.mutates(function):
            self._noted.clear()
        result, scores, name = function(*arguments, **keywords), None, name.strip("_")
        if name in _PRODUCTS and not keywords and _suits(result) and (factors := _factors(name, arguments)):
            if (weights := self._scores(factors[0])) and weights.is_softmax:
                return _attend(weights, *factors, result)
            if result.shape[-2] >= FEWEST_QUERIES:
                scores = _Scores((_term(factors[0], result), _term(factors[1].mT, result)))
        elif name in _STEPS and any(known) and _suits(result):
            position = next(index for index, each in enumerate(known) if each)
            others, earlier = [*arguments[:position], *arguments[position + 1 :]], known[position]
            keeps_size = result.shape[-2:] == arguments[position].shape[-2:]
            if earlier and keeps_size and (position == 0 or name in ("add", "mul")):
                scores = _STEPS[name](earlier, result, others, keywords)
        # Gradients that were off for a step must not be led round it.
        if scores and result.requires_grad == any(term.tensor.requires_grad for term in scores.terms):
            self._noted[id(result)] = result, scores
        return result

    def _scores(self, tensor: object) -> _Scores | None:
        return self._noted.get(id(tensor), (None, None))[1]


def _suits(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or not tensor.is_cpu or tensor.dtype != torch.float32 or tensor.dim() < 2:
        return False
    is_plain = not (torch_internals.is_global(tensor) or torch_internals.is_transformed(tensor))
    return is_plain and tensor.layout is torch.strided and tensor.numel() > 0


def _term(tensor: Tensor, scores: Tensor) -> _Term:
    return _Term(tensor if torch.is_grad_enabled() else tensor.detach(), tuple(scores.shape[:-2]))


def _factors(name: str, arguments: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """If it is a product of matrices."""
    if name != "einsum":
        return (arguments[0], arguments[1]) if len(arguments) == 2 and all(map(_suits, arguments)) else None
    equation, *operands = arguments
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2 or not all(map(_suits, operands)):
        return None
    if (transposes := transposes_second(equation)) is None:
        return None
    first, second = operands[0], operands[1].mT if transposes else operands[1]
    return (first, second) if first.shape[-1] == second.shape[-2] else None


def _same(scores: _Scores, result: Tensor, others: Sequence[Any], keywords: Mapping[str, Any]) -> _Scores | None:
    """A reshape of the batch axes, a copy, or a cast that changes nothing."""
    return scores


def _scaled(power: int) -> Callable[..., _Scores | None]:
    def step(scores: _Scores, result: Tensor, others: Sequence[Any], keywords: Mapping[str, Any]) -> _Scores | None:
        if scores.is_softmax or keywords or len(scores.terms) > 2 or len(others) != 1:
            return None
        is_number = isinstance(factor := others[0], int | float) and math.isfinite(factor) and factor != 0
        return replace(scores, scale=scores.scale * factor**power) if is_number else None

    return step


def _added(scores: _Scores, result: Tensor, others: Sequence[Any], keywords: Mapping[str, Any]) -> _Scores | None:
    if scores.is_softmax or keywords or len(others) != 1 or not _suits(others[0]):
        return None
    if others[0] is result or math.prod(result.shape[:-2]) != math.prod(scores.terms[0].batch):
        return None
    return replace(scores, terms=(*scores.terms, _term(others[0], result)))


def _masked(scores: _Scores, result: Tensor, others: Sequence[Any], keywords: Mapping[str, Any]) -> _Scores | None:
    """Only minus infinity is the same whether it is added or put in a score's place."""
    if len(others) != 2 or not isinstance(others[1], float) or others[1] != -math.inf:
        return None
    return _added(scores, result, [torch.where(others[0], -math.inf, 0.0)], keywords)


def _softmax(scores: _Scores, result: Tensor, others: Sequence[Any], keywords: Mapping[str, Any]) -> _Scores | None:
    is_across_keys = keywords.get("dim", others[0] if others else None) in (-1, result.dim() - 1)
    return replace(scores, is_softmax=True) if is_across_keys and not scores.is_softmax else None


_PRODUCTS = "matmul", "bmm", "einsum"
_STEPS: dict[str, Callable[..., _Scores | None]] = {
    **dict.fromkeys(("view", "reshape", "contiguous", "to", "float", "type", "type_as"), _same),
    **dict.fromkeys(("mul", "rmul", "imul"), _scaled(1)),
    **dict.fromkeys(("div", "truediv", "itruediv"), _scaled(-1)),
    **dict.fromkeys(("add", "iadd"), _added),
    "masked_fill": _masked,
    "softmax": _softmax,
}


def _attend(scores: _Scores, weights: Tensor, values: Tensor, product: Tensor) -> Tensor:
    """`product` is the result without us."""
    terms = [*scores.terms[:2], _term(values, product), *scores.terms[2:]]
    learning = sum(term.tensor.requires_grad for term in terms[3:])
    if learning > 1 or weights.shape[:-2] != product.shape[:-2]:
        return product
    if not (batch := common_batch([term.batch for term in terms])):
        return product

    def split(term: _Term) -> Tensor:
        sizes = (1, 1, *term.tensor.shape)[-2:]
        whole = Arrangement.in_order((*batch, *sizes), (*term.batch, *sizes))
        return term.tensor.reshape(whole.narrowed(term.tensor.shape).shape)

    operands = list(map(split, terms))
    result: Tensor = ATTENTION(*(x.expand(*batch, -1, -1) for x in operands[:3]), operands[3:], scores.scale)
    return (
        result.view(product.shape)
        if product.is_contiguous()
        else torch.empty_like(product).copy_(result.view(product.shape))
    )
