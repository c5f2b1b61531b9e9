"""What `explain` adds for a global model: each rank's memory, and what it hands to the network."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from fuseline.distributed import world
from fuseline.distributed.gradients import sum_gradient_after_backward
from fuseline.frontends.pytorch import torch_internals
from fuseline.tools.report import RankReport, Report, Traffic

_KINDS = {"send": "halos", "all_to_all": "statistics", "all_gather": "gathers", "all_reduce": "sums"}
_ITEM_BYTES = {"float": 4, "int": 4, "double": 8, "long int": 8, "long": 8, "c10::Half": 2, "c10::BFloat16": 2}
"""By the profiler's names. Booleans and bytes take one."""


def sum_gradients_of(twin: nn.Module) -> None:
    """A copy has lost the hooks that do so, and its step has no optimizer to make up for them."""
    for parameter in twin.parameters():
        if isinstance(parameter, DTensor):
            sum_gradient_after_backward(parameter)


def traffic_of(step: Callable[[], object]) -> list[Traffic]:
    """The profiler also sees the collectives of DTensor's own rules, and of code that was never compiled."""
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        step()
    messages, sent = Counter[str](), Counter[str]()
    for name, shape, dtype in torch_internals.first_inputs(profiler):
        backend, _, operation = name.partition(":")
        if backend in ("gloo", "nccl") and operation != "recv":
            messages[kind := _KINDS.get(operation, operation)] += 1
            sent[kind] += math.prod(shape) * _ITEM_BYTES.get(dtype, 1)
    return [Traffic(kind, count, sent[kind]) for kind, count in sorted(messages.items())]


def with_all_ranks(report: Report, model: nn.Module, traffic: list[Traffic]) -> Report:
    state = (*model.parameters(), *model.buffers())
    held = sum((torch_internals.piece_of(each) if isinstance(each, DTensor) else each).nbytes for each in state)
    own = RankReport(distributed.get_rank(), report.measured_seconds, held, report.peak_bytes, traffic)
    return replace(report, ranks=world.from_every_rank(own))
