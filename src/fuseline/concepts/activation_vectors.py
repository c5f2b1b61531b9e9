"""Concept activation vectors and TCAV (Kim et al., 2018), for a model that was trained without concepts."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.concepts.modes import evaluating
from fuseline.concepts.names import unknown

FOLDS = 5
BATCH = 64


class ConceptVector:
    """The direction in a layer's output that leads from inputs without a concept to inputs with it.

    It is the normal of a logistic probe. `direction` has length one, and `accuracy` is the probe's balanced accuracy
    under cross-validation: near 0.5, the layer does not show the concept. The model runs in evaluation mode, and is
    left as it was.
    """

    def __init__(self, model: nn.Module, layer: str, present: Tensor, absent: Tensor, *, penalty: float = 0.01) -> None:
        layers = dict(model.named_modules())
        if layer not in layers:
            raise unknown("layer of this model", layer, filter(None, layers))
        if min(len(present), len(absent)) < FOLDS:
            raise ValueError(f"give at least {FOLDS} examples of each kind, not {len(present)} and {len(absent)}")
        self.model, self.layer, self.penalty = model, layer, penalty
        self._examples = torch.cat([self._activations(present), self._activations(absent)])
        if not self._examples.std(0).sum() > 0:
            raise ValueError(f"the layer {layer!r} gives NaN, or the same output for every example")
        rows = torch.arange(len(self._examples), device=self._examples.device)
        self._labels = rows < len(present)
        self.direction, self._offset = self._fit(self._examples, self._labels)
        right = torch.zeros_like(self._labels)
        for fold in range(FOLDS):
            held = rows % FOLDS == fold
            direction, offset = self._fit(self._examples[~held], self._labels[~held])
            right[held] = (self._examples[held] @ direction + offset > 0) == self._labels[held]
        self.accuracy = float(right[self._labels].float().mean() + right[~self._labels].float().mean()) / 2

    def presence(self, x: Tensor) -> Tensor:
        """Each row's signed distance from the probe's boundary, positive on the concept's side."""
        return self._activations(x) @ self.direction + self._offset

    def sensitivity(self, x: Tensor, output: int = 0) -> Tensor:
        """For each row, the derivative of one column of the model's output along the direction."""
        return self._gradients(x, output) @ self.direction

    def tcav(self, x: Tensor, output: int = 0) -> float:
        """The share of the rows in which more of the concept would raise the output."""
        return float((self.sensitivity(x, output) > 0).float().mean())

    def p_value(self, x: Tensor, output: int = 0, shuffles: int = 99) -> float:
        """How often a probe fitted to shuffled examples moves the output as much, on average over the rows.

        Any direction can get a TCAV of 0 or 1 where gradients are alike, so this tests the sensitivity's size.
        """
        gradient = self._gradients(x, output).mean(0)
        shuffled = (self._labels[torch.randperm(len(self._labels))] for _ in range(shuffles))
        chance = [abs(float(gradient @ self._fit(self._examples, labels)[0])) for labels in shuffled]
        own = abs(float(gradient @ self.direction))
        return (1 + sum(size >= own for size in chance)) / (1 + shuffles)

    @torch.no_grad()
    def _activations(self, x: Tensor) -> Tensor:
        return torch.cat([self._run(batch)[0].detach().flatten(1) for batch in x.split(BATCH)]).double()

    @torch.enable_grad()
    def _gradients(self, x: Tensor, output: int) -> Tensor:
        parts = []
        for batch in x.split(BATCH):
            activation, result = self._run(batch)
            if not isinstance(result, Tensor):
                raise TypeError(f"TCAV needs a model that returns a tensor, not a {type(result).__name__}")
            columns = result.reshape(len(batch), -1)
            if not -columns.shape[1] <= output < columns.shape[1]:
                raise ValueError(f"the model has {columns.shape[1]} outputs, so there is no output {output}")
            parts.append(torch.autograd.grad(columns[:, output].sum(), activation)[0].flatten(1))
        return torch.cat(parts).double()

    def _run(self, x: Tensor) -> tuple[Tensor, object]:
        caught = []

        def catch(module: nn.Module, inputs: object, activation: object) -> Tensor:
            if not isinstance(activation, Tensor):
                raise TypeError(f"the layer {self.layer!r} returns a {type(activation).__name__}, not a tensor")
            if activation.shape[:1] != x.shape[:1]:
                raise ValueError(
                    f"the layer {self.layer!r} returns the shape {list(activation.shape)} for {len(x)} rows; choose "
                    "one that has the rows first"
                )
            caught.append(activation.detach().requires_grad_())
            # The next layer may work in place.
            return caught[-1].clone()

        hook = self.model.get_submodule(self.layer).register_forward_hook(catch)
        with hook, evaluating(self.model), torch.compiler.set_stance("force_eager"):
            result = self.model(x)
        if len(caught) != 1:
            raise ValueError(f"the layer {self.layer!r} ran {len(caught)} times in one call; choose one that runs once")
        return caught[0], result

    @torch.enable_grad()
    def _fit(self, examples: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        centre = examples.mean(0)
        # One scale for all units, since a scale for each would turn the direction.
        scale = (examples - centre).square().mean().sqrt()
        inputs, targets = (examples - centre) / scale, labels.double()
        balance = torch.where(labels, 0.5 / targets.mean(), 0.5 / (1 - targets.mean()))
        weight, bias = torch.zeros_like(centre).requires_grad_(), centre.new_zeros(()).requires_grad_()
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(inputs @ weight + bias, targets, balance)
            loss = loss + self.penalty * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        length = weight.detach().norm().clamp(min=torch.finfo(weight.dtype).tiny)
        direction = weight.detach() / length
        return direction, bias.detach() * scale / length - centre @ direction
