"""The register-tile matrix product that every dense convolution ends in."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, product

from fuseline.codegen.cpu.code import DOUBLE, FLOAT, Code, Register, Variable
from fuseline.ir.kernels import Filters

# Steps in one iteration of the innermost loop.
UNROLL = 4


class RegisterTile:
    """Sums of outer products: a broadcast number for each row, times a vector for each column.

    Rows and columns are constant offsets from two moving pointers, so any layout costs the same.
    """

    TERMS = 1
    """Of each sum, that `accumulate` takes."""

    def __init__(self, code: Code, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.code, self.rows, self.columns = code, rows, columns
        self.sums = [[code.variable(code.vector, 0) for _ in columns] for _ in rows]

    def accumulate(self, left: Register, right: Register) -> None:
        code, vectors = self.code, self._vectors(right)
        for row, sums in zip(self.rows, self.sums, strict=True):
            number = self._broadcast(code.offset(left, row))
            for vector, total in zip(vectors, sums, strict=True):
                total.set(code.multiply_add(number, vector, total.get()))

    def sum_channels(
        self,
        filters: Filters,
        left: Register,
        right: Register,
        vector_stride: int,
        before_vector: Callable[[], None] = lambda: None,
        after_weights: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Over all input channels of one tap. The two hooks are for prefetching; the second is told how many floats."""
        code, lanes, columns, terms = self.code, self.code.lanes, filters.columns, self.TERMS
        whole, rest = divmod(filters.input_channels, lanes)
        for start, stop, width in ((0, whole, lanes), (whole, whole + 1, rest)):
            if start == stop or width == 0:
                continue
            unroll = max(number for number in range(terms, terms * UNROLL + 1, terms) if width % number == 0)
            with code.loop(start, stop) as vector:
                before_vector()
                with code.loop(0, width, unroll) as lane:
                    numbers = code.offset(left, vector * vector_stride + lane)
                    weights = code.offset(right, (vector * lanes + lane) * columns)
                    for step in range(0, unroll, terms):
                        self.accumulate(code.offset(numbers, step), code.offset(weights, step * columns))
                    after_weights(unroll * columns)

    def results(
        self, pointer: Register, rows: Sequence[int], columns: Sequence[int]
    ) -> Iterator[tuple[Register, Register]]:
        """Each sum, with its address in a matrix that has these offsets."""
        for row, totals in zip(rows, self._totals(), strict=True):
            for column, total in zip(columns, totals, strict=True):
                yield total, self.code.offset(pointer, row + column)

    def _vectors(self, right: Register) -> list[Register]:
        return [self.code.load(self.code.vector, self.code.offset(right, column)) for column in self.columns]

    def _broadcast(self, address: Register) -> Register:
        return self.code.splat(self.code.load(FLOAT, address))

    def _totals(self) -> Iterator[list[Register]]:
        return ([total.get() for total in sums] for sums in self.sums)


class _PairedTile(RegisterTile):
    """Broadcasts two neighbouring numbers at once, into even and odd lanes, so that a column takes two vectors.

    That halves the loads, of which a single column needs one for each multiply-add. No shuffle leaves its four lanes.
    """

    def __init__(self, code: Code, rows: Sequence[int], columns: Sequence[int]) -> None:
        super().__init__(code, rows, [column for column in columns for _ in range(2)])

    def _broadcast(self, address: Register) -> Register:
        code = self.code
        return code.convert("bitcast", code.splat(code.load(DOUBLE, address), code.lanes // 2), code.vector)

    def _shuffled(self, first: Register, second: Register, order: Sequence[int]) -> Register:
        """`order` picks from four lanes of the first and then four of the second."""
        lanes = self.code.lanes
        picks = [start + pick % 4 + pick // 4 * lanes for start in range(0, lanes, 4) for pick in order]
        return self.code.shuffle(first, second, picks)

    def _parted(self, sums: Sequence[Variable], *orders: Sequence[int]) -> list[list[Register]]:
        pairs = [(low.get(), high.get()) for low, high in zip(sums[::2], sums[1::2], strict=True)]
        return [[self._shuffled(*pair, order) for pair in pairs] for order in orders]


class TileOfPairedTerms(_PairedTile):
    """Takes two terms of each sum at a time. The second one's vectors lie `distance` after the first one's."""

    TERMS = 2

    def __init__(self, code: Code, rows: Sequence[int], columns: Sequence[int], distance: int) -> None:
        super().__init__(code, rows, columns)
        self._distance = distance

    def _vectors(self, right: Register) -> list[Register]:
        code, halves = self.code, []
        for column in self.columns[::2]:
            terms = [code.load(code.vector, code.offset(right, column + offset)) for offset in (0, self._distance)]
            halves += [self._shuffled(terms[0], terms[1], order) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return halves

    def _totals(self) -> Iterator[list[Register]]:
        for sums in self.sums:
            yield [even + odd for even, odd in zip(*self._parted(sums, (0, 2, 4, 6), (1, 3, 5, 7)), strict=True)]


class TileOfPairedRows(_PairedTile):
    """Each odd row's number must lie just after the even one's."""

    def __init__(self, code: Code, rows: Sequence[int], columns: Sequence[int]) -> None:
        super().__init__(code, rows[::2], columns)

    def _vectors(self, right: Register) -> list[Register]:
        code, halves = self.code, []
        for column, order in zip(self.columns, cycle(((0, 0, 2, 2), (1, 1, 3, 3)))):
            # x86 doubles lanes for free while it loads, unless LLVM lets two shuffles share one load.
            vector = code.assign(code.vector, f"load volatile {code.vector}, {code.offset(right, column)}, align 1")
            halves.append(self._shuffled(vector, vector, order))
        return halves

    def _totals(self) -> Iterator[list[Register]]:
        for sums in self.sums:
            yield from self._parted(sums, (0, 4, 2, 6), (1, 5, 3, 7))


def grid_offsets(extents: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [sum(map(int.__mul__, index, strides)) for index in product(*map(range, extents))]
