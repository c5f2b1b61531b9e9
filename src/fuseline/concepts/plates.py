"""Like variables that one layer predicts together."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.concepts.names import require_distinct, require_order
from fuseline.concepts.variables import Binary, Embedding, Variable


@dataclass(frozen=True, init=False, repr=False)
class Plate(Embedding):
    """Variables that differ only in their names, and that one module predicts. A bare name is a binary variable.

    The module returns the members' outputs side by side. Each member remains a variable of the network. The plate's
    name stands for all of them: as a parent, in a query, and with values of the shape [rows, members].
    """

    members: tuple[Variable, ...] = ()

    def __init__(self, name: str, members: Iterable[str | Variable]) -> None:
        require_order(members, f"the members of {name!r}")
        if isinstance(members, str) or not isinstance(members, Iterable):
            raise TypeError(f"the members of {name!r} are a list of names or variables, not {members!r}")
        listed = tuple(Binary(member) if isinstance(member, str) else member for member in members)
        if not listed:
            raise ValueError(f"{name!r} needs at least one member")
        for member in listed:
            if not isinstance(member, Variable) or isinstance(member, Embedding):
                raise TypeError(
                    f"a member of {name!r} is a name, or a variable other than an embedding, not {member!r}"
                )
            if dataclasses.replace(member, name=listed[0].name) != listed[0]:
                raise ValueError(f"{member} differs from {listed[0]} by more than its name; give it another plate")
        require_distinct([member.name for member in listed], f"the members of {name!r}")
        super().__init__(name, len(listed) * listed[0].width)
        object.__setattr__(self, "members", listed)

    @property
    def kind(self) -> Variable:
        """What each member is like."""
        return self.members[0]

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def layer(self) -> str:
        """The name of the embedding that holds the module's outputs."""
        return f"{self.name} outputs"

    @property
    def outputs(self) -> int:
        return len(self.members) * self.kind.outputs

    def encode(self, value: Tensor) -> Tensor:
        """A plate's value has an axis for the members before its last."""
        return self.kind.encode(value).flatten(-2)

    def decode(self, output: Tensor) -> Tensor:
        return self.kind.decode(torch.unflatten(output, -1, (len(self.members), self.kind.outputs)))

    def __repr__(self) -> str:
        return f"Plate({self.name!r}, {len(self.members)} like {self.kind})"


def members_of(variables: Iterable[Variable]) -> list[Variable]:
    """With each plate replaced by its members."""
    return [
        each for variable in variables for each in (variable.members if isinstance(variable, Plate) else [variable])
    ]
