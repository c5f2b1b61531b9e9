"""The global random number generators of PyTorch, Python and NumPy."""

import random
from typing import Any

import numpy
import torch

from fuseline.record.errors import RecordError, warn


def generator_states() -> dict[str, Any]:
    version, words, next_gaussian = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        # Asking would start CUDA in a process that has no use for it.
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "python": [version, numpy.array(words, numpy.uint32), next_gaussian],
        "numpy": numpy.random.get_state(legacy=False),
    }


def set_generator_states(states: dict[str, Any]) -> None:
    try:
        version, words, next_gaussian = states["python"]
        random.setstate((version, tuple(words.tolist()), next_gaussian))
        numpy.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"].clone())
        for device, state in zip(range(torch.cuda.device_count()), states["cuda"], strict=False):
            torch.cuda.set_rng_state(state.clone(), device)
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise RecordError(f"its random state does not fit ({error}); load it with rng=False") from error
    if len(states["cuda"]) > torch.cuda.device_count():
        warn(f"the record has the random state of {len(states['cuda'])} GPUs, and this machine has fewer")
