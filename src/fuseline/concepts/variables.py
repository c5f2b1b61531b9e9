"""The kinds of variable, and how each looks to the modules that predict it and read it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fuseline.concepts.names import require_distinct, unknown


@dataclass(frozen=True)
class Variable(ABC):
    """What all kinds of variable share: a name, and the sizes of the layers around it."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"a variable's name is a string that is not empty, not {self.name!r}")

    @property
    @abstractmethod
    def width(self) -> int:
        """How many inputs it gives to a module that reads it."""

    @property
    def outputs(self) -> int:
        """How many numbers a module that predicts it must return."""
        return self.width

    def encode(self, value: Tensor) -> Tensor:
        """What a module that reads this value receives."""
        return value

    def decode(self, output: Tensor) -> Tensor:
        """What a module's output predicts: log-probabilities, a mean and a log deviation, or the value itself."""
        return output


@dataclass(frozen=True)
class Discrete(Variable):
    """A variable with named states. Its value is a vector of probabilities, one-hot when the state is certain."""

    states: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        states = tuple(self.states) if isinstance(self.states, Sequence) and not isinstance(self.states, str) else ()
        if not states or not all(isinstance(state, str) for state in states):
            raise TypeError(f"the states of {self.name!r} are a list of strings, not {self.states!r}")
        require_distinct(states, f"the states of {self.name!r}")
        object.__setattr__(self, "states", states)

    def index(self, state: str) -> int:
        """The position of a state."""
        if state not in self.states:
            raise unknown(f"state of {self.name!r}", state, self.states)
        return self.states.index(state)


@dataclass(frozen=True)
class Categorical(Discrete):
    """One of several unordered states. A module predicts a logit for each, and reads their probabilities."""

    @property
    def width(self) -> int:
        return len(self.states)

    def decode(self, output: Tensor) -> Tensor:
        return output.log_softmax(-1)


@dataclass(frozen=True)
class Ordinal(Discrete):
    """One of several states in rising order, with a step between each and the next.

    A module predicts for each step the logit of passing it once it is reached, and reads the probability of being
    beyond each step. So neighbouring states share what is learned about them.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.states) < 2:
            raise ValueError(f"{self.name!r} needs at least two states, not {self.states!r}")

    @property
    def width(self) -> int:
        return len(self.states) - 1

    def encode(self, value: Tensor) -> Tensor:
        return value[..., 1:].flip(-1).cumsum(-1).flip(-1)

    def decode(self, output: Tensor) -> Tensor:
        reached = functional.pad(functional.logsigmoid(output).cumsum(-1), (1, 0))
        return reached + functional.pad(functional.logsigmoid(-output), (0, 1))


@dataclass(frozen=True)
class Binary(Ordinal):
    """Absent or present, in that order. A module predicts the logit of the second state, and reads its probability."""

    states: Sequence[str] = ("no", "yes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.states) != 2:
            raise ValueError(f"{self.name!r} has {len(self.states)} states, so make it Categorical or Ordinal")


@dataclass(frozen=True)
class Continuous(Variable):
    """A normally distributed number. A module predicts its mean and the logarithm of its standard deviation."""

    @property
    def width(self) -> int:
        return 1

    @property
    def outputs(self) -> int:
        return 2


@dataclass(frozen=True)
class Embedding(Variable):
    """A vector of `size` numbers that its parents determine. An input may leave out the size, and keep any shape."""

    size: int | None = None

    @property
    def width(self) -> int:
        if self.size is None:
            raise ValueError(f"{self.name!r} needs its size, as in Embedding({self.name!r}, 64)")
        return self.size


def log_density(prediction: Tensor, value: Tensor) -> Tensor:
    """Of a continuous variable's value, without the last axis."""
    mean, log_deviation = prediction.unbind(-1)
    return -0.5 * ((value[..., 0] - mean) * torch.exp(-log_deviation)).square() - log_deviation - math.log(math.tau) / 2
