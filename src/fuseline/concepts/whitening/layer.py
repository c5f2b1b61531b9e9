"""Concept whitening (Chen et al., 2020): a normalisation layer whose first axes are named concepts."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fuseline.concepts.checks import as_count, require_positive
from fuseline.concepts.evidence import Values
from fuseline.concepts.label_reading import read_labels
from fuseline.concepts.models.base import Variables, as_variables, names_of
from fuseline.concepts.modes import evaluating
from fuseline.concepts.names import listing, require_distinct
from fuseline.concepts.plates import members_of
from fuseline.concepts.tracing import untraced
from fuseline.concepts.variables import Continuous, Ordinal
from fuseline.concepts.whitening.matrices import align_rotation, moments, whitening_matrix

BATCH = 64
"""How many rows go through the model at once, so that a whole data set can be given."""


class ConceptWhitening(nn.Module):
    """Stands where a batch norm does, on [rows, channels, ...]. It decorrelates the channels, and then rotates them.

    `align` turns the first axes toward `concepts`, and `scores` reads them. A concept is a name,
    or a `Binary`, `Ordinal` or `Continuous` variable. `eps`, `momentum` and `affine` are as in a batch norm.

    Those methods and `measure` take this layer's input, or with `model=` the input of a model that holds the layer.
    The model runs in evaluation mode, and keeps the mode that it had.
    """

    running_mean: Tensor
    running_covariance: Tensor
    whitening: Tensor
    """Of the running covariance. It is kept so that evaluation is only a matrix product."""
    rotation: Tensor
    """Orthogonal, with a row for each axis."""
    num_batches_tracked: Tensor
    aligned: Tensor

    def __init__(
        self,
        channels: int,
        concepts: Variables,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.variables = as_count("channels", channels), as_variables(concepts)
        self.concepts = tuple(names_of(members_of(self.variables)))
        require_distinct(self.concepts, "the names of the concepts")
        require_positive(eps=eps)
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"momentum is a number from 0 to 1, or None for a plain average, not {momentum!r}")
        if len(self.concepts) > self.channels:
            raise ValueError(f"{len(self.concepts)} concepts need as many channels, not {channels}; widen the layer")
        for member in members_of(self.variables):
            if not isinstance(member, Ordinal | Continuous):
                raise TypeError(
                    f"{member.name!r} is {type(member).__name__}, which one axis cannot show; make it Ordinal, or give "
                    "a Binary or Continuous concept for each of its states or numbers"
                )
        self.eps, self.momentum = eps, momentum
        self.weight = nn.Parameter(torch.ones(self.channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(self.channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(self.channels))
        for name in ("running_covariance", "whitening", "rotation"):
            self.register_buffer(name, torch.eye(self.channels))
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        self.register_buffer("aligned", torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        mean, whitening = self._track(x) if self.training else (self.running_mean, self.whitening)
        matrix = self.rotation.double() @ whitening.double()
        if self.weight is not None:
            matrix = self.weight.unsqueeze(1) * matrix
        return _transform(x, mean, matrix, self.bias).to(x.dtype)

    @torch.no_grad()
    def measure(self, x: Tensor, *, model: nn.Module | None = None) -> None:
        """Replaces the running statistics, which lag behind a model that trains, with those of these rows."""
        mean, covariance = self._statistics(self._inputs(x, model))
        self._keep(mean, covariance, 1.0)

    @torch.no_grad()
    def align(self, x: Tensor, labels: Values, *, model: nn.Module | None = None) -> None:
        """Turns each concept's axis toward its labels, which take the forms of `do` and may have gaps.

        This changes the layer's output, so the layers after it need further training.
        """
        read, whitened = read_labels(self.variables, labels), self._whitened_means(x, model)
        directions = []
        for member, (value, present) in zip(members_of(self.variables), read, strict=True):
            if len(value) != len(x):
                raise ValueError(f"x has {len(x)} rows but the labels have {len(value)}; give one for each row")
            amounts = member.encode(value[present]).sum(1).to(whitened)
            if amounts.min() == amounts.max():
                raise ValueError(f"all labels of {member.name!r} are the same; give rows with it and rows without")
            standardised = (amounts - amounts.mean()) / amounts.std(correction=0)
            directions.append(standardised @ whitened[present.to(whitened.device)] / len(amounts))
        self._turn(directions)

    @torch.no_grad()
    def scores(self, x: Tensor, *, model: nn.Module | None = None, maps: bool = False) -> dict[str, Tensor]:
        """Each concept's axis, before `weight` and `bias`: its mean in each row, or with `maps` at each position."""
        if not self.aligned:
            raise ValueError("the axes mean nothing yet; call align first")
        matrix = self.rotation[: len(self.concepts)].double() @ self.whitening.double()
        axes = (_transform(batch, self.running_mean, matrix) for batch in self._inputs(x, model))
        scores = torch.cat([batch if maps else _pooled(batch) for batch in axes])
        return dict(zip(self.concepts, scores.unbind(1), strict=True))

    def _check_input(self, x: Tensor) -> None:
        if x.ndim < 2 or x.shape[1] != self.channels or not x.is_floating_point():
            raise ValueError(
                f"this layer takes floats of the shape [rows, {self.channels}, ...], not {x.dtype} of {list(x.shape)}; "
                "with the input of a whole model, its methods need model="
            )
        if self.whitening.itemsize < 4:
            raise TypeError(
                f"{self.whitening.dtype} is too coarse for a covariance; keep this layer in float32, where it takes "
                "inputs of any precision"
            )

    @untraced
    def _track(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's own mean and whitening matrix."""
        mean, covariance = self._statistics(iter([x]))
        count = x.numel() // self.channels
        # A plain average at first: any share of the initial identity would swamp the small eigenvalues.
        share = max(self.momentum or 0, 1 / (int(self.num_batches_tracked) + 1))
        if self.momentum != 0:
            self._keep(mean, covariance * count / (count - 1), share)
        return mean, whitening_matrix(covariance, self.eps)

    def _statistics(self, batches: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
        count, mean, covariance = moments(batch.movedim(1, -1).reshape(-1, self.channels) for batch in batches)
        if count <= self.channels:
            raise ValueError(
                f"{self.channels} channels cannot be decorrelated from {count} values each; give more rows at once, "
                "drop a short last batch, or call eval()"
            )
        if not covariance.isfinite().all():
            raise ValueError("the layer's input holds NaN or infinity, so it has no covariance; check what feeds it")
        return mean, covariance

    @torch.no_grad()
    def _keep(self, mean: Tensor, covariance: Tensor, share: float) -> None:
        covariance = self.running_covariance.double().lerp(covariance, share)
        self.running_mean.copy_(self.running_mean.double().lerp(mean, share))
        self.running_covariance.copy_(covariance)
        self.whitening.copy_(whitening_matrix(covariance, self.eps))
        self.num_batches_tracked += 1

    def _whitened_means(self, x: Tensor, model: nn.Module | None) -> Tensor:
        if not self.num_batches_tracked:
            raise ValueError("the layer has no statistics to whiten with yet; train it, or call measure first")
        means = torch.cat([_pooled(batch.double()) for batch in self._inputs(x, model)])
        return (means - self.running_mean) @ self.whitening.double().T

    def _turn(self, directions: list[Tensor]) -> None:
        for name, direction in zip(self.concepts, directions, strict=True):
            if not (direction.isfinite().all() and direction.any()):
                raise ValueError(f"the rows for {name!r} give this layer NaN, or nothing but its mean; check them")
        self.rotation.copy_(align_rotation(self.rotation.double(), torch.stack(directions)))
        self.aligned.fill_(True)

    def _inputs(self, x: Tensor, model: nn.Module | None) -> Iterator[Tensor]:
        """What reaches this layer, in batches."""
        if not isinstance(x, Tensor):
            raise TypeError(f"inputs are a tensor with rows first, not a {type(x).__name__}")
        for batch in x.split(BATCH):
            reached = batch if model is None else self._capture(batch, model)
            self._check_input(reached)
            yield reached

    def _capture(self, batch: Tensor, model: nn.Module) -> Tensor:
        seen: list[Tensor] = []
        # A copy, since the model may go on to change it in place.
        hook = self.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].clone()))
        with hook, evaluating(model):
            model(batch)
        if len(seen) != 1 or len(seen[0]) != len(batch):
            raise ValueError(
                f"the model must call this layer once with its {len(batch)} rows, but gave it {list(map(len, seen))}; "
                "pass the model that holds it, or the layer's own input without model="
            )
        return seen[0]

    def get_extra_state(self) -> list[str]:
        return list(self.concepts)

    def set_extra_state(self, state: list[str]) -> None:
        if tuple(state) != self.concepts:
            raise ValueError(
                f"the saved axes are {listing(state)}, and this layer's are {listing(self.concepts)}; build the layer "
                "as it was saved"
            )

    def extra_repr(self) -> str:
        return f"{self.channels}, concepts=[{listing(self.concepts)}], eps={self.eps}, momentum={self.momentum}"


def _transform(x: Tensor, mean: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    # Whitening magnifies small differences, which half precision would have rounded away.
    dtype = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        centred = x.movedim(1, -1).to(dtype) - mean.to(dtype)
        turned = nn.functional.linear(centred, matrix.to(dtype), None if bias is None else bias.to(dtype))
    return turned.movedim(-1, 1).contiguous()


def _pooled(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).flatten(2).mean(2)
