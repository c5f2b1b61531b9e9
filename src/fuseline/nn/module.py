"""A module that can be made global by a method."""

from typing import TYPE_CHECKING, Any, Self

import torch

# DTensor takes a second to import, which those who never leave one process should not pay.
if TYPE_CHECKING:
    from fuseline.distributed import conversion, placements


class Module(torch.nn.Module):
    """A `torch.nn.Module` with `to_global` and `to_local` as methods. Their functions take any module."""

    def to_global(
        self,
        placement: "placements.placement | None" = None,
        sbp: "conversion.SbpChoice | None" = None,
        *,
        per_rank_statistics: bool | None = None,
        spatial: bool | None = None,
    ) -> Self:
        """Converts all parameters, gradients and buffers in place. See `fuseline.distributed.to_global`."""
        from fuseline.distributed import to_global

        return to_global(self, placement, sbp, per_rank_statistics=per_rank_statistics, spatial=spatial)

    def to_local(self) -> Self:
        """Keeps this rank's piece of each parameter, gradient and buffer."""
        from fuseline.distributed import to_local

        return to_local(self)

    def to_consistent(self, *arguments: Any, **keywords: Any) -> Self:
        """The old name of `to_global`."""
        from fuseline.distributed.conversion import warn_of_old_name

        warn_of_old_name()
        return self.to_global(*arguments, **keywords)
