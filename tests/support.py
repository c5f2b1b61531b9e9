"""Comparing with float64, and seeing what ran."""

import copy
import operator
import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import settings, strategies
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.frontends.pytorch.backend import backend
from fuseline.ir.kernels import CorrelateGradient, weight_gradient_in
from fuseline.ir.program import Fallback, Launch
from fuseline.perf.schedule import spaces
from fuseline.plan import joining, planner
from fuseline.runtime.runner import recording

TOLERANCE = 2e-5
# Operators that compute nothing, or only count batches.
BOOKKEEPING = ("a view", "torch.int64", "got no gradient")
ACTIVATIONS = (torch.relu, torch.relu_, functional.relu, functional.leaky_relu)

channel_counts = strategies.sampled_from([1, 3, 7, 17, 16, 24, 32, 40])
fewer_examples = settings(max_examples=settings().max_examples // 2)
"""For tests whose examples take seconds each."""
targets = strategies.sampled_from(["avx512", "avx2", "neon"])


HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")


def import_monai():
    if not HAS_TORCHSCRIPT:
        pytest.skip("MONAI needs TorchScript, which this PyTorch lacks", allow_module_level=True)
    return pytest.importorskip("monai")


def on_target(name):
    """Plans for this CPU family, unless the test is of the Triton kernels."""
    return mock.patch.dict(os.environ, FUSELINE_TARGET=os.environ.get("FUSELINE_TARGET", name))


@contextmanager
def any_schedule(random, tile=None):
    def scheduler(convolution, batch, gradient, machine, winograd):
        options = spaces(convolution, batch, gradient, machine, winograd)
        space = random.choice([option for option in options if tile in (None, option.tile)])
        return space.schedule(tuple(random.randrange(len(option)) for option in space.options))

    with (
        mock.patch.object(planner, "choose_schedule", scheduler),
        mock.patch.object(joining, "sharing_pays", lambda *_: random.choice([False, True])),
        mock.patch.object(joining, "expanding_pays", lambda *_: True),
    ):
        yield


def relative_error(result, reference):
    assert result.shape == reference.shape
    difference = (result.detach().double() - reference.detach()).norm()
    return float(difference / reference.detach().norm()) if difference != 0 else 0.0


def assert_close(result, reference, what="result", tolerance=TOLERANCE):
    error = relative_error(result, reference)
    assert error <= tolerance, f"{what} is off by {error:.1e}"


@dataclass
class Ran:
    events: list

    def kernels(self, kind=object):
        launches = (event.instruction for event in self.events if isinstance(event.instruction, Launch))
        kernels = [launch.kernel for launch in launches]
        if kind is CorrelateGradient:
            kernels = map(weight_gradient_in, kernels)
        return [kernel for kernel in kernels if isinstance(kernel, kind)]

    @property
    def fallbacks(self):
        """Reasons by operator, less the bookkeeping."""
        operations = (event.instruction.operation for event in self.events if isinstance(event.instruction, Fallback))
        return {o.name: o.reason for o in operations if not any(word in o.reason for word in BOOKKEEPING)}


class Function(nn.Module):
    """A model from a function of `self` and the inputs, and the layers that it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomized(model):
    """Norms start as the identity, which would hide mistakes in their weights and running statistics."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if name.endswith(("var", "weight")) else tensor.uniform_(-0.5, 0.5)
    return model


def our_signs(model, inputs):
    """Where each activation's result is positive when our kernels compute it."""
    signs = []

    def tapping(module, examples):
        graph = module.graph
        taps = []
        for node in [node for node in graph.nodes if node.target in ACTIVATIONS]:
            with graph.inserting_after(node):
                taps.append(graph.call_function(operator.gt, (node, 0)))
        output = graph.output_node()
        kept = len(output.args[0])
        output.args = ((*output.args[0], *taps),)
        compiled = backend(module, examples)

        def run(*arguments):
            results = compiled(*arguments)
            signs.extend(results[kept:])
            return results[:kept]

        return run

    twin = copy.deepcopy(model)
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(lambda *inputs: twin(*inputs), backend=tapping, dynamic=False)(*(x.clone() for x in inputs))
    return signs


class WithSigns(TorchFunctionMode):
    """Makes activations follow given signs, since one that flips on rounding moves a gradient by 1e-3.

    It also checks that the signs differ from the true ones only where the value is zero to within rounding.
    """

    def __init__(self, signs, tolerance=TOLERANCE):
        super().__init__()
        self.signs, self.tolerance = list(signs), tolerance

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function not in ACTIVATIONS:
            return function(*arguments, **keywords)
        x, positive = arguments[0], self.signs.pop(0)
        assert (x[positive != (x > 0)].abs() <= 5 * self.tolerance * x.square().mean().sqrt()).all()
        return torch.where(positive, x, x * keywords.get("negative_slope", 0))


def assert_matches_float64(model, *inputs, fallbacks=(), check_strides=True):
    """Checks outputs, gradients and buffers, the strides of the first two, and that only `fallbacks` fell back."""
    reference, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    eager_outputs = tree_leaves(eager(*(x.clone() for x in inputs)))
    with Activations() as seen:
        eager.double()(*(x.double() for x in inputs))
    signs = our_signs(model, inputs) if seen.count else []
    ours = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().contiguous().requires_grad_() for x in inputs]
    # Two roundings to a narrow dtype, each of which Triton's interpreter does by truncating.
    tolerance = max(TOLERANCE, 2 * torch.finfo(inputs[0].dtype).eps)
    with WithSigns(signs, tolerance):
        expected = tree_leaves(reference(*exact))
    # The kernels are to meet the inputs' own strides, as they do in the middle of a model.
    with recording() as events, mock.patch("fuseline.frontends.pytorch.inputs.is_unusual", lambda _: False):
        outputs = tree_leaves(fuseline.compile(model)(*ours))
        gradients = [torch.randn_like(output) for output in outputs]
        torch.autograd.backward(outputs, gradients)
    torch.autograd.backward(expected, [gradient.double().contiguous() for gradient in gradients])

    ran = Ran(events)
    assert ran.kernels()
    assert fallbacks is None or sorted(ran.fallbacks) == sorted(fallbacks), ran.fallbacks
    for index, (output, wanted, plain) in enumerate(zip(outputs, expected, eager_outputs, strict=True)):
        assert_close(output, wanted, f"output {index}", tolerance)
        assert output.dtype == plain.dtype
        assert not check_strides or same_layout(output, plain), (output.shape, output.stride(), plain.stride())
    for (name, buffer), wanted in zip(model.named_buffers(), reference.buffers(), strict=True):
        assert_close(buffer, wanted.double(), name, tolerance)
    leaves = dict(model.named_parameters()) | {f"input {index}": x for index, x in enumerate(ours)}
    for (name, leaf), wanted in zip(leaves.items(), [*reference.parameters(), *exact], strict=True):
        assert (leaf.grad is None) == (wanted.grad is None), name
        if leaf.grad is None:
            continue
        if wanted.grad.abs().max() < 1e-9:
            # As for a bias before a norm: the true gradient is zero, and float64's is its rounding error.
            assert leaf.grad.abs().max() < 1e-9, name
        else:
            assert_close(leaf.grad, wanted.grad, f"the gradient of {name}", tolerance)
        assert name.startswith("input") or same_layout(leaf.grad, leaf)
    return ran


class Activations(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += function in ACTIVATIONS
        return function(*arguments, **(keywords or {}))


def same_layout(first, second):
    return all(a == b for a, b, size in zip(first.stride(), second.stride(), first.shape, strict=True) if size > 1)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_same_use(model, use, tolerance=TOLERANCE):
    """`use` takes a model and a function for random tensors. What it returns must be as in float64, Nones included."""

    def outcome(network, dtype):
        generator = torch.Generator().manual_seed(0)
        torch.manual_seed(1)
        return tree_leaves(use(network, lambda *shape: torch.randn(shape, generator=generator).to(dtype)))

    expected = outcome(copy.deepcopy(model).double(), torch.float64)
    with recording() as events, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Fuseline")
        results = outcome(fuseline.compile(model), torch.float32)
    assert [result is None for result in results] == [wanted is None for wanted in expected]
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is not None:
            assert_close(result, wanted.double(), f"result {index}", tolerance)
    return Ran(events)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]
