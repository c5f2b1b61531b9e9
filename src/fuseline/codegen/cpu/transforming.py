"""Code that applies Winograd's matrices to a tile, axis by axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, product

from fuseline.codegen.cpu.code import INDEX, Code, Index, Register, dot
from fuseline.codegen.cpu.winograd import Matrix, transpose

# Two passes stay in registers if so few vectors lie between them. What spills costs no more than a pass through memory.
MOST_BETWEEN_PASSES = 36


@dataclass(frozen=True)
class Grid:
    """Vectors along depth, height and width."""

    pointer: Register
    strides: Sequence[int]

    def at(self, index: Sequence[Index]) -> Register:
        return self.pointer.code.offset(self.pointer, dot(index, self.strides))

    def shifted(self, index: Sequence[Index]) -> "Grid":
        return Grid(self.at(index), self.strides)


def emit_transform(code: Code, matrices: Sequence[Matrix | None], source: Grid, work: Grid, destination: Grid) -> None:
    """Applies each axis's matrix in turn. Between passes the tile is in `work`, which may be either end."""
    extents = [1 if matrix is None else len(matrix[0]) for matrix in matrices]
    passes = [(axis, matrix) for axis, matrix in enumerate(matrices) if matrix is not None]
    while passes:
        is_small = len(passes) > 1 and len(passes[0][1]) * extents[passes[1][0]] <= MOST_BETWEEN_PASSES
        together, passes = dict(passes[: 1 + is_small]), passes[1 + is_small :]
        target = work if passes else destination
        # A line by itself would be too short a loop's body.
        inner = max(axis for axis in range(len(extents)) if axis not in together)
        lines = 1 if is_small else extents[inner]
        outer = [1 if axis in together or (axis == inner and not is_small) else n for axis, n in enumerate(extents)]
        with code.loops(outer) as index:
            reading, writing = source.shifted(index), target.shifted(index)
            for line in range(lines):
                corner = [line * (axis == inner) for axis in range(len(extents))]
                _in_registers(code, together, reading.shifted(corner), writing.shifted(corner))
        extents, source = [len(together[a]) if a in together else n for a, n in enumerate(extents)], target


def emit_row_of_transforms(
    code: Code, matrices: Sequence[Matrix], source: Grid, destination: Grid, tiles: Index, steps: tuple[int, int]
) -> None:
    """For tiles along the width, which lie `steps` apart: in the source's planes, and in the destination's floats.

    Neighbours overlap, and share the passes along depth and height. A ring holds a tile's planes after those.
    """
    *outer, along = matrices
    (depth, height), span = map(len, outer), len(along[0])
    strides = [height * code.lanes, code.lanes, depth * height * code.lanes]
    ring = Grid(code.allocate(code.vector, span * depth * height), strides)
    with code.loop(0, tiles) as tile:
        first = code.coerce(INDEX, tile * steps[0])
        with code.loop(code.select(first > 0, first + max(0, span - steps[0]), 0), first + span) as plane:
            half_done = ring.shifted([0, 0, plane % span])
            emit_transform(code, [*outer, None], source.shifted([0, 0, plane]), half_done, half_done)
        planes = [ring.shifted([0, 0, (first + plane) % span]) for plane in range(span)]
        result = Grid(code.offset(destination.pointer, tile * steps[1]), destination.strides)
        with code.loop(0, depth) as row:
            for line in range(height):
                values = [code.load(code.vector, plane.at([row, line, 0])) for plane in planes]
                for position, value in enumerate(_multiply(code, along, values)):
                    code.store(value, result.at([row, line, position]))


def _in_registers(code: Code, matrices: Mapping[int, Matrix], source: Grid, destination: Grid) -> None:
    """A line is loaded just before its first pass and stored just after its last, so that few vectors are alive."""
    extents = [len(matrices[axis][0]) if axis in matrices else 1 for axis in range(len(source.strides))]
    values: dict[tuple[int, ...], Register] = {}
    for axis, matrix in matrices.items():
        results = {}
        for corner in product(*(range(1 if other == axis else n) for other, n in enumerate(extents))):
            line = [(*corner[:axis], i, *corner[axis + 1 :]) for i in range(max(len(matrix), extents[axis]))]
            operands = [values[i] if values else code.load(code.vector, source.at(i)) for i in line[: extents[axis]]]
            for index, value in zip(line, _multiply(code, matrix, operands), strict=False):
                results[index] = value
                if axis == max(matrices):
                    code.store(value, destination.at(index))
        extents[axis], values = len(matrix), results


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
