"""Conditionals that take their parents one by one, and those that size themselves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.concepts.logarithms import log, tolerance
from fuseline.concepts.variables import Discrete, Variable


class Conditional(nn.Module):
    """The base of a module that wants its parents apart, where any other module gets them joined.

    `forward` receives one tensor for each parent, rows first; a discrete parent comes as the probabilities of all its
    states. For a discrete variable it returns a log-probability for every state, which need not be normalised.
    """


class Table(Conditional):
    """A conditional probability table, with an axis for each parent and a last one for the variable's own states.

    It can be trained. Its parameter holds logits, so it stays a distribution, and its zeros stay zero.
    """

    forbidden: Tensor

    def __init__(self, probabilities: Tensor | Sequence[Any], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        table = torch.as_tensor(probabilities, dtype=dtype).detach()
        table = table if table.is_floating_point() else table.to(torch.get_default_dtype())
        if table.ndim == 0:
            raise ValueError(f"a table has a probability for each state, not the single number {table.item():g}")
        wrong = ~((table >= 0).all(-1) & ((table.sum(-1) - 1).abs() <= tolerance(table.dtype)))
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            raise ValueError(
                f"a table's last axis holds probabilities that add up to 1, but at {list(place)} it holds "
                f"{table[place].tolist()}"
            )
        # A mask, because weight decay would turn a logit of minus infinity into NaN.
        self.register_buffer("forbidden", table == 0)
        self.logits = nn.Parameter(table.masked_fill(self.forbidden, 1).log())

    @property
    def log_probabilities(self) -> Tensor:
        return self.logits.masked_fill(self.forbidden, -math.inf).log_softmax(-1)

    @property
    def probabilities(self) -> Tensor:
        return self.log_probabilities.exp()

    def forward(self, *parents: Tensor) -> Tensor:
        """Averages over uncertain parents as though they were independent."""
        table = self.probabilities.unsqueeze(0)
        for parent in parents:
            table = torch.einsum("rk,rk...->r...", parent.to(table.dtype), table)
        return log(table)

    def extra_repr(self) -> str:
        return "×".join(map(str, self.logits.shape))


class Constant(nn.Module):
    """Learned numbers for a variable without parents. They start at zero."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self) -> Tensor:
        return self.bias


class Lazy(nn.Module):
    """A conditional that the network builds once it knows the sizes, as `make(inputs, outputs, **options)`.

    `Lazy(nn.Linear)` is a linear layer, and `Lazy(Table)` a table of equal probabilities. Any other becomes a learned
    vector where there are no parents to read.
    """

    def __init__(self, make: Callable[..., nn.Module], **options: Any) -> None:
        super().__init__()
        if isinstance(make, nn.Module) or not callable(make):
            raise TypeError(f"Lazy takes a class such as nn.Linear, or a function of two sizes, not {make!r}")
        self.make, self.options = make, options

    def build(self, parents: Sequence[Variable], variable: Variable) -> nn.Module:
        if self.make is Table:
            shape = []
            for member in (*parents, variable):
                if not isinstance(member, Discrete):
                    raise ValueError(f"a table needs states, and {member.name!r} has none; use Lazy(nn.Linear)")
                shape.append(len(member.states))
            return Table(torch.full(shape, 1 / shape[-1], dtype=self.options.get("dtype")), **self.options)
        if not parents:
            return Constant(variable.outputs)
        module = self.make(sum(parent.width for parent in parents), variable.outputs, **self.options)
        if not isinstance(module, nn.Module):
            raise TypeError(f"Lazy made a {type(module).__name__} for {variable.name!r}, not an nn.Module")
        return module
