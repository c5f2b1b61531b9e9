"""Reads and writes a field that lies in planes, for a body whose vectors run along the channels.

A gather or a scatter takes a cycle or more for each lane. Here a square of channels and voxels is turned in registers.
"""

from fuseline.codegen.cpu.code import INDEX, Code, Index, Register


class Squares:
    """For one access: a square for each of the vectors of channels that are taken together, by [voxel][channel]."""

    def __init__(self, code: Code, vectors: int, most_channels: int, plane_stride: int) -> None:
        self._code, self._vectors, self._stride = code, vectors, plane_stride
        self._planes = min(most_channels, code.lanes)
        self._memory = code.allocate(code.vector, vectors * code.lanes)

    def at(self, vector: Index, voxel: Index) -> Register:
        return self._code.offset(self._memory, (vector * self._code.lanes + voxel) * self._code.lanes)

    def read(self, corner: Register, channels: Index | None, voxels: Index, ahead: int) -> None:
        """`channels` is how many there are from the corner on, or None for enough."""
        code = self._code
        with code.loop(0, self._vectors) as vector:
            rows = [code.constant(code.vector, 0)] * code.lanes
            for plane, (address, mask) in enumerate(self._rows(corner, vector, channels, voxels)):
                rows[plane] = code.load(code.vector, address, mask)
                code.prefetch(code.offset(address, ahead), level=2)
            for voxel, value in enumerate(_transposed(code, rows)):
                code.store(value, self.at(vector, voxel))

    def write(self, corner: Register, channels: Index | None, voxels: Index, ahead: int) -> None:
        code = self._code
        with code.loop(0, self._vectors) as vector:
            rows = _transposed(code, [code.load(code.vector, self.at(vector, voxel)) for voxel in range(code.lanes)])
            for value, (address, mask) in zip(rows, self._rows(corner, vector, channels, voxels), strict=False):
                code.store(value, address, mask)
                code.prefetch(code.offset(address, ahead), level=2)

    def _rows(
        self, corner: Register, vector: Index, channels: Index | None, voxels: Index
    ) -> list[tuple[Register, Register]]:
        code, first = self._code, vector * self._code.lanes
        inside, start, rows = code.lanes_below(voxels), code.offset(corner, first * self._stride), []
        for plane in range(self._planes):
            exists = None if channels is None else code.coerce(INDEX, channels - first) > plane
            mask = inside if exists is None else code.select(exists, inside, 0)
            rows.append((code.offset(start, plane * self._stride), mask))
        return rows


def _transposed(code: Code, rows: list[Register]) -> list[Register]:
    """Each round swaps one bit of the row's number with the same bit of the lane's."""
    lanes, rows, bit = code.lanes, list(rows), 1
    while bit < lanes:
        low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        orders = [code.constant(code.vector.of("i32"), [lane + shift for lane in low]) for shift in (0, bit)]
        for first in (row for row in range(lanes) if not row & bit):
            pair = f"shufflevector {rows[first]}, {rows[first + bit]}"
            rows[first], rows[first + bit] = (code.assign(code.vector, f"{pair}, {order}") for order in orders)
        bit *= 2
    return rows
