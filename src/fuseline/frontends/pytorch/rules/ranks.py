"""What travels between ranks while kernels run: halos, and the sums of gradients."""

from typing import Any

from torch.fx import Node

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.fallbacks import Call, Named
from fuseline.frontends.pytorch.lowering import Fields, Lowering, example_of
from fuseline.frontends.pytorch.planes import extend
from fuseline.frontends.pytorch.rules.registry import lowers, require_cpu
from fuseline.frontends.pytorch.transfers import exchange
from fuseline.ir.graph import Extend
from fuseline.ir.operators import DeclinedError, field_axis
from fuseline.ir.terms import DEPTH, NEEDS_RANKS, RANK, External


@lowers(exchange)
def start_exchange(lowering: Lowering, *arguments: Any) -> Fields:
    """Whatever reads the halos waits for them, and the pass's last step for the rest."""
    lowering.node.update_arg(len(arguments) - 1, False)
    finish = External("finish_transfer", NEEDS_RANKS, Call(Named("finish_transfer"), (), {}), True, is_collective=True)
    lowering.last_steps[exchange] = lambda: lowering.builder.external(finish, [], [])
    raise DeclinedError(NEEDS_RANKS)


@lowers(extend)
def with_halos(
    lowering: Lowering, parts: list[Node], signal: Node | None, axis: int, places: list[int], length: int, fill: float
) -> Fields:
    require_cpu(lowering, "halos are joined by PyTorch")
    builder, axis = lowering.builder, field_axis(axis, len(lowering.result_shape))
    if axis < DEPTH or not example_of(parts[0]).numel():
        raise DeclinedError("only voxels that this rank has are given halos in a kernel")
    operands = [lowering.field(part) for part in parts]
    if signal:
        operands.append(builder.view(lowering.tensor(signal), (1,) * RANK, (0,) * RANK))
    extended = builder.extend(Extend(axis, tuple(places), float(fill)), operands, lowering.field_shape)
    lowering.extended[lowering.node] = extended
    return builder.staged(extended)


@lowers(*filter(None, [torch_internals.wait_operator()]))
def wait(lowering: Lowering, _: Node) -> Fields:
    return lowering.when_needed(NEEDS_RANKS)
