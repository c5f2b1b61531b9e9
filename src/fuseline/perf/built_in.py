"""What a profile holds, and the one that a machine starts with."""

from dataclasses import dataclass
from typing import NamedTuple

from fuseline.perf.processor import description, vector_unit
from fuseline.perf.work import Work

FAMILIES = ("convolution", "weight_gradient", "matrix_product", "norm", "pointwise")


class Ceilings(NamedTuple):
    """For one thread, while all are busy."""

    flops_per_second: float
    bytes_per_second: float


class Scores(NamedTuple):
    """Medians over the shapes of one family."""

    bandwidth_utilization: float
    compute_utilization: float
    model_accuracy: float


@dataclass(frozen=True)
class Profile:
    unit_seconds: Work
    ceilings: Ceilings
    scores: tuple[Scores, ...]
    """In the order of `FAMILIES`."""


# Each built-in profile was fitted on two cores. Conversions and launches are set to half their fitted values, which
# calibration takes on cold caches. This one is from a 2.0 GHz Skylake Xeon.
_SKYLAKE_UNITS = Work(
    multiply_adds=4.1e-10,
    crowded_loads=1e-11,
    tile_vectors=9.2e-10,
    loops=3.5e-09,
    transform_vectors=8.9e-10,
    pointwise_vectors=4.6e-10,
    gathered_numbers=3e-09,
    converted_numbers=2e-9,
    level2_bytes=3e-12,
    streamed_bytes=1.2e-11,
    spilled_bytes=3.5e-11,
    filter_bytes=5.1e-10,
    memory_bytes=1.9e-10,
    swept_bytes=1.2e-10,
    library_flops=1.8e-11,
    library_product_flops=1.3e-11,
    library_bytes=2.9e-10,
    fresh_bytes=3.6e-10,
    tasks=2.3e-7,
    launches=1e-4,
    library_calls=1.2e-4,
)
_SKYLAKE_SCORES = (
    Scores(0.05, 0.46, 0.90),
    Scores(0.04, 0.33, 0.92),
    Scores(0.08, 0.43, 0.92),
    Scores(0.41, 0.06, 0.70),
    Scores(0.68, 0.03, 0.91),
)
# And this one from a 2.6 GHz Ice Lake Xeon, which loads only one vector in a cycle.
_ICE_LAKE_UNITS = Work(
    multiply_adds=2.6e-10,
    crowded_loads=2.4e-10,
    tile_vectors=6.7e-10,
    loops=3.8e-09,
    transform_vectors=6.1e-10,
    pointwise_vectors=6.8e-10,
    gathered_numbers=2.6e-09,
    converted_numbers=8e-10,
    level2_bytes=3.4e-12,
    streamed_bytes=1.2e-11,
    spilled_bytes=2.1e-11,
    filter_bytes=2.9e-10,
    memory_bytes=7.7e-11,
    swept_bytes=6.8e-11,
    library_flops=1.8e-11,
    library_product_flops=9.7e-12,
    library_bytes=1.2e-10,
    fresh_bytes=1.5e-10,
    tasks=1.7e-07,
    launches=9.9e-05,
    library_calls=0.00011,
)
_ICE_LAKE_SCORES = (
    Scores(0.05, 0.33, 0.91),
    Scores(0.04, 0.29, 0.90),
    Scores(0.06, 0.43, 0.85),
    Scores(0.17, 0.02, 0.36),
    Scores(0.47, 0.02, 0.50),
)
# And this one from a Zen 1 EPYC, which takes a vector in two halves. So Winograd's larger tiles pay sooner.
_ZEN1_UNITS = Work(
    multiply_adds=3.5e-10,
    crowded_loads=1.7e-11,
    tile_vectors=4e-10,
    loops=1.6e-09,
    transform_vectors=4.4e-10,
    pointwise_vectors=3e-10,
    gathered_numbers=2.4e-09,
    converted_numbers=8.8e-10,
    level2_bytes=1.6e-12,
    streamed_bytes=2.1e-12,
    spilled_bytes=1.4e-11,
    filter_bytes=2.1e-10,
    memory_bytes=5e-11,
    swept_bytes=9.2e-11,
    library_flops=3.4e-11,
    library_product_flops=3.1e-11,
    library_bytes=7.9e-11,
    fresh_bytes=6.1e-11,
    tasks=1.4e-7,
    launches=4.8e-5,
    library_calls=7.5e-5,
)
_ZEN1_SCORES = (
    Scores(0.05, 0.72, 0.94),
    Scores(0.05, 0.66, 0.91),
    Scores(0.04, 0.77, 0.84),
    Scores(0.86, 0.23, 0.80),
    Scores(0.88, 0.08, 0.90),
)
# Zen 2 shares the family.
_ZEN1_FAMILY, _FIRST_ZEN2_MODEL = 23, 0x30

# And this one from a 2.45 GHz Zen 3 EPYC. Packed weights have the Zen 1's price, which a faster CPU does not exceed.
_ZEN_UNITS = Work(
    multiply_adds=2e-10,
    crowded_loads=1e-11,
    tile_vectors=7.3e-10,
    loops=1.2e-09,
    transform_vectors=5.1e-10,
    pointwise_vectors=4e-10,
    gathered_numbers=7.1e-10,
    converted_numbers=5.5e-10,
    level2_bytes=2.5e-12,
    streamed_bytes=3e-12,
    spilled_bytes=1e-11,
    filter_bytes=2.1e-10,
    memory_bytes=4.8e-11,
    swept_bytes=5.8e-11,
    library_flops=2.4e-11,
    library_product_flops=1.7e-11,
    library_bytes=5.3e-11,
    fresh_bytes=7e-11,
    tasks=1.1e-7,
    launches=5.5e-5,
    library_calls=9.8e-5,
)
_ZEN_SCORES = (
    Scores(0.03, 0.68, 0.89),
    Scores(0.03, 0.53, 0.88),
    Scores(0.04, 0.63, 0.81),
    Scores(0.27, 0.09, 0.89),
    Scores(0.49, 0.06, 0.56),
)

# And this one from a Zen 4 EPYC, on which PyTorch's matrix products reach only half of the peak.
_ZEN4_UNITS = Work(
    multiply_adds=3.4e-10,
    crowded_loads=1e-11,
    tile_vectors=2.1e-09,
    loops=1.7e-09,
    transform_vectors=8.1e-10,
    pointwise_vectors=2.1e-10,
    gathered_numbers=1.7e-09,
    converted_numbers=8.3e-10,
    level2_bytes=1.3e-12,
    streamed_bytes=7.1e-12,
    spilled_bytes=1.1e-11,
    filter_bytes=2.6e-10,
    memory_bytes=9.6e-11,
    swept_bytes=4.7e-11,
    library_flops=1.35e-11,
    library_product_flops=2e-11,
    library_bytes=8.4e-11,
    fresh_bytes=2.3e-10,
    tasks=1.6e-7,
    launches=6.5e-5,
    library_calls=1.4e-4,
)
_ZEN4_SCORES = (
    Scores(0.05, 0.84, 0.90),
    Scores(0.04, 0.68, 0.86),
    Scores(0.04, 0.68, 0.86),
    Scores(0.55, 0.17, 0.82),
    Scores(0.97, 0.10, 0.72),
)

# And this one from a Zen 5 EPYC, whose vector units are twice as wide. Its conversions and launches are as fitted.
_ZEN5_UNITS = Work(
    multiply_adds=1.5e-10,
    crowded_loads=1e-11,
    tile_vectors=5e-10,
    loops=8.8e-10,
    transform_vectors=3.1e-10,
    pointwise_vectors=1.4e-10,
    gathered_numbers=8.5e-10,
    converted_numbers=4.2e-10,
    level2_bytes=6e-13,
    streamed_bytes=3.2e-12,
    spilled_bytes=8.4e-12,
    filter_bytes=1.5e-10,
    memory_bytes=4.2e-11,
    swept_bytes=4.8e-11,
    library_flops=6.3e-12,
    library_product_flops=1.4e-11,
    library_bytes=6.5e-11,
    fresh_bytes=1.1e-10,
    tasks=8.3e-08,
    launches=6.1e-05,
    library_calls=1e-4,
)
_ZEN5_SCORES = (
    Scores(0.09, 0.99, 0.92),
    Scores(0.08, 0.97, 0.83),
    Scores(0.05, 0.56, 0.89),
    Scores(0.35, 0.09, 0.92),
    Scores(0.85, 0.07, 0.86),
)
_ZEN5_FAMILY = 26


def _built_in(unit: str) -> Profile:
    """Our work is counted in vectors and PyTorch's in FLOPs, so the two only compare at the right vector width."""
    is_amd = description().get("vendor_id") == "AuthenticAMD"
    family, model = (int(description().get(key, 0)) if is_amd else 0 for key in ("cpu family", "model"))
    if unit == "avx2" and family == _ZEN1_FAMILY and model < _FIRST_ZEN2_MODEL:
        return Profile(_ZEN1_UNITS, Ceilings(3.5e10, 9.6e9), _ZEN1_SCORES)
    if unit == "avx512" and is_amd:
        if family >= _ZEN5_FAMILY:
            return Profile(_ZEN5_UNITS, Ceilings(7.2e10, 1.8e10), _ZEN5_SCORES)
        return Profile(_ZEN4_UNITS, Ceilings(4.6e10, 1.4e10), _ZEN4_SCORES)
    if unit == "avx512" and "avx512_vbmi2" in description().get("flags", "").split():
        return Profile(_ICE_LAKE_UNITS, Ceilings(1.1e11, 1.6e10), _ICE_LAKE_SCORES)
    if unit == "avx512":
        return Profile(_SKYLAKE_UNITS, Ceilings(6.6e10, 9e9), _SKYLAKE_SCORES)
    slower = 1 if unit == "avx2" else 2
    units = _ZEN_UNITS._replace(
        library_flops=slower * _ZEN_UNITS.library_flops, library_product_flops=slower * _ZEN_UNITS.library_product_flops
    )
    return Profile(units, Ceilings(5.8e10 / slower, 2e10), _ZEN_SCORES)


BUILT_IN = _built_in(vector_unit())
