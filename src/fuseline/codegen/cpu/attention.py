"""Attention and its gradient, a block of queries at a time.

Queries lie along the lanes. So softmax needs no sum across lanes, vectors are full however few features a head has,
and keys and values are only ever read a number at a time, where they lie. The gradient works out the scores again.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fuseline.codegen.cpu.code import Index, Register, Variable, dot, unravel
from fuseline.codegen.cpu.functions import apply
from fuseline.codegen.cpu.product import RegisterTile, grid_offsets
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Access, Attend
from fuseline.ir.layout import ceil_divide, round_up
from fuseline.ir.terms import Function

KEYS_AT_ONCE = 2

Finish = Callable[[Index, int, Register], None]
"""Takes a row of a product, the number of a vector in it, and that vector."""


class _Matrix(NamedTuple):
    pointer: Register
    strides: tuple[int, ...]

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.pointer, self.strides[::-1])


class _Block:
    """Some queries of one head. Matrices in scratch memory have a column for each."""

    def __init__(self, task: Task, kernel: Attend, head: Sequence[Index], number: Index) -> None:
        self.task, self.kernel, self.head, self.first = task, kernel, head, number * kernel.block
        self.count = task.minimum(kernel.queries - self.first, kernel.block)
        self.vectors = range(kernel.block // task.lanes)
        is_ragged = kernel.queries % kernel.block
        self._masks = [task.lanes_below(self.count - v * task.lanes) if is_ragged else None for v in self.vectors]

    def of_keys(self, access: Access) -> _Matrix:
        return _matrix(self.task, access, self.head)

    def of_queries(self, access: Access, head: Sequence[Index] | None = None) -> _Matrix:
        """With a column for each query of the block."""
        pointer, strides = _matrix(self.task, access, head or self.head)
        return _Matrix(self.task.offset(pointer, self.first * strides[0]), strides[::-1])

    def scratch(self, rows: int) -> _Matrix:
        return _Matrix(self.task.reserve(rows * self.kernel.block), (self.kernel.block, 1))

    def at(self, matrix: _Matrix, row: Index, vector: int) -> Register:
        return self.task.offset(matrix.pointer, dot([row, vector * self.task.lanes], matrix.strides))

    def load(self, matrix: _Matrix, row: Index, vector: int) -> Register:
        return self.task.load(self.task.vector, self.at(matrix, row, vector))

    def read(self, tensor: _Matrix, row: Index, vector: int) -> Register:
        """Lanes past the last query are zero."""
        task, address = self.task, self.at(tensor, row, vector)
        return task.load(task.vector, task.strided(address, tensor.strides[1]), self._masks[vector])

    def write(self, tensor: _Matrix, row: Index, vector: int, value: Register) -> None:
        address = self.task.strided(self.at(tensor, row, vector), tensor.strides[1])
        self.task.store(value, address, self._masks[vector])

    def staged(self, access: Access, features: int, scale: float = 1) -> _Matrix:
        source, result = self.of_queries(access), self.scratch(features)
        with self.task.loop(0, features) as feature:
            for vector in self.vectors:
                self.task.store(self.read(source, feature, vector) * scale, self.at(result, feature, vector))
        return result

    def variables(self, initial: float) -> list[Variable]:
        return [self.task.variable(self.task.vector, initial) for _ in self.vectors]

    def multiply(self, left: _Matrix, right: _Matrix, rows: int, depth: int, finish: Finish) -> None:
        _multiply(self.task, left, right, rows, depth, len(self.vectors), self.kernel.sums, finish)

    def exponentials(self) -> tuple[_Matrix, list[Register]]:
        """Softmax's numerators by key, and the reciprocals of their sums."""
        task, kernel = self.task, self.kernel
        queries, keys, _, *added = kernel.operands
        scores, largest, totals = self.scratch(kernel.keys), self.variables(-math.inf), self.variables(0)
        addends = list(map(self.of_queries, added))

        def keep(key: Index, vector: int, score: Register) -> None:
            for addend in addends:
                score = score + self.read(addend, key, vector)
            largest[vector].set(task.select(score > largest[vector].get(), score, largest[vector].get()))
            task.store(score, self.at(scores, key, vector))

        scaled = self.staged(queries, kernel.features, kernel.scale)
        self.multiply(self.of_keys(keys), scaled, kernel.keys, kernel.features, keep)

        def grow(key: Index, vector: int) -> None:
            grown = apply(task, Function.EXP, self.load(scores, key, vector) - largest[vector].get())
            task.store(grown, self.at(scores, key, vector))

        whole = kernel.keys // KEYS_AT_ONCE * KEYS_AT_ONCE
        for start, stop, count in (0, whole, KEYS_AT_ONCE), (whole, kernel.keys, 1):
            with task.loop(start, stop, count) as first:
                places = [(first + key, vector) for key in range(count) for vector in self.vectors]
                task.interleave([partial(grow, *place) for place in places])
                for key, vector in places:
                    totals[vector].set(totals[vector].get() + self.load(scores, key, vector))
        return scores, [task.constant(task.vector, 1) / total.get() for total in totals]


def generate_attention(task: Task, kernel: Attend) -> None:
    *head, number = unravel(task.index, kernel.grid[1:])
    block = _Block(task, kernel, head, number)
    (grown, shares), result = block.exponentials(), block.of_queries(kernel.results[0])
    block.multiply(
        block.of_keys(kernel.operands[2]).transposed,
        grown,
        kernel.value_features,
        kernel.keys,
        lambda feature, vector, total: block.write(result, feature, vector, total * shares[vector]),
    )


def generate_attention_gradient(task: Task, kernel: Attend) -> None:
    *place, share = unravel(task.index, kernel.grid[1:])
    lengths = *kernel.batch, ceil_divide(kernel.queries, kernel.block)
    starts, stops = (
        [
            length * (index + end) // parts
            for length, index, parts in zip(lengths, [*place, share], kernel.grid, strict=True)
        ]
        for end in (0, 1)
    )
    with task.loops([stop - start for start, stop in zip(starts[:-1], stops[:-1], strict=True)]) as within:
        head = [start + index for start, index in zip(starts, within, strict=False)]
        sums = [_matrix(task, access, [share, *head]) for access in kernel.results[1:3]]
        for matrix, features in zip(sums, (kernel.features, kernel.value_features), strict=True):
            with task.loop(0, kernel.keys * features, task.lanes) as offset:
                mask = task.lanes_below(kernel.keys * features - offset)
                task.store(task.constant(task.vector, 0), task.offset(matrix.pointer, offset), mask)
        with task.loop(starts[-1], stops[-1]) as number:
            _add_block(_Block(task, kernel, head, number), sums, place, dot(within, [1] * len(within)))


def _add_block(block: _Block, sums: Sequence[_Matrix], place: Sequence[Index], earlier_heads: Index) -> None:
    task, kernel = block.task, block.kernel
    (queries, keys, values, *_), incoming = kernel.operands, kernel.incoming
    assert incoming is not None
    (weights, shares), slopes, means = block.exponentials(), block.scratch(kernel.keys), block.variables(0)

    def keep(key: Index, vector: int, slope: Register) -> None:
        task.store(weight := block.load(weights, key, vector) * shares[vector], block.at(weights, key, vector))
        task.store(slope, block.at(slopes, key, vector))
        means[vector].set(task.multiply_add(weight, slope, means[vector].get()))

    staged = block.staged(incoming, kernel.value_features)
    block.multiply(block.of_keys(values), staged, kernel.keys, kernel.value_features, keep)
    of_addend = block.of_queries(kernel.results[3], place) if kernel.results[3:] else None
    has_sums = task.splat(task.coerce(task.index.type, earlier_heads) > 0)
    with task.loop(0, kernel.keys) as key:
        for vector, mean in enumerate(means):
            slope = block.load(weights, key, vector) * (block.load(slopes, key, vector) - mean.get())
            task.store(slope, block.at(slopes, key, vector))
            if of_addend:
                block.write(
                    of_addend, key, vector, slope + task.select(has_sums, block.read(of_addend, key, vector), 0)
                )
    of_queries = block.of_queries(kernel.results[0])
    block.multiply(
        block.of_keys(keys).transposed,
        slopes,
        kernel.features,
        kernel.keys,
        lambda feature, vector, total: block.write(of_queries, feature, vector, total * kernel.scale),
    )
    _add_over_queries(block, sums[0], slopes, block.of_queries(queries), kernel.features, kernel.scale)
    _add_over_queries(block, sums[1], weights, block.of_queries(incoming), kernel.value_features, 1)


def _add_over_queries(block: _Block, sums: _Matrix, left: _Matrix, right: _Matrix, features: int, scale: float) -> None:
    """sums += left · rightᵀ, with the features along the lanes."""
    task, lanes, width = block.task, block.task.lanes, round_up(features, block.task.lanes)
    rows = _Matrix(task.reserve(block.kernel.block * width), (width, 1))

    def mask(feature: Index) -> Register | None:
        return task.lanes_below(features - feature) if features % lanes else None

    with task.loops([block.count, features], [1, lanes]) as (query, feature):
        source = task.strided(task.offset(right.pointer, dot([feature, query], right.strides)), right.strides[0])
        value = task.load(task.vector, source, mask(feature)) * scale
        task.store(value, task.offset(rows.pointer, query * width + feature))
    vectors = 1 if width // lanes % 2 else 2
    with task.loop(0, features, vectors * lanes) as first:

        def add(key: Index, vector: int, total: Register) -> None:
            address, inside = task.offset(block.at(sums, key, vector), first), mask(first + vector * lanes)
            task.store(total + task.load(task.vector, address, inside), address, inside)

        columns = rows._replace(pointer=task.offset(rows.pointer, first))
        _multiply(task, left, columns, block.kernel.keys, block.count, vectors, block.kernel.sums, add)


def _matrix(task: Task, access: Access, head: Sequence[Index]) -> _Matrix:
    return _Matrix(task.offset(task.argument(access.argument), dot(head, access.strides[:-2])), access.strides[-2:])


def _multiply(
    task: Task, left: _Matrix, right: _Matrix, rows: int, depth: Index, vectors: int, sums: int, finish: Finish
) -> None:
    size = ceil_divide(rows, ceil_divide(rows, sums // vectors))
    whole = rows // size * size
    for start, stop, height in (0, whole, size), (whole, rows, rows - whole):
        if height:
            with task.loop(start, stop, height) as first:
                offsets = grid_offsets([height], left.strides[:1]), grid_offsets([vectors], [task.lanes])
                tile = RegisterTile(task, *offsets)
                with task.loop(0, depth) as step:
                    numbers = task.offset(left.pointer, dot([first, step], left.strides))
                    tile.accumulate(numbers, task.offset(right.pointer, step * right.strides[0]))
                for row, totals in enumerate(tile.sums):
                    for vector, total in enumerate(totals):
                        finish(first + row, vector, total.get())
