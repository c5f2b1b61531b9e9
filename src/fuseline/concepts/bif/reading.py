"""From a BIF file to a network."""

import graphlib
import itertools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fuseline.concepts.bif.scanner import Scanner, Token, split
from fuseline.concepts.conditionals import Table
from fuseline.concepts.logarithms import tolerance
from fuseline.concepts.names import unknown
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.variables import Categorical

DISCRETE = re.compile(r"discrete\s*\[\s*(\d+)\s*\]", re.IGNORECASE)
FEWEST_DECIMALS = 2
"""Writers drop trailing zeros, and a row such as 0.7, 0.2, 0.2 is more likely wrong than rounded to one decimal."""


def read_bif(path: str | os.PathLike[str], dtype: torch.dtype = torch.float64) -> Network:
    """A network of categorical variables and tables, from a file in UTF-8. Rounded rows are scaled to add up to one."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text; unpack the file, or save it as UTF-8") from None
    return _Reader(text, str(path)).network().to(dtype)


def _adds_up(row: list[float]) -> bool:
    """Whether rounding to the decimals that it shows can explain how far the row is from one."""
    total = math.fsum(row)
    decimals = next((count for count in range(FEWEST_DECIMALS, 9) if all(round(p, count) == p for p in row)), 9)
    # A zero cannot have been rounded up.
    rounded = len(row) - row.count(0) * (total > 1)
    return total > 0 and round(abs(total - 1), 12) <= max(tolerance(torch.float64), rounded / 2 / 10**decimals)


@dataclass(frozen=True)
class _Entry:
    opening: Token
    """`table`, `default`, or the parenthesis before the parents' states."""
    states: list[Token]
    numbers: list[float]


@dataclass(frozen=True)
class _Block:
    child: Token
    parents: list[Token]
    entries: list[_Entry]


class _Reader(Scanner):
    """Blocks may come in any order, so names are looked up once all have been read."""

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text, source)
        self.variables: dict[str, Categorical] = {}
        self.declarations: dict[str, Token] = {}
        self.blocks: dict[str, _Block] = {}

    def network(self) -> Network:
        while self.peek().text or not self.variables:
            if self.peek().text == ";":
                self.take()
                continue
            keyword = self.expect("network", "variable", "probability")
            if keyword.text == "network":
                self.names("{", 1)
                self.statement("}")
            elif keyword.text == "variable":
                self._variable(keyword)
            else:
                self._probability(keyword)
        nodes = {name: self._node(block) for name, block in self.blocks.items()}
        for name, token in self.declarations.items():
            if name not in nodes:
                self.fail(token, f"{name!r} has no probability block")
        try:
            graphlib.TopologicalSorter({name: node.parents for name, node in nodes.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            self.fail(self.blocks[cycle[0]].child, f"the network has the cycle {' -> '.join(cycle)}; remove one edge")
        return Network(nodes[name] for name in self.variables)

    def _variable(self, keyword: Token) -> None:
        names = self.names("{", 1)
        if len(names) != 1 or not names[0].name:
            self.fail(keyword, "expected one name after 'variable'")
        name = names[0].name
        if name in self.variables:
            self.fail(keyword, f"{name!r} is declared twice")
        opening = self.statement("type")
        kind = " ".join(token.text for token in self.until("{", ";"))
        found = DISCRETE.fullmatch(kind)
        if found is None:
            self.fail(opening, f"expected a type such as 'discrete [ 2 ]', found {kind!r}")
        self.expect("{")
        states = [token.name for token in self.names("}", int(found[1]))]
        if len(states) != int(found[1]) or len(set(states)) != len(states) or not states:
            self.fail(opening, f"{name!r} should have {found[1]} different states, but has {states}")
        self.statement("}")
        self.variables[name], self.declarations[name] = Categorical(name, states), keyword

    def _probability(self, keyword: Token) -> None:
        self.expect("(")
        before = self.until(")", "|")
        # Old files have no bar, and part the names by spaces.
        barred = self.take().text == "|"
        family = self._family(before) + (self._family(self.until(")")) if barred else [])
        if barred:
            self.take()
        if not before or not family or len({token.name for token in family}) != len(family):
            self.fail(keyword, "expected a variable and its parents, each named once, as in (lung | smoke)")
        child, *parents = family
        if child.name in self.blocks:
            self.fail(keyword, f"{child.name!r} has two probability blocks")
        self.expect("{")
        entries = []
        while (opening := self.statement("(", "table", "default", "}")).text != "}":
            states = self.names(")", len(parents)) if opening.text == "(" else []
            entries.append(_Entry(opening, states, self.numbers()))
        self.blocks[child.name] = _Block(child, parents, entries)

    def _family(self, tokens: list[Token]) -> list[Token]:
        whole = split(tokens, by_spaces=False)
        return whole if all(token.name in self.variables for token in whole) else split(tokens, by_spaces=True)

    def _node(self, block: _Block) -> Node:
        for token in (block.child, *block.parents):
            if token.name not in self.variables:
                self.fail(token, unknown("declared variable", token.name, self.variables))
        child, parents = self.variables[block.child.name], [self.variables[token.name] for token in block.parents]
        return Node(child, [parent.name for parent in parents], Table(self._table(block, child, parents)))

    def _table(self, block: _Block, child: Categorical, parents: list[Categorical]) -> Tensor:
        cases = list(itertools.product(*(parent.states for parent in parents)))
        size = len(child.states)
        rows: dict[tuple[str, ...] | None, list[float]] = {}
        for entry in block.entries:
            keys = cases if entry.opening.text == "table" else [self._case(entry, parents)]
            if len(entry.numbers) != size * len(keys):
                self.fail(
                    entry.opening,
                    f"{child.name!r} needs {size * len(keys)} probabilities here, but has {len(entry.numbers)}",
                )
            for index, key in enumerate(keys):
                # In a whole table, the variable's own state changes slowest.
                row = entry.numbers[index :: len(keys)]
                case = f"{child.name!r} given ({', '.join(key)})" if key else repr(child.name)
                if key in rows:
                    self.fail(entry.opening, f"the probabilities of {case} are given twice")
                if not _adds_up(row):
                    self.fail(entry.opening, f"the probabilities of {case} add up to {math.fsum(row):g}, not 1")
                rows[key] = row
        for key in cases:
            if key not in rows and None not in rows:
                self.fail(block.child, f"{child.name!r} has no probabilities for ({', '.join(key)})")
        table = torch.tensor([rows.get(key) or rows[None] for key in cases], dtype=torch.float64)
        return (table / table.sum(-1, keepdim=True)).view(*(len(parent.states) for parent in parents), size)

    def _case(self, entry: _Entry, parents: list[Categorical]) -> tuple[str, ...] | None:
        """The parents' states that an entry is for, or None for the default."""
        if entry.opening.text == "default":
            return None
        if len(entry.states) != len(parents):
            self.fail(entry.opening, f"expected a state for each of {len(parents)} parents, found {len(entry.states)}")
        for token, parent in zip(entry.states, parents, strict=True):
            if token.name not in parent.states:
                self.fail(token, unknown(f"state of {parent.name!r}", token.name, parent.states))
        return tuple(token.name for token in entry.states)
