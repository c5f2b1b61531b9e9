"""Winograd's transforms: exact matrices, and code that applies them axis by axis.

F(m, r) gives m outputs of an r-tap filter as  output @ ((filter @ w) * (input @ x)),  with m + r - 1
multiplications. The matrices follow from evaluating polynomials at a few points and at infinity.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import pairwise
from math import prod

from fuseline.codegen.cpu.code import Code, Register, dot
from fuseline.ir.kernels import Tiled
from fuseline.ir.tiling import Piece

Row = tuple[Fraction, ...]
Matrix = tuple[Row, ...]

# The finite points, by the size of the transformed tile. In 3D, ±2/3 and ±3/2 give a third of the error
# of the usual ±1 and ±2.
POINTS = {
    3: (Fraction(0), Fraction(1)),
    4: (Fraction(0), Fraction(1), Fraction(-1)),
    5: (Fraction(0), Fraction(1), Fraction(-1), Fraction(1, 2)),
    6: (Fraction(0), Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)),
}


@dataclass(frozen=True)
class Transforms:
    input: Matrix
    filter: Matrix
    output: Matrix


@cache
def transforms(pieces: tuple[Piece, ...]) -> Transforms:
    """Each piece has positions of its own in the transformed tile, and the pieces' outputs add up."""
    own = [_of_one_piece(len(piece.outputs), len(piece.taps)) for piece in pieces]

    def stacked(matrices: list[Matrix], places: list[range]) -> Matrix:
        columns = range(max(each[-1] for each in places) + 1)
        return tuple(
            tuple(row[each.index(column)] if column in each else Fraction(0) for column in columns)
            for matrix, each in zip(matrices, places, strict=True)
            for row in matrix
        )

    return Transforms(
        input=stacked([each.input for each in own], [piece.inputs for piece in pieces]),
        filter=stacked([each.filter for each in own], [piece.taps for piece in pieces]),
        output=transpose(stacked([transpose(each.output) for each in own], [piece.outputs for piece in pieces])),
    )


def input_matrices(kernel: Tiled) -> list[Matrix | None]:
    return [transforms(axis.pieces).input if axis.pieces else None for axis in kernel.cuts]


def output_matrices(kernel: Tiled) -> list[Matrix | None]:
    return [transforms(axis.pieces).output if axis.pieces else None for axis in kernel.cuts]


def gradient_matrices(kernel: Tiled) -> list[Matrix | None]:
    """From the outputs' gradient to the positions."""
    return [matrix and transpose(matrix) for matrix in output_matrices(kernel)]


def _of_one_piece(tile: int, taps: int) -> Transforms:
    if taps == 1:
        identity = tuple(tuple(Fraction(row == column) for column in range(tile)) for row in range(tile))
        return Transforms(identity, ((Fraction(1),),) * tile, identity)
    points = POINTS[tile + taps - 1]
    others = [[other for other in points if other != point] for point in points]

    def powers(length: int) -> Matrix:
        at_infinity = tuple(Fraction(power == length - 1) for power in range(length))
        return (*(tuple(point**power for power in range(length)) for point in points), at_infinity)

    scales = [prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    return Transforms(
        input=(*((*_polynomial(rest), Fraction(0)) for rest in others), _polynomial(points)),
        filter=tuple(tuple(x / scale for x in row) for row, scale in zip(powers(taps), [*scales, 1], strict=True)),
        output=transpose(powers(tile)),
    )


def sum_of_taps(pieces: tuple[Piece, ...], taps: Collection[int]) -> Row:
    """The factors with which a transformed filter's positions add up to the sum of these taps.

    A piece's positions are values of the polynomial that has its taps as coefficients, so Lagrange's formula gives
    them back. The whole sum is its value at one, and the points nearest to that lose the fewest digits.
    """
    factors: list[Fraction] = []
    for piece in pieces:
        if len(piece.taps) == 1:
            factors += [Fraction(point == 0 and piece.taps[0] in taps) for point in range(len(piece.inputs))]
            continue
        points = POINTS[len(piece.inputs)]
        nearest = sorted(points, key=lambda point: abs(point - 1))[: len(piece.taps)]
        for point in points:
            basis = _polynomial([other for other in nearest if other != point])
            share = sum(c for tap, c in zip(piece.taps, basis, strict=True) if tap in taps) if point in nearest else 0
            # What is left of the filter transform's scale, once the basis has its own.
            factors.append(Fraction(share) * prod(point - other for other in points if other not in nearest))
        factors.append(Fraction(0))
    return tuple(factors)


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _polynomial(roots: Sequence[Fraction]) -> Row:
    """Coefficients, lowest power first."""
    zero, result = Fraction(0), [Fraction(1)]
    for root in roots:
        result = [lower - root * same for lower, same in zip([zero, *result], [*result, zero], strict=True)]
    return tuple(result)


@dataclass(frozen=True)
class Grid:
    """Vectors along depth, height and width."""

    pointer: Register
    strides: Sequence[int]


def emit_transform(code: Code, matrices: Sequence[Matrix | None], source: Grid, work: Grid, destination: Grid) -> None:
    """Applies each axis's matrix in turn. Between passes the tile is in `work`, which may be either end."""
    extents = [1 if matrix is None else len(matrix[0]) for matrix in matrices]
    passes = [(axis, matrix) for axis, matrix in enumerate(matrices) if matrix is not None]
    for number, (axis, matrix) in enumerate(passes, 1):
        target = destination if number == len(passes) else work
        extents[axis] = 1
        *outer, inner = [other for other in range(len(extents)) if other != axis]
        with code.loops([extents[other] for other in outer]) as indices:
            reading, writing = (
                code.offset(grid.pointer, dot(indices, [grid.strides[other] for other in outer]))
                for grid in (source, target)
            )
            for line in range(extents[inner]):
                offsets = (line * source.strides[inner] + i * source.strides[axis] for i in range(len(matrix[0])))
                values = [code.load(code.vector, code.offset(reading, offset)) for offset in offsets]
                for i, value in enumerate(_multiply(code, matrix, values)):
                    code.store(value, code.offset(writing, line * target.strides[inner] + i * target.strides[axis]))
        extents[axis], source = len(matrix), target


Terms = list[tuple[Fraction, Register]]


def _multiply(code: Code, matrix: Matrix, values: list[Register]) -> list[Register]:
    """matrix @ values. The points come in ± pairs, so rows or columns do too, and each pair shares its work."""
    if pairs := _mirrored_pairs(transpose(matrix)):
        rows, values = [list(row) for row in matrix], list(values)
        for first, second in pairs:
            values[first], values[second] = values[first] + values[second], values[first] - values[second]
            for row in rows:
                row[first], row[second] = (row[first] + row[second]) / 2, (row[first] - row[second]) / 2
        return [_combine(code, list(zip(row, values, strict=True))) for row in rows]
    results: dict[int, Register] = {}
    for first, second in _mirrored_pairs(matrix):
        entries = list(zip(matrix[first], matrix[second], values, strict=True))
        shared = _combine(code, [(a, value) for a, b, value in entries if a == b])
        opposed = [(a, value) for a, b, value in entries if a != b]
        scale = opposed[-1][0]
        difference = _combine(code, [(a / scale, value) for a, value in opposed])
        for index, sign in ((first, 1), (second, -1)):
            results[index] = _combine(code, [(Fraction(1), shared), (sign * scale, difference)])
    return [
        results[index] if index in results else _combine(code, list(zip(row, values, strict=True)))
        for index, row in enumerate(matrix)
    ]


def _mirrored_pairs(rows: Matrix) -> list[tuple[int, int]]:
    """The rows of the points p and -p: neighbours that differ, but only in signs."""
    pairs: list[tuple[int, int]] = []
    for index, (first, second) in enumerate(pairwise(rows) if len(rows) >= len(rows[0]) else ()):
        ratios = {a / b if b else None for a, b in zip(first, second, strict=True) if a or b}
        if ratios == {1, -1} and not (pairs and pairs[-1][1] == index):
            pairs.append((index, index + 1))
    return pairs


def _combine(code: Code, terms: Terms) -> Register:
    # Starting from a term with coefficient one saves a multiplication.
    (coefficient, value), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = value * float(coefficient)
    for coefficient, value in rest:
        if abs(coefficient) == 1:
            total = total + value if coefficient > 0 else total - value
        else:
            total = code.multiply_add(value, float(coefficient), total)
    return total
