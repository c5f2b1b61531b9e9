"""Exact answers for a few rows on a small network of tables, where only the number of operations counts.

The buckets of the whole network are merged into a few large cliques, once. Evidence and `do` then only change entries
of the tables, and all else is gathering from flat vectors along indices that are known beforehand.

It multiplies probabilities and does not add logarithms. No factor is above one, so whatever underflows is lost beside
a total that did not come near it. Any other question is left to variable elimination.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fuseline.concepts.conditionals import Table
from fuseline.concepts.engines.elimination import plan_buckets
from fuseline.concepts.engines.factors import BYTES, Scope
from fuseline.concepts.network import Network
from fuseline.concepts.question import Question
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Discrete

MERGED_CELLS = 400
"""Gathering so many takes about as long as the operations that another clique would need."""
MOST_ROWS, MOST_NUMBERS = 16, 2**19
"""Beyond either, the smaller tables of variable elimination win."""
COPIES = 4
"""Of the gathered numbers, with their indices and gradients."""
LEAST_TOTAL, TINY = 1e-100, torch.finfo(torch.float64).tiny

# Unlike views, copies may be changed in place. PyTorch's stub says that it returns nothing.
_split_copy: Any = torch.split_with_sizes_copy


class _Clique(NamedTuple):
    scope: Scope
    """What it shares with its parent comes first."""
    shared: Scope
    parent: int | None
    own: Scope
    """The variables whose marginals are read from it."""


class FlatTree:
    def __init__(self, families: Mapping[str, Scope], sizes: Mapping[str, int], cliques: Sequence[_Clique]) -> None:
        self._sizes, self._cliques = sizes, cliques
        self._shapes = {name: torch.Size(sizes[member] for member in family) for name, family in families.items()}
        self._cells = [math.prod(sizes[name] for name in clique.scope) for clique in cliques]
        self._shared_cells = [math.prod(sizes[name] for name in clique.shared) for clique in cliques]
        self._homes = {name: number for number, clique in enumerate(cliques) for name in clique.own}
        self._tables: list[list[str]] = [[] for _ in cliques]
        for name, family in families.items():
            self._tables[min(self._homes[member] for member in family)].append(name)
        self._families, self._width = families, max(sizes.values())
        self._lines = [shape[:-1].numel() for shape in self._shapes.values()]
        self.numbers = sum(self._cells) * max(map(len, self._tables)) + self._width * sum(self._lines)
        """How many it holds for one row."""

    # Autograd takes no tensor that was made in inference mode.
    @torch.inference_mode(False)
    def index(self) -> None:
        """All tables are laid out as lines of equal width, with a last line that holds a one."""
        sizes, width = self._sizes, self._width
        counts = numpy.repeat([*sizes.values(), 1], [*self._lines, 1])[:, None]
        is_state = numpy.arange(width) < counts
        # Padding reads the minus infinity after the last line's logit.
        self._padded = _tensor(numpy.where(is_state, is_state.cumsum().reshape(-1, width) - 1, is_state.sum()).ravel())
        first_states = numpy.repeat([0, *accumulate(sizes.values())], [*self._lines, 1])[:, None]
        self._states = _tensor((first_states + numpy.minimum(numpy.arange(width), counts - 1)).ravel())
        first_lines = dict(zip(sizes, accumulate([0, *self._lines]), strict=False))
        gathered = numpy.full((max(map(len, self._tables)), sum(self._cells)), sum(self._lines) * width)
        starts = accumulate([0, *self._cells])
        for clique, tables, start, cells in zip(self._cliques, self._tables, starts, self._cells, strict=False):
            for row, name in enumerate(tables):
                line = first_lines[name] + self._places(clique.scope, self._families[name][:-1])
                gathered[row, start : start + cells] = line * width + self._places(clique.scope, (name,))
        self._gathered, self._factors = _tensor(gathered.ravel()), len(gathered)
        self._in_parent = [
            _tensor(self._places(self._cliques[clique.parent].scope, clique.shared))
            for clique in self._cliques
            if clique.parent is not None
        ]
        self._summers = [
            _tensor(numpy.concatenate([numpy.eye(sizes[name])[:, self._places(c.scope, (name,))] for name in c.own]))
            for c in self._cliques
        ]
        self._ones = {name: _tensor(numpy.ones((1, size))) for name, size in (*sizes.items(), ("", 1))}
        self._uniform = {
            name: (_tensor(numpy.zeros(shape.numel())), _tensor(numpy.zeros(shape.numel(), bool)))
            for name, shape in self._shapes.items()
        }
        self._last = _tensor(numpy.zeros(2)), _tensor(numpy.array([False, True]))

    def _places(self, scope: Scope, part: Scope) -> Any:
        """For each cell of a table over the scope, the cell of one over a part of it."""
        cells = numpy.arange(math.prod(self._sizes[name] for name in scope))
        places = numpy.zeros_like(cells)
        for name in part:
            stride = math.prod(self._sizes[later] for later in scope[scope.index(name) + 1 :])
            places = places * self._sizes[name] + cells // stride % self._sizes[name]
        return places

    def answer(self, question: Question) -> tuple[dict[str, Tensor], Tensor] | None:
        """The marginals and the log of the evidence, unless a table is none or the evidence is nearly impossible."""
        rows = () if question.rows == 1 else (question.rows,)
        if (entries := self._entries(question, rows)) is None:
            return None
        products = entries.index_select(0, self._gathered).view(self._factors, -1, *rows).prod(0)
        tables, messages = list(products.split_with_sizes(self._cells)), []
        for number, clique in enumerate(self._cliques):
            tables[number] = tables[number].view(self._shared_cells[number], -1, *rows)
            messages.append(tables[number].sum(1))
            if clique.parent is not None:
                tables[clique.parent] = tables[clique.parent] * messages[-1].index_select(0, self._in_parent[number])
        total = messages[-1].view(-1)
        if not all(each > LEAST_TOTAL for each in total.tolist()):
            return None
        beliefs: dict[int, Tensor] = {}

        def belief(number: int) -> Tensor:
            if number not in beliefs:
                if (parent := self._cliques[number].parent) is None:
                    table = tables[number] / total
                else:
                    above = torch.zeros_like(messages[number]).index_add_(0, self._in_parent[number], belief(parent))
                    table = tables[number] * (above / messages[number].clamp(min=TINY)).unsqueeze(1)
                beliefs[number] = table.view(-1, *rows)
            return beliefs[number]

        dtype, found = question.network.empty.dtype, {}
        known = {name: given for name, given in (question.do | question.evidence).items() if given.known}
        if homes := sorted({self._homes[name] for name in question.variables if name not in known}, reverse=True):
            states = torch.cat([self._summers[number] @ belief(number) for number in homes]).to(dtype)
            names = [name for number in homes for name in self._cliques[number].own]
            parts = _split_copy(states.view(-1, question.rows).T, [self._sizes[name] for name in names], 1)
            found = dict(zip(names, parts, strict=True))
        marginals = {n: question.expand(n, known[n].value) if n in known else found[n] for n in question.variables}
        return marginals, (total.log() if question.evidence else total - total).to(dtype)

    def _entries(self, question: Question, rows: tuple[int, ...]) -> Tensor | None:
        """Of all tables, as `do` and the evidence leave them. A table that cannot affect the answer is not read."""
        parts = dict(self._uniform)
        for name in question.order:
            if not question.is_set(name):
                table = question.network.node(name).conditional
                if type(table) is not Table or (logits := table.logits).shape != self._shapes[name]:
                    return None
                parts[name] = logits.flatten(), table.forbidden.flatten()
        joined, forbidden = map(torch.cat, zip(*parts.values(), self._last, strict=True))
        lines = joined.masked_fill(forbidden, -math.inf).index_select(0, self._padded).view(-1, self._width)
        # Along the first axis, softmax runs over vectors of lines.
        entries = lines.T.softmax(0).T.flatten()
        entries = entries.unsqueeze(1).expand(-1, *rows) if rows else entries
        if do := {name: given for name, given in question.do.items() if name in question.order}:
            settings = {name: given.value for name, given in do.items()}
            kept = {name: ~given.present.unsqueeze(1).expand_as(given.value) for name, given in do.items()}
            entries = torch.where(self._by_entry(kept, rows) > 0, entries, self._by_entry(settings, rows))
        return entries * self._by_entry({name: given.value for name, given in question.evidence.items()}, rows)

    def _by_entry(self, vectors: dict[str, Tensor], rows: tuple[int, ...]) -> Tensor:
        """For each entry of a table, the number for its variable's state. That is one where there is no vector."""
        pieces = [*(self._ones | vectors).values()]
        joined = torch.cat([piece.expand(*rows, -1) for piece in pieces], 1).T if rows else torch.cat(pieces, 1)[0]
        # A probability of exactly zero gets no gradient, as among logarithms.
        return (joined * (joined != 0) if joined.requires_grad else joined).index_select(0, self._states)


@untraced
def answer_by_tree(question: Question, memory_limit: float) -> tuple[dict[str, Tensor], Tensor] | None:
    network = question.network
    if not 0 < question.rows <= MOST_ROWS or not network.empty.is_cpu or (tree := _tree_of(network)) is None:
        return None
    fits = question.rows * tree.numbers <= min(MOST_NUMBERS, memory_limit / (COPIES * BYTES))
    return tree.answer(question) if fits else None


_trees: "weakref.WeakKeyDictionary[Network, FlatTree | None]" = weakref.WeakKeyDictionary()


def _tree_of(network: Network) -> FlatTree | None:
    """It holds nothing but the structure, which a network never changes."""
    if network not in _trees:
        _trees[network] = _plant(network)
    return _trees[network]


def _plant(network: Network) -> FlatTree | None:
    sizes = {
        name: len(variable.states) for name, variable in network.variables.items() if isinstance(variable, Discrete)
    }
    if len(sizes) < len(network.names) or network.inputs or network.potentials:
        return None
    families = {name: (*network.parents(name), name) for name in sizes}
    tree = FlatTree(families, sizes, _merge(plan_buckets(tuple(families.values()), tuple(sizes.items())), sizes))
    if tree.numbers > MOST_NUMBERS:
        return None
    tree.index()
    return tree


def _merge(buckets: Mapping[str, Scope], sizes: Mapping[str, int]) -> list[_Clique]:
    """Children come before their parents. The last is the root, also of the parts that share nothing with it."""

    def cells(names: Mapping[str, None]) -> int:
        return math.prod(sizes[name] for name in names)

    *others, root = buckets
    scopes, own = {name: dict.fromkeys(scope) for name, scope in buckets.items()}, {name: [name] for name in buckets}
    parents = {name: (*buckets[name], root)[1] for name in others}
    for name, parent in parents.items():
        joined = scopes[parent] | scopes[name]
        if cells(joined) <= max(MERGED_CELLS, cells(scopes[name]), cells(scopes[parent])):
            scopes[parent] = joined
            own[parent] += own.pop(name)
    homes = {member: number for number, members in enumerate(own.values()) for member in members}
    return [
        _Clique(
            tuple(dict.fromkeys(buckets[name][1:]) | scopes[name]),
            buckets[name][1:],
            homes[parents[name]] if name in parents else None,
            tuple(members),
        )
        for name, members in own.items()
    ]


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(numpy.ascontiguousarray(array))
