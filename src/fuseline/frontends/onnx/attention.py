"""Follows attention from its first product on. The last one then takes a kernel, and the nodes between are dead."""

import math
from collections.abc import Sequence

from fuseline.frontends.onnx.items import Forms, Item, Scores
from fuseline.frontends.onnx.nodes import Node
from fuseline.ir import attention
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.dtypes import FLOAT32
from fuseline.ir.terms import Shape


def scores_after(node: Node, items: Sequence[Item], result: Item) -> Scores | None:
    if result.dtype != FLOAT32 or len(result.shape) < 2 or not math.prod(result.shape):
        return None
    batch = result.shape[:-2]
    if (transposes := _transposes_second(node, items)) is not None:
        are_heads = batch and result.shape[-2] >= attention.FEWEST_QUERIES
        return Scores(tuple((item, batch) for item in items), not transposes) if are_heads else None
    first, *others = items[::-1] if node.operator in ("Add", "Mul") and not items[0].scores else items or [result]
    if not (scores := first.scores) or scores.is_softmax:
        return None
    if result.shape[-2:] != first.shape[-2:] or math.prod(result.shape) != math.prod(first.shape):
        return None
    match node.operator:
        case "Reshape":
            return scores
        case "Add":
            return scores._replace(terms=(*scores.terms, (others[0], batch)))
        case "Softmax" if node.attributes.get("axis") in (-1, len(batch) + 1):
            return scores._replace(is_softmax=True)
        case "Mul" | "Div" if len(scores.terms) == 2 and getattr(others[0].constant, "size", 0) == 1:
            if math.isfinite(factor := float(others[0].constant.item())) and factor:
                return scores._replace(scale=scores.scale * factor ** (1 if node.operator == "Mul" else -1))
    return None


def _transposes_second(node: Node, items: Sequence[Item]) -> bool | None:
    """None unless it is a product of matrices."""
    if len(items) != 2 or min(len(item.shape) for item in items) < 2 or node.operator not in ("MatMul", "Einsum"):
        return None
    if not all(math.prod(item.shape) for item in items):
        return None
    transposes = node.operator == "Einsum" and attention.transposes_second(node.attributes["equation"])
    return transposes if items[0].shape[-1] == items[1].shape[-1 if transposes else -2] else None


def attended(forms: Forms, node: Node, items: Sequence[Item], shape: Shape) -> Item | None:
    """If the node is attention's last product. `shape` is its result's."""
    if _transposes_second(node, items) is not False or not (scores := items[0].scores) or not scores.is_softmax:
        return None
    (weights, values), (queries, keys, *addends), builder = items, scores.terms, forms.builder
    terms = [queries, keys, (values, shape[:-2]), *addends]
    if weights.shape[:-2] != shape[:-2] or not (common := attention.common_batch([batch for _, batch in terms])):
        return None
    operands = []
    for position, (item, batch) in enumerate(terms):
        sizes = (1, 1, *item.shape)[-2:]
        whole = Arrangement.in_order((*common, *sizes), (*batch, *sizes))
        tensor, own = forms.tensor(item), whole.narrowed(item.shape)
        seen = [own.shape if position > 2 else whole.shape, own.strides(tensor.strides or ())]
        field = builder.view(
            tensor,
            *(
                [(*each[:-2], each[-1], each[-2]) for each in seen]
                if position == 1 and scores.has_keys_transposed
                else seen
            ),
        )
        source = Arranged.in_order(field)
        operands.append(attention.as_operand(builder, source, is_addend=position > 2))
    return Item(shape, tensor=attention.attend(builder, operands, scores.scale, shape))
