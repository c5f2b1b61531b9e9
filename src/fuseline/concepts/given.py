"""What was said about one variable, once it has been read."""

import torch
from torch import Tensor

from fuseline.concepts.state_columns import UNSEEN


class Given:
    """A single row stands for all rows. A plate's members may take an axis after the rows."""

    position: int | None = None
    """That of the state, if one name was given for all rows. Indexing with it is faster than with a tensor."""

    def __init__(self, value: Tensor, present: Tensor, everywhere: bool, known: bool) -> None:
        self._parts: tuple[Tensor, Tensor] | None = value, present
        self.rows = value.shape[0]
        self.everywhere = everywhere
        """Whether all rows say something."""
        self.known = known
        """Whether all rows name one state or number."""

    @property
    def value(self) -> Tensor:
        """Rows first. A row that says nothing holds ones for a discrete variable, and zero for a continuous one."""
        return self._both()[0]

    @property
    def present(self) -> Tensor:
        """Which rows say something."""
        return self._both()[1]

    def _both(self) -> tuple[Tensor, Tensor]:
        assert self._parts is not None
        return self._parts

    @property
    def certain(self) -> Tensor:
        """The rows that leave a discrete variable only one state."""
        return self.present & ((self.value != 0).sum(-1) <= 1)

    def over(self, other: Tensor, own: Tensor | None = None) -> Tensor:
        """This value, or `own` in its place, in the rows that say something, and `other` in the rest."""
        return torch.where(self.present.unsqueeze(-1), self.value if own is None else own, other)

    def expected(self, numbers: Tensor) -> Tensor:
        """The mean of a number for each state, with all rows first. Zero in the rows that say nothing."""
        return (self.value * torch.where(self.present.unsqueeze(-1) & (self.value > 0), numbers, 0)).sum(-1)

    def unflatten(self, shape: torch.Size) -> "Given":
        """With these axes in place of the rows."""
        return Given(torch.unflatten(self.value, 0, shape), self.present.view(shape), self.everywhere, self.known)


class States(Given):
    """States by their positions. A loss and a small query need no more, so `value` is only made when it is read."""

    def __init__(self, positions: Tensor | int, count: int, like: Tensor, everywhere: bool = True) -> None:
        self._parts, self.positions, self._count, self._like = None, positions, count, like
        self.position, self.rows = (positions, 1) if isinstance(positions, int) else (None, positions.shape[0])
        self.everywhere = self.known = everywhere

    def _both(self) -> tuple[Tensor, Tensor]:
        if self._parts is None:
            positions, like = self.positions, self._like
            if isinstance(positions, int):
                one_hot = like.new_tensor([[state == positions for state in range(self._count)]])
                self._parts = one_hot, like.new_ones(1, dtype=torch.bool)
            else:
                absent, states = positions == UNSEEN, torch.arange(self._count, device=like.device)
                # Rows last in memory, as in a factor.
                allowed = (positions == states.view(-1, *[1] * positions.ndim)) | absent
                self._parts = allowed.to(like.dtype).movedim(0, -1), ~absent
        return self._parts

    def expected(self, numbers: Tensor) -> Tensor:
        if isinstance(self.positions, int) or self.rows != numbers.shape[0]:
            return super().expected(numbers)
        if self.everywhere:
            index = self.positions.unsqueeze(-1)
            # Backward keeps it, though it may be a buffer that the caller refills. A plate's is too large to copy idly.
            index = index.clone() if index.ndim == 2 or index.is_inference() else index
            return numbers.gather(-1, index).squeeze(-1)
        chosen = numbers.gather(-1, self.positions.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        return chosen.masked_fill(self.positions == UNSEEN, 0)

    def unflatten(self, shape: torch.Size) -> Given:
        assert isinstance(self.positions, Tensor)
        return States(self.positions.view(shape), self._count, self._like, self.everywhere)
