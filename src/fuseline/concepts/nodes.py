"""The parts of a network: a variable with its conditional, and an undirected potential."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.concepts.conditionals import Conditional, Lazy
from fuseline.concepts.names import as_names, listing, require_distinct, require_order
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Discrete, Embedding, Variable


class Node(nn.Module):
    """A variable, its parents' names, and the conditional that predicts it from them.

    The conditional is a `Table`, a `Conditional`, or any other module. Such a module receives one parent as it is, or
    several flattened and joined in this order, and returns `variable.outputs` numbers a row. A node without a
    conditional is an input, which every query that depends on it must give, unless it has states and a
    `Potential` weighs them.
    """

    def __init__(
        self, variable: Variable, parents: str | Iterable[str] = (), conditional: nn.Module | None = None
    ) -> None:
        super().__init__()
        if not isinstance(variable, Variable):
            raise TypeError(f"a node starts with a variable, such as Binary('smoker'), not with {variable!r}")
        if not isinstance(conditional, nn.Module | None):
            raise TypeError(
                f"the conditional of {variable.name!r} is a {type(conditional).__name__}; give a Table or an "
                "nn.Module, or Lazy(nn.Linear) for a layer that sizes itself"
            )
        require_order(parents, f"the parents of {variable.name!r}")
        self.variable, self.parents, self.conditional = variable, as_names(parents), conditional
        require_distinct(self.parents, f"the parents of {variable.name!r}")
        if self.parents and conditional is None:
            raise ValueError(f"{variable.name!r} has parents, so it needs a conditional")
        if conditional is not None and variable.outputs < 1:
            raise ValueError(f"{variable} has nothing to predict; give it a size of at least 1")

    def forward(self, parents: list[Variable], values: list[Tensor]) -> Tensor:
        """The prediction from the parents' values, all of which have the same rows."""
        variable, conditional = self.variable, self.conditional
        assert conditional is not None
        output, source = _read(conditional, parents, values), f"the conditional of {variable.name!r}"
        if not isinstance(conditional, Conditional):
            return variable.decode(_checked(output, variable.outputs, values, source))
        if isinstance(variable, Discrete):
            return _checked(output, len(variable.states), values, source).log_softmax(-1)
        return _checked(output, variable.outputs, values, source)

    def extra_repr(self) -> str:
        return f"{self.variable}, parents={self.parents}"


class _Member(Conditional):
    """Takes one member's share of a plate's outputs."""

    def __init__(self, variable: Variable, place: int) -> None:
        super().__init__()
        self.variable, self.place = variable, place

    def forward(self, outputs: Tensor) -> Tensor:
        return self.variable.decode(outputs.narrow(1, self.place * self.variable.outputs, self.variable.outputs))


class _Gathering(Node):
    """A plate's own node, which stacks its members for those that read them all."""

    def __init__(self, plate: Plate) -> None:
        super().__init__(plate, plate.names, nn.Identity())

    def forward(self, parents: list[Variable], values: list[Tensor]) -> Tensor:
        return torch.stack(values, 1)


def unfold_plate(node: Node) -> list[Node]:
    """A plate becomes its layer, its members and their stack, so an engine need not know of plates.

    Without a conditional it only names members that have nodes of their own.
    """
    if not isinstance(plate := node.variable, Plate) or isinstance(node, _Gathering):
        return [node]
    if node.conditional is None:
        return [_Gathering(plate)]
    members = [Node(member, plate.layer, _Member(member, place)) for place, member in enumerate(plate.members)]
    return [Node(Embedding(plate.layer, plate.outputs), node.parents, node.conditional), *members, _Gathering(plate)]


class Potential(nn.Module):
    """An undirected factor: it weighs each combination of the values of the variables in its `scope`.

    `weights` is a table of numbers from zero up, with an axis for each variable. It can be trained, and its zeros stay
    zero. Or it is a module, which reads the scope as a conditional reads its parents, and returns one number a row:
    the logarithm of the weight, which is minus the energy.
    """

    forbidden: Tensor

    def __init__(
        self,
        scope: str | Iterable[str],
        weights: nn.Module | Tensor | Sequence[Any],
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_order(scope, "a potential's scope")
        self.scope = as_names(scope)
        require_distinct(self.scope, "the variables of a potential")
        if not self.scope:
            raise ValueError("a potential needs at least one variable")
        self.module = weights if isinstance(weights, nn.Module) else None
        if isinstance(weights, nn.Module):
            return
        table = torch.as_tensor(weights, dtype=dtype).detach()
        table = table if table.is_floating_point() else table.to(torch.get_default_dtype())
        if (wrong := ~(table.isfinite() & (table >= 0))).any() or not table.any():
            found = f"{table[wrong][0].item():g}" if wrong.any() else "only zeros"
            raise ValueError(f"{self.title} takes finite weights from zero up, never logarithms, but holds {found}")
        self.register_buffer("forbidden", table == 0)
        self.logits = nn.Parameter(table.masked_fill(self.forbidden, 1).log())

    @property
    def title(self) -> str:
        return f"the potential over {listing(self.scope)}"

    @property
    def log_weights(self) -> Tensor:
        """Of a table."""
        return self.logits.masked_fill(self.forbidden, -math.inf)

    def forward(self, scope: list[Variable], values: list[Tensor]) -> Tensor:
        """The module's logarithms, as [rows, 1]."""
        assert self.module is not None
        return _checked(_read(self.module, scope, values), 1, values, self.title)

    def extra_repr(self) -> str:
        return f"scope={self.scope}"


def size_lazy_module(part: Node | Potential, read: Sequence[Variable]) -> None:
    """Builds the part's module, if that has been waiting for the sizes of what it reads."""
    if isinstance(part, Node) and isinstance(part.conditional, Lazy):
        part.conditional = part.conditional.build(read, part.variable)
    elif isinstance(part, Potential) and isinstance(part.module, Lazy):
        part.module = part.module.build(read, Embedding(part.title, 1))


def _read(module: nn.Module, variables: list[Variable], values: list[Tensor]) -> object:
    if isinstance(module, Conditional):
        return module(*values)
    inputs = [variable.encode(value) for variable, value in zip(variables, values, strict=True)]
    if len(inputs) > 1:
        inputs = [torch.cat([part.unsqueeze(-1).flatten(1) for part in inputs], 1)]
    return module(*inputs)


def _checked(output: object, size: int, values: list[Tensor], source: str) -> Tensor:
    rows = values[0].shape[0] if values else 1
    if not isinstance(output, Tensor):
        raise TypeError(f"{source} returned a {type(output).__name__}, not a tensor")
    if output.numel() != rows * size or (values and output.shape[:1] != (rows,)):
        raise ValueError(
            f"{source} returned the shape {list(output.shape)}, but must return {size} numbers for each of {rows} rows"
        )
    return output if output.shape == (rows, size) else output.reshape(rows, size)
