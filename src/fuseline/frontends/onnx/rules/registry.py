"""The table of rules, and what they have in common."""

from collections.abc import Callable

from fuseline.frontends.onnx.items import Item, field_shape
from fuseline.frontends.onnx.lowering import Rule
from fuseline.ir.terms import Shape, Value

RULES: dict[str, Rule] = {}


def lowers(*operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def computed(field: Value, rank: int) -> Item:
    """A field as a tensor with so many axes."""
    batch, channels, *extent = field.shape
    shape: Shape = (channels,)[:rank] if rank < 2 else (batch, channels, *extent[len(extent) + 2 - rank :])
    assert field_shape(shape) == field.shape
    return Item(shape, field=field)
