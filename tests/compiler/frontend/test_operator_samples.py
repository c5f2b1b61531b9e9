"""PyTorch's own samples for each operator that we lower. FULL_SAMPLES=1 runs them all, in place of a few each."""

import os
import random
from functools import cache
from unittest import mock

import pytest
import torch
from support import Ran
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fuseline.frontends.pytorch.passes import Trace
from fuseline.frontends.pytorch.recipes import start_passes
from fuseline.frontends.pytorch.substitutions import SUBSTITUTES, Substituting
from fuseline.runtime.runner import recording

EVERY_SAMPLE, SAMPLES = bool(os.environ.get("FULL_SAMPLES")), 4
pytestmark = [pytest.mark.slow] * EVERY_SAMPLE
FUNCTIONAL = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d batch_norm group_norm instance_norm
    relu relu6 leaky_relu prelu hardtanh hardsigmoid hardswish silu gelu elu selu
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    interpolate:nearest interpolate:nearest-exact interpolate:linear interpolate:bilinear interpolate:trilinear
    interpolate:area pad:constant pad:reflect pad:replicate pad:replicate_negative cross_entropy nll_loss
    linear layer_norm rms_norm
"""
OTHERS = """
    add sub rsub mul div:no_rounding_mode neg sqrt rsqrt reciprocal exp log abs maximum minimum square
    sigmoid tanh softmax log_softmax sum mean cat repeat clone constant_pad_nd addcmul mm addmm native_layer_norm
    roll
"""
VIEWS = "permute", "transpose", "flatten"
OPERATORS = [*(f"nn.functional.{name}" for name in FUNCTIONAL.split()), *OTHERS.split(), *VIEWS]


@cache
def operator_infos():
    # The import would forbid setting PyTorch's flags for the rest of the process.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {f"{info.name}:{info.variant_test_name}".removesuffix(":"): info for info in op_db}


def evaluate(info, sample, dtype, prepare=lambda function: function):
    """The results, the gradients under random ones, and what became of the inputs."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [
        (t.detach().to(dtype if t.is_floating_point() else t.dtype, copy=True)).requires_grad_(t.requires_grad)
        for t in (leaves[place] for place in places)
    ]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, arguments, keywords = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        if info.name in VIEWS:
            # Alone, a view needs no kernel.
            return [info.op(first.tanh(), *arguments, **keywords).exp()]
        return tree_leaves(info.op(first, *arguments, **keywords))

    results = list(prepare(function)(*tensors))
    roots, wanted = [r for r in results if r.requires_grad], [t for t in tensors if t.requires_grad]
    torch.manual_seed(0)
    incoming = [torch.randn(root.shape).to(root.dtype) for root in roots]
    gradients = torch.autograd.grad(roots, wanted, incoming, materialize_grads=True) if roots else ()
    return [tensor.detach().double() for tensor in (*results, *gradients, *tensors)]


def compiled(function):
    """As `torch.compile` would have it, less the seconds that Dynamo takes."""

    def substituted(*tensors):
        with Substituting(SUBSTITUTES):
            return function(*tensors)

    def run(*tensors):
        trace = Trace(substituted, tensors, frozen=False)
        return trace.wrapping(*start_passes(trace.planned, False, trace.objects))(*tensors)

    return run


def distance(result, reference):
    assert result.shape == reference.shape
    same = (result == reference) | (result.isnan() & reference.isnan())
    return float(torch.where(same, 0, result - reference).norm().nan_to_num(torch.inf))


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.without_compile
def test_forward_and_backward(name, guarded_buffers):
    info = operator_infos()[name]
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    random.Random(0).shuffle(samples)
    lowered = 0
    for sample in samples:
        with recording() as events:
            ours = evaluate(info, sample, torch.float32, compiled)
        eager, exact = (evaluate(info, sample, dtype) for dtype in (torch.float32, torch.float64))
        for index, (result, plain, reference) in enumerate(zip(ours, eager, exact, strict=True)):
            # The samples' numbers are of order one, and some of their results cancel to nothing.
            size = max(1.0, float(reference.nan_to_num(0, 0, 0).norm()))
            limit = max(2e-5 * size, 10 * distance(plain, reference))
            assert distance(result, reference) <= limit or distance(result, plain) == 0, (index, sample.summary())
        ran = Ran(events)
        lowered += bool(ran.kernels()) and not ran.fallbacks
        if lowered == SAMPLES and not EVERY_SAMPLE:
            break
    assert lowered, f"no sample ran on our kernels alone: {ran.fallbacks}"
