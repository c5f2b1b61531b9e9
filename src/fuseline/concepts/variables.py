"""The kinds of variable, and how each looks to the modules that predict it and read it."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    numbered: bool = field(default=False, kw_only=True, repr=False, compare=False)
    """Whether numbers outside a tensor are the names of states, such as 3 for "3", and not their positions."""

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

    def encode(self, value: Tensor) -> Tensor:
        return value[..., 1:]

    def decode(self, output: Tensor) -> Tensor:
        return functional.logsigmoid(torch.cat([-output, output], -1))


@dataclass(frozen=True)
class Normal(Variable):
    """`width` numbers that are normally distributed.

    A prediction holds their means, then the logarithms of the diagonal of their covariance's Cholesky factor, and then
    that factor's entries below the diagonal, row by row.
    """

    @property
    def outputs(self) -> int:
        return self.width * (self.width + 3) // 2

    def certain(self, value: Tensor) -> Tensor:
        """The prediction of this value and no other."""
        rest = value.new_zeros(*value.shape[:-1], self.outputs - 2 * self.width)
        return torch.cat([value, torch.full_like(value, -torch.inf), rest], -1)

    def from_noise(self, prediction: Tensor, noise: Tensor) -> Tensor:
        """The value that standard normal noise stands for."""
        mean, log_diagonal, below = self._parts(prediction)
        value = mean + log_diagonal.exp() * noise
        return value + (self._lower(below) * noise.unsqueeze(-2)).sum(-1) if below.shape[-1] else value

    def to_noise(self, prediction: Tensor, value: Tensor) -> Tensor:
        """The inverse of `from_noise`."""
        mean, log_diagonal, below = self._parts(prediction)
        if not below.shape[-1]:
            return (value - mean) * torch.exp(-log_diagonal)
        # The solver has no half precision.
        wide = torch.promote_types(prediction.dtype, torch.float32)
        factor, apart = self.cholesky(prediction).to(wide), (value - mean).unsqueeze(-1).to(wide)
        noise: Tensor = torch.linalg.solve_triangular(factor, apart, upper=False)
        return noise.squeeze(-1).to(prediction.dtype)

    def log_density(self, prediction: Tensor, value: Tensor) -> Tensor:
        """Without the last axis."""
        terms = 0.5 * self.to_noise(prediction, value).square() + self._parts(prediction)[1]
        return -terms.sum(-1) - self.width * math.log(math.tau) / 2

    def cholesky(self, prediction: Tensor) -> Tensor:
        """The lower triangular factor of the covariance."""
        _, log_diagonal, below = self._parts(prediction)
        return self._lower(below) + log_diagonal.exp().diag_embed()

    def _parts(self, prediction: Tensor) -> Sequence[Tensor]:
        return prediction.tensor_split([self.width, 2 * self.width], -1)

    def _lower(self, below: Tensor) -> Tensor:
        matrix = below.new_zeros(*below.shape[:-1], self.width, self.width)
        rows, columns = torch.tril_indices(self.width, self.width, -1, device=below.device)
        matrix[..., rows, columns] = below
        return matrix


@dataclass(frozen=True)
class Continuous(Normal):
    """A normally distributed number. A module predicts its mean and the logarithm of its standard deviation."""

    @property
    def width(self) -> int:
        return 1


@dataclass(frozen=True)
class MultivariateNormal(Normal):
    """A normally distributed vector of `size` numbers.

    A module predicts the means, the logarithms of the diagonal of the covariance's Cholesky factor, and that factor's
    entries below the diagonal, row by row. With `independent=True` there are none of the last.
    """

    size: int
    independent: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, numbers.Integral) or self.size < 1:
            raise ValueError(f"the size of {self.name!r} is a whole number above zero, not {self.size!r}")
        object.__setattr__(self, "size", int(self.size))

    @property
    def width(self) -> int:
        return self.size

    @property
    def outputs(self) -> int:
        return 2 * self.size if self.independent else super().outputs

    def _lower(self, below: Tensor) -> Tensor:
        return below.new_zeros(self.size, self.size) if self.independent else super()._lower(below)


@dataclass(frozen=True)
class Embedding(Variable):
    """A vector of `size` numbers that its parents determine. An input may leave out the size, and keep any shape."""

    size: int | None = None

    @property
    def width(self) -> int:
        if self.size is None:
            raise ValueError(f"{self.name!r} needs its size, as in Embedding({self.name!r}, 64)")
        return self.size
