"""Signs in a file's tensors that a run will not resume well."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_MOMENT_NAMES = (("moment_1", "moment_2"), ("exp_avg", "exp_avg_sq"))


@dataclass(frozen=True)
class Health:
    """Counts of elements."""

    nan: int
    infinite: int
    underflowed: int


def health_of(tensors: Mapping[str, Tensor]) -> dict[str, Health]:
    underflowed = underflowed_moments(tensors)
    counts = {identity: _not_finite(tensor) for identity, tensor in {id(t): t for t in tensors.values()}.items()}
    return {name: Health(*counts[id(tensor)], underflowed.get(name, 0)) for name, tensor in tensors.items()}


def _not_finite(tensor: Tensor) -> tuple[int, int]:
    if not tensor.is_floating_point() and not tensor.is_complex():
        return 0, 0
    # Few operators take 8-bit floats.
    values = tensor.float() if tensor.itemsize == 1 else tensor
    return int(values.isnan().count_nonzero()), int(values.isinf().count_nonzero())


def underflowed_moments(tensors: Mapping[str, Any]) -> dict[str, int]:
    """For each of Adam's second moments, the elements that are zero while the first moment is not."""
    counts = {}
    for name, second in tensors.items():
        for first_name, second_name in _MOMENT_NAMES:
            first = tensors.get(name.removesuffix(second_name) + first_name) if name.endswith(second_name) else None
            if isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape:
                counts[name] = int(((second == 0) & (first != 0)).sum())
    return counts
