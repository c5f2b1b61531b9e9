"""Winograd's transforms, as exact matrices.

F(m, r) gives m outputs of an r-tap filter as  output @ ((filter @ w) * (input @ x)),  with m + r - 1
multiplications. The matrices follow from evaluating polynomials at a few points and at infinity.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from math import prod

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
