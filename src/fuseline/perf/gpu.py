"""An NVIDIA GPU as the planner sees it. Its speeds follow from what the driver reports, with no timing."""

from dataclasses import dataclass

from fuseline.perf.built_in import BUILT_IN, Ceilings, Profile
from fuseline.perf.machine import CPU, Machine, Target

MASK_BITS, REGISTERS = 8, 255
# Measured on an H200: a copy's share of the memory bus, and a launch from Python.
BUS_EFFICIENCY, LAUNCH_SECONDS = 0.88, 3e-5
# An assumption: how much faster than the plain float32 units PyTorch's convolutions and products are.
TENSOR_CORE_GAIN = 4


@dataclass(frozen=True)
class Card:
    capability: int
    """As in sm_90."""
    multiprocessors: int
    level2_bytes: int
    hertz: float
    bus_bytes_per_second: float


H100 = Card(90, 132, 50 << 20, 1.98e9, 3.35e12)


def describe_card(card: Card, device: str) -> Machine:
    """A multiprocessor takes a thread's place, so unit times and ceilings are for one of them."""
    numbers_per_second = card.hertz * (64 if card.capability == 80 else 128)
    ceilings = Ceilings(2 * numbers_per_second, BUS_EFFICIENCY * card.bus_bytes_per_second / card.multiprocessors)
    byte = 1 / ceilings.bytes_per_second
    units = BUILT_IN.unit_seconds._replace(
        pointwise_vectors=MASK_BITS / numbers_per_second,
        gathered_numbers=1 / card.hertz,
        # Shared memory does the transposing.
        converted_numbers=byte,
        level2_bytes=byte / 2,
        memory_bytes=byte,
        swept_bytes=byte,
        library_flops=1 / (TENSOR_CORE_GAIN * ceilings.flops_per_second),
        library_product_flops=1 / (TENSOR_CORE_GAIN * ceilings.flops_per_second),
        library_bytes=byte,
        # PyTorch's allocator keeps a GPU's memory.
        fresh_bytes=0,
        tasks=1 / card.hertz,
        launches=LAUNCH_SECONDS,
        library_calls=LAUNCH_SECONDS,
    )
    target = Target(f"sm_{card.capability}", MASK_BITS, REGISTERS)
    share = card.level2_bytes // card.multiprocessors
    profile = Profile(units, ceilings, BUILT_IN.scores)
    return Machine(target, card.multiprocessors, 128 << 10, share, card.level2_bytes, profile, device)


STAND_INS = {"sm_90": describe_card(H100, CPU)}
"""An H100, whose kernels Triton's interpreter runs on CPU tensors."""
