"""Whether PyTorch's own convolution would beat ours."""

from math import prod

from fuseline.ir.terms import BATCH, CHANNEL, Shape, Window
from fuseline.ir.tiling import describe_convolution
from fuseline.perf.cost import seconds
from fuseline.perf.demands import library_demand, sweep_demand
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import rank_schedules
from fuseline.perf.work import FLOAT_BYTES

# With fewer channels than lanes, PyTorch's kernels run at about half their rate, as measured on a Zen 3.
THIN_PENALTY = 2
# A smaller predicted gain is within the model's error. On a Zen 3, PyTorch lost on wide layers that were so close.
MARGIN = 0.25


def delegation_saves(
    source: Shape, result: Shape, window: Window, transposed: bool, gradient: bool, machine: Machine, winograd: bool
) -> float:
    """Seconds surely saved by leaving one convolution, or its weight gradient, to PyTorch. Mostly it is negative.

    Both fields then have to be written out and converted, which ours would have had fused in.
    """
    convolution, _ = describe_convolution(source, result, window, transposed)
    ours = rank_schedules(convolution, source[BATCH], gradient, machine, winograd)[0].seconds
    weights = convolution.weights
    coarse = source if transposed else result
    flops, written = 2 * weights * prod(coarse) / coarse[CHANNEL], weights if gradient else prod(result)
    group = convolution.one_group
    if min(group.input_channels, group.output_channels) < machine.target.lanes:
        flops *= THIN_PENALTY
    read = prod(source) + prod(result) + weights - written
    demands = [library_demand(flops, FLOAT_BYTES * read, FLOAT_BYTES * written, is_convolution=True)]
    for numbers in (prod(source), prod(result)):
        demands.append(sweep_demand(2 * numbers / machine.target.lanes, 2 * FLOAT_BYTES * numbers, machine, numbers))
    return (1 - MARGIN) * ours - sum(seconds(demand.work, machine) for demand in demands)
