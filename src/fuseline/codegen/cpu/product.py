"""The register-tile matrix product that every dense convolution ends in."""

from collections.abc import Iterator, Sequence
from itertools import product

from fuseline.codegen.cpu.code import FLOAT, Code, Register


class RegisterTile:
    """Sums of outer products: a broadcast number for each row, times a vector for each column.

    Rows and columns are constant offsets from two moving pointers, so any layout costs the same.
    """

    def __init__(self, code: Code, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.code, self.rows, self.columns = code, rows, columns
        self.sums = [[code.variable(code.vector, 0) for _ in columns] for _ in rows]

    def accumulate(self, left: Register, right: Register) -> None:
        code = self.code
        vectors = [code.load(code.vector, code.offset(right, column)) for column in self.columns]
        for row, sums in zip(self.rows, self.sums, strict=True):
            number = code.splat(code.load(FLOAT, code.offset(left, row)))
            for vector, total in zip(vectors, sums, strict=True):
                total.set(code.multiply_add(number, vector, total.get()))

    def results(
        self, pointer: Register, rows: Sequence[int], columns: Sequence[int]
    ) -> Iterator[tuple[Register, Register]]:
        """Each sum, with its address in a matrix that has these offsets."""
        for row, sums in zip(rows, self.sums, strict=True):
            for column, total in zip(columns, sums, strict=True):
                yield total.get(), self.code.offset(pointer, row + column)


def grid_offsets(extents: Sequence[int], strides: Sequence[int]) -> list[int]:
    return [sum(map(int.__mul__, index, strides)) for index in product(*map(range, extents))]
