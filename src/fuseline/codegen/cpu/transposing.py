"""Reads and writes vectors whose lanes lie in *planes* apart, as a contiguous tensor's channels and a weight's do.

A gather or a scatter takes a cycle or more for each lane. Here a square of lanes and places is turned in registers.
"""

from typing import NamedTuple

from fuseline.codegen.cpu.code import INDEX, Code, Index, Register


class Planes(NamedTuple):
    """One for each lane, from `first` up to `stop`."""

    corner: Register
    stride: int
    first: Index
    stop: Index


def places_in_square(lanes: int, step: int) -> int:
    return (lanes - 1) // step + 1


def read_square(code: Code, planes: Planes, count: Index, step: int, ahead: int, vectors: Register) -> None:
    """`count` places that lie `step` apart become a vector each. There is room for `places_in_square` of them."""
    rows = [code.constant(code.vector, 0)] * code.lanes
    for plane, (address, mask) in enumerate(_rows(code, planes, count, step)):
        rows[plane] = code.load(code.vector, address, mask)
        code.prefetch(code.offset(address, ahead), level=2)
    for place, value in enumerate(_transposed(code, rows)[::step]):
        code.store(value, code.offset(vectors, place * code.lanes))


def write_square(code: Code, planes: Planes, count: Index, step: int, ahead: int, vectors: Register) -> None:
    """The reverse. What lies between the places stays as it is."""
    rows = [code.constant(code.vector, 0)] * code.lanes
    for place in range(places_in_square(code.lanes, step)):
        rows[place * step] = code.load(code.vector, code.offset(vectors, place * code.lanes))
    for value, (address, mask) in zip(_transposed(code, rows), _rows(code, planes, count, step), strict=False):
        code.store(value, address, mask)
        code.prefetch(code.offset(address, ahead), level=2)


def _rows(code: Code, planes: Planes, count: Index, step: int) -> list[tuple[Register, Register]]:
    inside, rows = code.lanes_below((count - 1) * step + 1), []
    if step > 1:
        inside &= code.constant(inside.type, [lane % step == 0 for lane in range(code.lanes)])
    for plane in range(min(planes.stop, code.lanes) if isinstance(planes.stop, int) else code.lanes):
        mask = inside
        if not isinstance(planes.stop, int):
            mask = code.select(planes.stop > plane, mask, 0)
        if planes.first != 0:
            mask = code.select(code.coerce(INDEX, planes.first) <= plane, mask, 0)
        rows.append((code.offset(planes.corner, plane * planes.stride), mask))
    return rows


def _transposed(code: Code, rows: list[Register]) -> list[Register]:
    """Each round swaps one bit of the row's number with the same bit of the lane's."""
    lanes, rows, bit = code.lanes, list(rows), 1
    while bit < lanes:
        low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        orders = [[lane + shift for lane in low] for shift in (0, bit)]
        for first in (row for row in range(lanes) if not row & bit):
            rows[first], rows[first + bit] = (code.shuffle(rows[first], rows[first + bit], order) for order in orders)
        bit *= 2
    return rows
