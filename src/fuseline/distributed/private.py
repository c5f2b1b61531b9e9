"""What global tensors need of PyTorch that it does not promise."""

import sys
import traceback

from torch.optim import Optimizer

_AROUND_STEP = Optimizer.profile_hook_step(lambda: None).__code__
"""The wrapper that walks the table of hooks, and then takes the step."""


def is_any_optimizer_stepping() -> bool:
    """On any thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is _AROUND_STEP for stack in stacks for frame, _ in stack)
