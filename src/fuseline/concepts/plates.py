"""Like variables that one layer predicts together."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fuseline.concepts.names import require_distinct, require_order
from fuseline.concepts.state_columns import numerals_differ
from fuseline.concepts.variables import Binary, Discrete, Embedding, Variable


@dataclass(frozen=True, init=False, repr=False)
class Plate(Embedding):
    """Variables that differ only in their names, and that one module predicts. A bare name is a binary variable.

    The module returns the members' outputs side by side. Each member remains a variable of the network. The plate's
    name stands for all of them: as a parent, in a query, and with values of the shape [rows, members].
    """

    members: tuple[Variable, ...] = ()
    names: tuple[str, ...] = dataclasses.field(default=(), init=False, compare=False)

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
        # Values for the whole plate are read as those of its first member are.
        numbered = {member.numbered: member.name for member in listed if isinstance(member, Discrete)}
        if len(numbered) > 1 and isinstance(listed[0], Discrete) and numerals_differ(tuple(listed[0].states)):
            raise ValueError(
                f"{numbered[True]!r} has numbered=True and {numbered[False]!r} has not, so one number would mean two "
                f"states in {name!r}; declare them alike, or give one another plate"
            )
        require_distinct([member.name for member in listed], f"the members of {name!r}")
        super().__init__(name, len(listed) * listed[0].width)
        object.__setattr__(self, "members", listed)
        object.__setattr__(self, "names", tuple(member.name for member in listed))

    @property
    def kind(self) -> Variable:
        """What each member is like."""
        return self.members[0]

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


class ByMember(Mapping[str, Tensor]):
    """Tensors by the names of variables, where a plate's tensor is only taken apart when a member is looked up."""

    def __init__(self, tensors: Mapping[str, Tensor], plates: Iterable[Plate], names: Sequence[str], axis: int) -> None:
        self._tensors, self._names, self._axis = tensors, names, axis
        self._plates = [plate for plate in plates if plate.name in tensors]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        for plate in self._plates:
            if name in plate.names:
                return self._tensors[plate.name].select(self._axis, plate.names.index(name))
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


def members_of(variables: Iterable[Variable]) -> list[Variable]:
    """With each plate replaced by its members."""
    return [
        each for variable in variables for each in (variable.members if isinstance(variable, Plate) else [variable])
    ]
