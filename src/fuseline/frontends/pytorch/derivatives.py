"""A compiled function's node in the autograd graph.

The node that runs our kernels cannot be differentiated again, and AOTAutograd's fills in zeros for missing gradients.
So it stays off the graph, and this one passes ordinary gradients on to it. For a second derivative or a batch of
gradients, it has PyTorch compute forward once more and differentiate that.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import get_device_states, set_device_states

from fuseline.frontends.pytorch import torch_internals

Gradients = Sequence[Tensor | None]


class HookForAnyGradient(partial[None]):
    """A tensor's hook that may be called with `None`, and so needs no zeros in place of a missing gradient."""


@dataclass(frozen=True)
class Operator:
    compiled: Callable[..., Sequence[Tensor]]
    plain: Callable[..., Sequence[Tensor]]
    """The same, in PyTorch's own operators."""
    state: Sequence[int]
    """The positions of the inputs that may have changed by the time of backward. None requires a gradient."""


def differentiable(operator: Operator) -> Callable[..., Sequence[Tensor]]:
    def call(*inputs: Tensor) -> Sequence[Tensor]:
        circumstances = _Circumstances(operator, inputs)
        outputs = operator.compiled(*inputs)
        learning = [position for position, output in enumerate(outputs) if output.requires_grad]
        nodes = {outputs[position].grad_fn for position in learning}
        if len(nodes) != 1 or not isinstance(nodes.pop(), torch.autograd.function.BackwardCFunction):
            # AOTAutograd has rebuilt an output as a view, and only the whole graph behind it has its gradient.
            return outputs
        # The function may have switched gradients on for itself.
        with torch.enable_grad():
            ours = Compiled.apply(_Call(operator, circumstances, outputs, learning), *inputs)  # type: ignore[no-untyped-call]
        replaced = dict(zip(learning, ours, strict=True))
        return [replaced.get(position, output) for position, output in enumerate(outputs)]

    return call


class _Circumstances:
    """All beside its inputs that forward must find again to compute the same."""

    def __init__(self, operator: Operator, inputs: Sequence[Tensor]) -> None:
        self.before = {position: inputs[position].clone() for position in operator.state}
        self._grad_mode = torch.is_grad_enabled()
        self._devices, self._device_random = get_device_states(*inputs) if torch.cuda.is_initialized() else ([], [])
        self._random = torch.get_rng_state()
        self._autocast = [(d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in ("cpu", "cuda")]

    @contextmanager
    def restored(self) -> Iterator[None]:
        cpu, cuda = (torch.autocast(*settings, cache_enabled=False) for settings in self._autocast)
        with torch.random.fork_rng(self._devices), torch.set_grad_enabled(self._grad_mode), cpu, cuda:
            torch.set_rng_state(self._random)
            if self._devices:
                set_device_states(self._devices, self._device_random)
            yield


class _Call:
    def __init__(
        self, operator: Operator, circumstances: _Circumstances, outputs: Sequence[Tensor], learning: list[int]
    ) -> None:
        self.plain, self.circumstances, self.learning = operator.plain, circumstances, learning
        self.outputs = [outputs[position] for position in learning]
        self.slots = [output.output_nr for output in self.outputs]
        self.edge = get_gradient_edge(self.outputs[0])
        """Keeps the kernels' node alive, and with it what forward saved."""
        self.is_plain = True
        self.unsaved: dict[int, Tensor] = {}
        self.leaves: dict[int, Tensor] = {}


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, call.outputs, context.call = call.outputs, [], call
        call.is_plain = not any(map(torch_internals.is_global, (*outputs, *inputs)))
        call.unsaved = {position: x for position, x in enumerate(inputs) if x.is_inference()}
        call.leaves = {position: x for position, x in enumerate(inputs) if x.requires_grad and x.is_leaf}
        skipped = call.unsaved.keys() | call.circumstances.before.keys()
        context.save_for_backward(*(None if position in skipped else x for position, x in enumerate(inputs)))
        context.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_untraced_backward()(context, gradients)


@cache
def _untraced_backward() -> Callable[[Any, Gradients], Gradients]:
    """Backward may be called from a function that Dynamo is watching."""
    return torch.compiler.disable(_backward)  # type: ignore[no-any-return]


def _backward(context: Any, gradients: Gradients) -> Gradients:
    call: _Call = context.call
    present = [gradient for gradient in gradients if gradient is not None]
    results: Gradients
    if not present:
        results = [None] * (len(context.needs_input_grad) - 1)
    elif (
        torch.is_grad_enabled()
        or torch_internals.is_transforming()
        or any(map(torch_internals.is_batched, present))
        # AOTAutograd cannot take a global tensor apart that is not there.
        or (len(present) < len(gradients) and not call.is_plain)
    ):
        results = _differentiate_plain(context, gradients)
    else:
        node, by_slot = call.edge.node, dict(zip(call.slots, gradients, strict=True))
        results = torch_internals.run_backward(
            node, list(map(by_slot.get, range(torch_internals.gradient_count(node))))
        )
    hooked = {p: x for p, x in call.leaves.items() if results[p] is None and _needs_a_gradient(x)}
    return [torch.zeros_like(hooked[p]) if p in hooked else result for p, result in enumerate(results)]


def _needs_a_gradient(leaf: Tensor) -> bool:
    """Autograd would call its hooks with None, which eager never does."""
    return not all(isinstance(hook, HookForAnyGradient) for hook in torch_internals.gradient_hooks(leaf))


def _differentiate_plain(context: Any, gradients: Gradients) -> Gradients:
    call: _Call = context.call
    known = call.unsaved | {position: x.clone() for position, x in call.circumstances.before.items()}
    wanted = context.needs_input_grad[1:]
    with torch.enable_grad():
        saved = [known.get(position, x) for position, x in enumerate(context.saved_tensors)]
        # One input may come from another, or be another. Aliases keep their gradients apart, and their hooks quiet.
        inputs = [x.view_as(x) if learns else x for x, learns in zip(saved, wanted, strict=True)]
    with call.circumstances.restored():
        outputs = call.plain(*inputs)
    pairs = [
        (outputs[p], gradient) for p, gradient in zip(call.learning, gradients, strict=True) if gradient is not None
    ]
    roots, incoming = zip(*pairs, strict=True)
    sources = [x for x, learns in zip(inputs, wanted, strict=True) if learns]
    found = iter(torch.autograd.grad(roots, sources, incoming, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if learns else None for learns in wanted]
