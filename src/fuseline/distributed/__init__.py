"""Global tensors: one logical tensor, or one model, across the processes that `torchrun` starts."""

from fuseline.process import require_pytorch

require_pytorch(__name__)

from fuseline.distributed import operators, sbp, world
from fuseline.distributed.conversion import to_consistent, to_global, to_local
from fuseline.distributed.placements import placement

world.on_start.append(operators.register)

__all__ = ["placement", "sbp", "to_consistent", "to_global", "to_local"]
