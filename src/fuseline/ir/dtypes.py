"""The types of numbers, under the names that NumPy and PyTorch share."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    itemsize: int

    def __str__(self) -> str:
        return self.name


FLOAT16, BFLOAT16 = DType("float16", 2), DType("bfloat16", 2)
FLOAT32, FLOAT64 = DType("float32", 4), DType("float64", 8)
BOOL, UINT8, INT16, INT64 = DType("bool", 1), DType("uint8", 1), DType("int16", 2), DType("int64", 8)
OPAQUE = DType("opaque", 1)
"""Of what is only passed along: the mesh of a global tensor, or an array whose shape depends on the data."""
