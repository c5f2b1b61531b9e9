"""A traced piece as plain data, and the function that it stands for. A warm start reads it in place of tracing.

That takes our own wrappers around forward and backward. They cover the usual case alone: plain tensors, and results
that are all new. AOTAutograd's own remain for the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.frontends.pytorch import notices, torch_internals
from fuseline.frontends.pytorch.driver import NoKernelsError, current_options, start_plan
from fuseline.frontends.pytorch.fallbacks import PLAIN
from fuseline.frontends.pytorch.frozen import run_frozen
from fuseline.frontends.pytorch.gates import GatedBackward
from fuseline.frontends.pytorch.lowering import ChoiceError
from fuseline.frontends.pytorch.passes import Pass, Planned
from fuseline.frontends.pytorch.tensors import conform
from fuseline.ir.program import Fallback
from fuseline.settings import read_settings

_STABLE_MODULES = ("torch", "_operator", "builtins", "math")


@dataclass(frozen=True)
class Recipe:
    """The compiled function takes tensors alone, and returns each new one once."""

    planned: Planned
    written: tuple[int, ...]
    """The tensors that it changes. Forward returns their new numbers first."""
    new: tuple[int, ...]
    """Where the piece's results are the compiled function's."""
    learning: tuple[bool, ...]
    """Which of those require a gradient."""
    results: tuple[int | tuple[Any], ...]
    """The piece's: an index into the tensors that the compiled function takes and returns, or else a constant."""

    def is_whole(self, tensors: int) -> bool:
        """False if AOTAutograd has added inputs or outputs, such as tokens for effects or the bases of views."""
        plan, gates = self.planned.plan, self.planned.gates
        counts = len(plan.forward.inputs), len(plan.forward.outputs) - len(plan.saved), gates and len(gates.incoming)
        return counts == (tensors, len(self.written) + len(self.new), sum(self.learning) or None)


def key_of(module: fx.GraphModule, arguments: Sequence[Any], frozen: bool) -> object:
    """All that shapes the recipe. None if that takes more than PyTorch's own operators and plain CPU tensors."""
    settings, nodes = read_settings(), module.graph.nodes
    described = [_describe(argument) for argument in arguments]
    if settings.debug or settings.limit is not None or None in described or not all(map(_is_stable, nodes)):
        return None
    backends = torch.backends
    return (
        (torch.__version__, torch.version.git_version, current_options(frozen=frozen)),
        (module.code, [torch_internals.layer_name(node) for node in nodes], described),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), str(torch.get_default_dtype())),
        (torch.is_autocast_enabled("cpu"), str(torch.get_autocast_dtype("cpu"))),
        (torch.are_deterministic_algorithms_enabled(), backends.mkldnn.enabled),
        (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
    )


def _describe(argument: Any) -> object:
    if not isinstance(argument, Tensor):
        number = argument.item() if hasattr(argument, "item") else argument
        return (type(argument).__name__, repr(number)) if isinstance(number, PLAIN) else None
    if not is_plain(argument) or not argument.is_cpu or argument.is_conj() or argument.is_neg():
        return None
    layout = tuple(argument.shape), argument.stride(), argument.storage_offset()
    return layout, str(argument.dtype), argument.requires_grad, argument.is_inference()


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _is_stable(node: fx.Node) -> bool:
    """Whether the text of the graph says all that it does. A user's function or operator may change under its name."""
    leaves: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
    if node.op in ("get_attr", "call_module") or not all(isinstance(leaf, (fx.Node, *PLAIN)) for leaf in leaves):
        return False
    if node.op != "call_function":
        return True
    # A user's wrapper may have copied the name of its module.
    home = (
        node.target.__globals__["__name__"]
        if isinstance(node.target, FunctionType)
        else getattr(node.target, "__module__", "")
    )
    package, _, inner = str(home).partition(".")
    is_others_operator = inner.startswith(("_ops", "ops", "_library")) and not inner.endswith(".aten")
    return package in _STABLE_MODULES and not is_others_operator


def start_passes(planned: Planned, frozen: bool, objects: Mapping[str, Any] = {}) -> list[Pass]:
    """Forward, and backward if there is one."""
    try:
        compiled = start_plan(planned.plan, planned.machine, objects)
    except NoKernelsError as error:
        raise ChoiceError(str(error)) from error
    for reason in planned.missed_convolutions:
        notices.tell(f"a convolution has no kernel: {reason}")
    if planned.gates:
        return [compiled.forward, GatedBackward(compiled, planned.gates)]
    return [partial(run_frozen, compiled.forward) if frozen else compiled.forward]


def as_function(recipe: Recipe, passes: Sequence[Pass]) -> Callable[..., Sequence[Tensor]]:
    instructions = recipe.planned.plan.forward.instructions
    if not (any(recipe.learning) or recipe.written or any(isinstance(each, Fallback) for each in instructions)):
        # Kernels alone heed no mode.
        return lambda *inputs: passes[0](list(inputs))

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor]
        # The trace has had autocast applied, and knows where gradients are on.
        with torch_internals.without_autocast(), torch.set_grad_enabled(any(recipe.learning)):
            outputs = _Kernels.apply(recipe, passes, *inputs) if any(recipe.learning) else passes[0](list(inputs))  # type: ignore[no-untyped-call]
            for position, numbers in zip(recipe.written, outputs, strict=False):
                inputs[position].copy_(numbers)
        return outputs[len(recipe.written) :]

    return call


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recipe: Recipe, passes: Sequence[Pass], *inputs: Tensor) -> tuple[Tensor, ...]:
        results, learning = passes[0](list(inputs)), [False] * len(recipe.written) + list(recipe.learning)
        outputs, saved = results[: len(learning)], results[len(learning) :]
        context.recipe, context.passes, context.learning = recipe, passes, learning
        # A view that was made in here would be taken for one that autograd must be able to replay.
        context.save_for_backward(*(tensor.detach() if torch_internals.is_view(tensor) else tensor for tensor in saved))
        context.mark_non_differentiable(*(x for x, learns in zip(outputs, learning, strict=True) if not learns))
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        """Only `derivatives` calls it, and takes the gradients of the tensors alone."""
        arguments = torch_internals.take_saved_tensors(context)
        incoming = (gradient for gradient, learns in zip(gradients, context.learning, strict=True) if learns)
        planned = context.recipe.planned.plan.backward.inputs[len(arguments) :]
        with torch_internals.without_autocast(), torch_internals.without_function_modes():
            for value, gradient in zip(planned, incoming, strict=False):
                fits = gradient is None or not gradient.numel()
                arguments.append(gradient if fits else conform(value, gradient.to_dense(), gradient.device))  # type: ignore[union-attr]
            return context.passes[1](arguments)  # type: ignore[no-any-return]
