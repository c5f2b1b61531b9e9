"""Whether PyTorch's own operators would beat ours."""

from math import prod
from typing import NamedTuple

from fuseline.ir.operators import ONE_VOXEL
from fuseline.ir.program import Program
from fuseline.ir.terms import BATCH, CHANNEL, Shape, Window
from fuseline.ir.tiling import describe_convolution
from fuseline.perf.cost import seconds
from fuseline.perf.demands import demand, demand_in_run, library_demand, sweep_demand
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import filling_vectors, rank_schedules
from fuseline.perf.work import FLOAT_BYTES, TRANSPOSED_SHARE

# How often PyTorch moves what a convolution's windows read, beside its arithmetic. From a fit to 1,200 random layers on
# a Zen 4. oneDNN has direct kernels for dense layers, for groups of a multiple of four channels and for a plain
# depthwise layer's forward pass. For all else it unfolds the windows, as PyTorch always does without it.
DIRECT_PASSES, DEPTHWISE_PASSES, UNFOLDING_PASSES, PASSES_WITHOUT_ONEDNN = 1, 0.2, 4, 9
# A smaller predicted gain is within the model's error. On a Zen 3, PyTorch lost on wide layers that were so close.
MARGIN = 0.25
# In launches: Dynamo's guards and our wrappers, on the cold caches that kernels leave behind.
HANDOVER_LAUNCHES = 12


class Layer(NamedTuple):
    """One pass of a convolution, from the field that it reads to the other. A weight gradient reads both."""

    source: Shape
    result: Shape
    window: Window
    transposed: bool
    gradient: bool


def library_seconds(layer: Layer, machine: Machine, has_onednn: bool) -> float:
    """On contiguous tensors."""
    source, result, window, transposed, gradient = layer
    convolution, _ = describe_convolution(source, result, window, transposed)
    group, weights = convolution.one_group, convolution.weights
    coarse, fine = (source, result) if transposed else (result, source)
    # It may skip the taps that meet only padding, but it reorders them all.
    stored = convolution.channel_pairs * prod(window.kernel)
    voxels, written = prod(coarse) / coarse[CHANNEL], stored if gradient else prod(result)
    if not has_onednn:
        passes: float = PASSES_WITHOUT_ONEDNN
    elif convolution.channelwise:
        passes = UNFOLDING_PASSES if transposed or gradient or max(window.dilation) > 1 else DEPTHWISE_PASSES
    else:
        is_direct = window.groups == 1 or group.input_channels % 4 == group.output_channels % 4 == 0
        passes = DIRECT_PASSES if is_direct else UNFOLDING_PASSES
    read = prod(source) + prod(result) + stored - written
    work = library_demand(2 * weights * voxels, FLOAT_BYTES * read, FLOAT_BYTES * written, is_convolution=True).work
    unfolded = FLOAT_BYTES * voxels * fine[CHANNEL] * prod(axis.taps for axis in convolution.axes)
    return seconds(work._replace(library_bytes=work.library_bytes + passes * unfolded), machine)


def delegation_saves(layer: Layer, machine: Machine, winograd: bool, has_onednn: bool) -> float:
    """Seconds surely saved by leaving it to PyTorch. Mostly it is negative.

    Both fields then have to be written out and converted, which ours would have had fused in.
    """
    theirs = library_seconds(layer, machine, has_onednn)
    for numbers in map(prod, (layer.source, layer.result)):
        sizes = 2 * numbers / machine.target.lanes, 2 * FLOAT_BYTES * numbers
        theirs += seconds(sweep_demand(*sizes, machine, TRANSPOSED_SHARE * numbers).work, machine)
    return (1 - MARGIN) * _our_seconds(layer, machine, winograd) - theirs


def product_delegation_saves(source: Shape, result: Shape, gradient: bool, unstored: int, machine: Machine) -> float:
    """Likewise for a linear layer. `unstored` numbers of its operands would have to be written out first."""
    weights = source[CHANNEL] * result[CHANNEL]
    written = weights if gradient else prod(result)
    read = prod(source) + prod(result) + weights - written
    flops = 2 * prod(source) * result[CHANNEL]
    demands = [library_demand(flops, FLOAT_BYTES * read, FLOAT_BYTES * written, is_convolution=False)]
    if unstored:
        demands.append(sweep_demand(2 * unstored / machine.target.lanes, 2 * FLOAT_BYTES * unstored, machine))
    ours = _our_seconds(Layer(source, result, ONE_VOXEL, False, gradient), machine, winograd=False)
    return (1 - MARGIN) * ours - sum(seconds(demand.work, machine) for demand in demands)


def gains_nothing(programs: list[Program], eager_seconds: float, machine: Machine) -> bool:
    """Whether a whole graph is better off in PyTorch. `eager_seconds` is for the operators that became kernels.

    A tiny graph's handover counts only in part, so that a trial on a small input shows the kernels of a large one.
    """
    demands = (demand_in_run(launch, machine) for program in programs for launch in program.launches)
    ours = sum(seconds(demand.work, machine) for demand in demands if demand)
    handover = len(programs) * HANDOVER_LAUNCHES * machine.profile.unit_seconds.launches
    return ours + min(handover, MARGIN * eager_seconds) >= eager_seconds


def is_bound_by_launches(programs: list[Program], machine: Machine) -> bool:
    """Whether a GPU would wait for our Python, which takes longer over each launch than PyTorch's own code."""
    instructions = [instruction for program in programs for instruction in program.instructions]
    demands = filter(None, (demand(instruction, machine) for instruction in instructions))
    working = sum(seconds(each.work._replace(launches=0, library_calls=0), machine) for each in demands)
    launches = len(instructions) + len(programs) * HANDOVER_LAUNCHES
    return launches * machine.profile.unit_seconds.launches > working


def _our_seconds(layer: Layer, machine: Machine, winograd: bool) -> float:
    convolution, _ = describe_convolution(layer.source, layer.result, layer.window, layer.transposed)
    problem = layer.source[BATCH], layer.gradient, machine
    return rank_schedules(filling_vectors(convolution, *problem), *problem, winograd)[0].seconds
