"""Exact answers for a few rows on a small network of tables, where only the number of operations counts.

The network's cliques are laid out once. Evidence and `do` then only change entries of the tables, and all else is
gathering along indices that are known beforehand. It runs in NumPy, whose operations start several times as fast as
PyTorch's. Few such answers are ever differentiated, so backward runs the same steps again in PyTorch.

It multiplies probabilities and does not add logarithms. No factor is above one, so whatever underflows is lost beside
a total that did not come near it. Any other question is left to variable elimination.
"""

import math
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import filterfalse, pairwise
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fuseline.concepts.conditionals import Table
from fuseline.concepts.engines.cliques import Array, Cliques, Indices
from fuseline.concepts.engines.factors import BYTES
from fuseline.concepts.engines.recomputing import with_gradients_of
from fuseline.concepts.evidence import Given
from fuseline.concepts.network import Network
from fuseline.concepts.question import Question
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Discrete
from fuseline.frontends.pytorch.torch_internals import needs_plain_operators, own_entries, tree_map_only

MOST_ROWS, MOST_NUMBERS = 16, 2**19
"""Beyond either, the smaller tables of variable elimination win."""
COPIES = 4
"""Of the gathered numbers, with their indices and gradients."""
LEAST_TOTAL, TINY = 1e-100, torch.finfo(torch.float64).tiny
IN_NUMPY = {torch.float32: numpy.float32, torch.float64: numpy.float64}

Found = tuple[dict[str, Tensor], Tensor]
"""The marginals, and the logarithm of the evidence."""
Tables = dict[str, tuple[Array, Array]]
"""Logits, and which of them are forbidden."""


class _Asked(NamedTuple):
    names: list[str]
    evidence: Mapping[str, Given]
    do: Mapping[str, Given]
    rows: int


@untraced
def answer_by_tree(question: Question, memory_limit: float) -> Found | None:
    network, like = question.network, question.network.empty
    if not 0 < question.rows <= MOST_ROWS or not like.is_cpu or like.dtype not in IN_NUMPY or needs_plain_operators():
        return None
    if (tree := _trees.get(network, _UNKNOWN)) is _UNKNOWN:
        tree = _trees[network] = _plant(network)
    if tree is None or question.rows * tree.cliques.numbers > min(MOST_NUMBERS, memory_limit / (COPIES * BYTES)):
        return None
    found: Found | None = tree.answer(question, like.dtype)
    return found


# A tree holds nothing but views and the structure, which a network never changes.
_trees, _UNKNOWN = weakref.WeakKeyDictionary[Network, Any](), object()


def _plant(network: Network) -> "_Tree | None":
    sizes = {name: len(each.states) for name, each in network.variables.items() if isinstance(each, Discrete)}
    if len(sizes) < len(network.names) or network.inputs or network.potentials:
        return None
    cliques = Cliques({name: (*network.parents(name), name) for name in sizes}, sizes)
    return _Tree(cliques) if cliques.numbers <= MOST_NUMBERS else None


class _Tree:
    def __init__(self, cliques: Cliques) -> None:
        self.cliques, self._views = cliques, dict[str, tuple[object, tuple[Array, Array]]]()
        self._places = {name: place for place, name in enumerate(cliques.sizes)}
        cells = {name: math.prod(shape) for name, shape in cliques.shapes.items()}
        uniform = {name: (numpy.zeros(count), numpy.zeros(count, bool)) for name, count in cells.items()}
        self._in_numpy = cliques.indices(), uniform | {"": (numpy.zeros(2), numpy.array([False, True]))}

    @cached_property
    def _in_pytorch(self) -> tuple[Indices, Tables]:
        # Autograd takes no tensor that was made in inference mode.
        with torch.inference_mode(False):
            return tree_map_only(numpy.ndarray, torch.from_numpy, self._in_numpy)  # type: ignore[no-any-return]

    def answer(self, question: Question, dtype: torch.dtype) -> Found | None:
        """Unless a conditional is no table, or the evidence is nearly impossible."""
        do = {name: given for name, given in question.do.items() if name in question.order}
        if (read := self._read(question)) is None:
            return None
        (tables, views), givens = read, do | question.evidence
        names = [name for name in question.variables if name not in givens or not givens[name].known]
        asked, (indices, uniform) = _Asked(names, question.evidence, do, question.rows), self._in_numpy
        with numpy.errstate(all="ignore"):
            if (arrays := _propagate(numpy, self.cliques, indices, uniform | views, asked)) is None:
                return None
        found = [torch.from_numpy(array.astype(IN_NUMPY[dtype], "C")) for array in arrays]
        if torch.is_grad_enabled():
            soft = [given.value for given in (*asked.evidence.values(), *do.values()) if given.position is None]
            again = partial(self._again, tables, asked, dtype)
            found = with_gradients_of(again, [*(logits for logits, _ in tables.values()), *soft], found)
        free = dict(zip(names, found, strict=False))
        marginals = {n: free[n] if n in free else question.expand(n, givens[n].value) for n in question.variables}
        return marginals, found[-1]

    def _again(self, read: Tables, asked: _Asked, dtype: torch.dtype, tensors: Iterator[Tensor]) -> list[Tensor]:
        """From each table's logits and then the soft values."""
        indices, uniform = self._in_pytorch
        tables = {name: (next(tensors).flatten(), forbidden.flatten()) for name, (_, forbidden) in read.items()}
        evidence, do = (
            {
                name: Given(next(tensors), given.present, given.everywhere, given.known)
                if given.position is None
                else given
                for name, given in each.items()
            }
            for each in (asked.evidence, asked.do)
        )
        found = _propagate(torch, self.cliques, indices, uniform | tables, asked._replace(evidence=evidence, do=do))
        return [tensor.to(dtype) for tensor in found or ()]

    def _read(self, question: Question) -> tuple[Tables, Tables] | None:
        """The tables that can affect the answer, and their flat views. A view follows every change in place."""
        nodes, tables, views = list(question.network.nodes.values()), {}, {}
        for name in filterfalse(question.is_set, question.order) if question.do else question.order:
            if type(table := own_entries(nodes[self._places[name]])[0].get("conditional")) is not Table:
                return None
            _, parameters, buffers = own_entries(table)
            # Pruning, for one, puts a plain attribute in the parameter's place.
            if (logits := parameters.get("logits")) is None:
                return None
            forbidden = buffers["forbidden"]
            key = logits.data_ptr(), forbidden.data_ptr(), logits.dtype, logits.stride()
            if (known := self._views.get(name)) is None or known[0] != key:
                is_plain = logits.is_contiguous() and forbidden.is_contiguous() and logits.dtype in IN_NUMPY
                if not is_plain or logits.shape != self.cliques.shapes[name]:
                    return None
                # Unlike `numpy`, DLPack leaves the tensor free to be resized.
                pair = numpy.from_dlpack(logits.detach()).ravel(), numpy.from_dlpack(forbidden).ravel()
                known = self._views[name] = key, pair
            tables[name], views[name] = (logits, forbidden), known[1]
        return tables, views


def _propagate(arrays: Any, cliques: Cliques, indices: Indices, tables: Tables, asked: _Asked) -> list[Array] | None:
    """The marginals and then the evidence's logarithm. `arrays` is the module of NumPy or of PyTorch.

    Until then, several rows take a last axis.
    """
    rows = () if asked.rows == 1 else (asked.rows,)
    products = _entries(arrays, cliques, indices, tables, asked).reshape(-1, *rows)[indices.factors].prod(0)
    held, messages = [products[start:stop] for start, stop in pairwise(cliques.starts)], []
    for number, clique in enumerate(cliques.all):
        held[number] = held[number].reshape(-1, cliques.shared_cells[number], *rows)
        messages.append(held[number].sum(0))
        if clique.parent is not None:
            held[clique.parent] = held[clique.parent] * messages[number][indices.upward[number]]
    total = messages[-1].reshape(-1)
    if arrays is numpy and not all(each > LEAST_TOTAL for each in total.tolist()):
        return None
    beliefs: dict[int, Array] = {}

    def belief(number: int) -> Array:
        if number not in beliefs:
            parent = cliques.all[number].parent
            above = 1 if parent is None else belief(parent)[indices.downward[number]].sum(0)
            beliefs[number] = (held[number] * (above / (messages[number] + TINY))).reshape(-1, *rows)
        return beliefs[number]

    marginals = [indices.marginals[name] @ belief(cliques.homes[name]) for name in asked.names]
    return [
        *(each.T if rows else each[None] for each in marginals),
        arrays.log(total) if asked.evidence else total - total,
    ]


def _entries(arrays: Any, cliques: Cliques, indices: Indices, tables: Tables, asked: _Asked) -> Array:
    """The matrix of all tables, as `do` and the evidence leave it."""
    logits, forbidden = map(arrays.concatenate, zip(*tables.values(), strict=True))
    logits = arrays.where(forbidden, -math.inf, logits).take(indices.padded)
    weights = arrays.exp(logits - (logits.max(0) if arrays is numpy else logits.amax(0)))
    entries = weights / weights.sum(0)
    entries = entries[..., None] if asked.rows > 1 else entries
    if do := asked.do:
        absent = {n: Given((~g.present)[:, None].to(g.value), g.present, False, False) for n, g in do.items()}
        kept, settings = (_by_state(arrays, cliques, each, asked.rows)[indices.states] for each in (absent, do))
        entries = arrays.where(kept > 0, entries, settings)
    return entries * _by_state(arrays, cliques, asked.evidence, asked.rows)[indices.states]


def _by_state(arrays: Any, cliques: Cliques, givens: Mapping[str, Given], rows: int) -> Array:
    """The given number for each state of each variable, or one."""
    shape = 1 + sum(cliques.sizes.values()), *([rows] if rows > 1 else [])
    numbers, soft = numpy.ones(shape), []
    for name, given in givens.items():
        place = slice(first := cliques.first_states[name], first + cliques.sizes[name])
        if given.position is None:
            soft.append((place, given.value.T if rows > 1 else given.value[0]))
        else:
            numbers[place], numbers[first + given.position] = 0, 1
    joined: Array = numbers if arrays is numpy else torch.from_numpy(numbers)
    for place, value in soft:
        # A probability of exactly zero gets no gradient, as among logarithms.
        joined[place] = value.numpy(force=True) if arrays is numpy else value * (value != 0)
    return joined
