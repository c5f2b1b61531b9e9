"""FUSELINE_LIMIT: takes over only the first so many operators, so that a fault can be found by bisection.

Operators are numbered across the process: graphs in the order of their first calls, and in each graph forward
before backward. A program that runs the same way twice gets the same numbers.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.lowering import ChoiceError, Fields, Lowering, Rule
from fuseline.settings import read_settings


@dataclass
class Tally:
    taken: int = 0
    last: str = ""


tally = Tally()


@contextmanager
def limited(rules: Mapping[Any, Rule]) -> Iterator[Mapping[Any, Rule]]:
    """The rules for one graph. Under a limit, it then says on standard error which operator was the last taken."""
    limit, before = read_settings().limit, tally.taken
    if limit is None:
        yield rules
        return
    yield {target: partial(_counted, rule, limit) for target, rule in rules.items()}
    if tally.taken > before:
        print(f"FUSELINE_LIMIT={limit}: the last operator taken is number {tally.taken}, {tally.last}", file=sys.stderr)


def _counted(rule: Rule, limit: int, lowering: Lowering, /, *arguments: Any, **keywords: Any) -> Fields:
    if tally.taken >= limit:
        raise ChoiceError(f"FUSELINE_LIMIT is {limit}")
    node = lowering.node
    fields = rule(lowering, *arguments, **keywords)
    layer = torch_internals.layer_name(node)
    direction = "backward" if lowering.builder.backward else "forward"
    tally.taken += 1
    tally.last = f"{node.target} in the {direction} pass" + (f" of layer {layer}" if layer else "")
    return fields
