"""Compares a model on a split volume with one process in float64."""

import copy
import warnings
from contextlib import nullcontext

import numpy
import torch
from support import TOLERANCE, Activations, Ran, WithSigns, assert_close, our_signs
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.distributed import placement, sbp, to_global, to_local
from fuseline.frontends.pytorch.substitutions import BEFORE_DYNAMO, Substituting
from fuseline.runtime.runner import recording

GATHERS = ".*gathers the whole volume"


def whole(item):
    return to_local(to_global(item, placement.all("cpu"), sbp.broadcast))


def spread(tensor, where, layout):
    return to_global(to_global(tensor, placement.all("cpu"), sbp.broadcast), where, layout)


def spatial(model, where=None):
    where = where or placement.all("cpu")
    return to_global(model, where, (sbp.broadcast,) * numpy.ndim(where.ranks), spatial=True)


def compare(model, x, layout=None, where=None, compiled=False, gathers=False):
    """Outputs, gradients and buffers. It returns the outputs and what ran, and fails if a gathering warns."""
    where, layout = where or placement.all("cpu"), layout or (sbp.split(2),)
    reference, exact = copy.deepcopy(model).double(), x.detach().double().requires_grad_()
    with Activations() as seen:
        copy.deepcopy(model)(x.clone())
    ours, tolerance = spread(x, where, layout).requires_grad_(), TOLERANCE if x.dtype == torch.float32 else 1e-10
    spatial(model, where)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if gathers else "error", GATHERS)
        if follows := compiled and seen.count:
            with Substituting(BEFORE_DYNAMO):
                signs = whole(our_signs(model, [ours.detach()]))
        with WithSigns(signs) if follows else nullcontext():
            expected = tree_leaves(reference(exact))
        gradients = [torch.randn_like(each) for each in expected]
        with recording() as events:
            outputs = tree_leaves((fuseline.compile(model) if compiled else model)(ours))
            layouts = [[sbp.broadcast if each.is_partial() else each for each in y.placements] for y in outputs]
            torch.autograd.backward(
                outputs, list(map(spread, [g.to(x.dtype) for g in gradients], [where] * 9, layouts))
            )
    torch.autograd.backward(expected, gradients)
    found = {f"output {number}": pair for number, pair in enumerate(zip(outputs, expected, strict=True))}
    found |= {name: (own, reference.get_buffer(name)) for name, own in model.named_buffers()}
    leaves = {name: (own, reference.get_parameter(name)) for name, own in model.named_parameters()}
    for name, (own, wanted) in (leaves | {"the input": (ours, exact)}).items():
        assert (own.grad is None) == (wanted.grad is None), name
        found |= {} if own.grad is None else {f"the gradient of {name}": (own.grad, wanted.grad)}
    for (name, (_, wanted)), own in zip(found.items(), whole([own for own, _ in found.values()]), strict=True):
        if wanted.abs().max() < 1e-9:
            # As for a bias before a norm, whose gradient is a sum that cancels.
            assert own.abs().max() < 50 * tolerance, name
        else:
            assert_close(own, wanted.double(), f"{name}, on {tuple(x.shape)} with {layout},", tolerance)
    return outputs, Ran(events)
