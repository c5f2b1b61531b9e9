"""The physical terms in which all work is counted."""

from typing import NamedTuple

from fuseline.ir.terms import Function

FLOAT_BYTES = 4
TRANSPOSED_SHARE = 0.25
"""What a number that is transposed in registers costs, beside one that is gathered."""


def transposed_numbers(voxels: float, step: int, lanes: int) -> float:
    """What one channel's row in a plane costs, in gathered numbers. Its last square is mostly ragged."""
    if step >= lanes:
        return voxels
    return TRANSPOSED_SHARE * lanes * -(-voxels // ((lanes - 1) // step + 1))


class Work(NamedTuple):
    """Totals over all threads. A profile holds one of these too, with the seconds that one unit of each takes."""

    multiply_adds: float = 0
    """Vector instructions in matrix products, counting the slots that a poor register tile leaves empty."""
    crowded_loads: float = 0
    """Their loads beyond one for every two of those, on which a core with a single port for vectors waits."""
    tile_vectors: float = 0
    """Sums that register tiles start and write out."""
    loops: float = 0
    """Short inner loops entered."""
    transform_vectors: float = 0
    """Vectors that Winograd's passes load and store."""
    pointwise_vectors: float = 0
    """Vector instructions in prologues, epilogues and sweeps."""
    gathered_numbers: float = 0
    """Weights and partial sums, read or written one number at a time."""
    converted_numbers: float = 0
    """Numbers of a field that is read or written across its layout."""
    level2_bytes: float = 0
    streamed_bytes: float = 0
    """Weights and halos that come again from beyond the second-level cache, in order and prefetched."""
    spilled_bytes: float = 0
    """Scratch memory and sums that have left the second-level cache before they are used again."""
    filter_bytes: float = 0
    """Packed weights written, or shares of their gradient read."""
    memory_bytes: float = 0
    """Fields that a convolution reads and writes, a short row at a time."""
    swept_bytes: float = 0
    """Fields that a sweep streams to and from memory."""
    library_flops: float = 0
    """Arithmetic in PyTorch's convolutions."""
    library_product_flops: float = 0
    """Arithmetic in PyTorch's matrix products."""
    library_bytes: float = 0
    """Operands and results of PyTorch's operators."""
    fresh_bytes: float = 0
    """Results that PyTorch allocates anew, and so pays page faults for. Ours come from the pool."""
    tasks: float = 0
    """The equal pieces in which threads take the work. Zero says that it divides evenly."""
    launches: float = 0
    library_calls: float = 0


class Demand(NamedTuple):
    """What one kernel or operator asks of the machine."""

    work: Work
    flops: float
    """The arithmetic that is really done, which for Winograd is less than the definition's."""
    moved_bytes: float
    """Each operand and result, once."""


# Roughly, in the time of a multiply-add.
_INSTRUCTIONS = {Function.DIVIDE: 6, Function.SQRT: 8, Function.RSQRT: 14, Function.EXP: 20, Function.LOG: 30}


def instruction_count(function: Function) -> int:
    return 0 if function is Function.COPY else _INSTRUCTIONS.get(function, 1)
