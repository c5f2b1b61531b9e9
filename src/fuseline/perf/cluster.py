"""A step on several ranks, from one process's plan: each launch's share, and the messages between launches.

It follows the busiest rank, which has a neighbour on each side and one link for all that it sends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from fuseline.ir.kernels import Correlate, CorrelateGradient, Merge, Pool, Remap, Unpack
from fuseline.ir.layout import ceil_divide
from fuseline.ir.maps import sources_of
from fuseline.ir.memory import total_bytes
from fuseline.ir.program import Instruction, Launch
from fuseline.ir.terms import DEPTH, Statistic
from fuseline.ir.tiling import Axis
from fuseline.perf.cost import seconds
from fuseline.perf.demands import demand_in_run
from fuseline.perf.machine import Machine
from fuseline.perf.schedule import rank_schedules
from fuseline.perf.work import FLOAT_BYTES

CALL_SECONDS = 1e-3
"""Of a collective on the CPU, with the Python around it and the run of kernels that it ends. From a Zen 2."""
MESSAGE_SECONDS = 5e-5
"""For each further rank that a norm's statistics go to. A guess, as more ranks than cores cannot be timed."""
COPIED_BYTES_PER_SECOND = 2e9
"""Sending and receiving through TCP take this from the rank's own cores. From the same."""


class Cluster(NamedTuple):
    ranks: int
    bytes_per_second: float
    latency: float
    axis: int | None
    """Of the fields, along which they are split. None says that the plan is for a rank's own samples."""
    early_bytes: int
    """Gradients from this size on are summed while backward runs."""


@dataclass
class Timeline:
    cluster: Cluster
    now: float = 0
    computing: float = 0
    sent_bytes: float = 0
    link_free_at: float = 0

    def send(self, size: float, hops: int) -> float:
        """When it will have arrived."""
        self.now += CALL_SECONDS + size / COPIED_BYTES_PER_SECOND
        self.sent_bytes += size
        self.link_free_at = max(self.link_free_at, self.now) + size / self.cluster.bytes_per_second
        return self.link_free_at + hops * self.cluster.latency

    def send_beside(self, size: float, hops: int) -> float:
        """On a connection of its own, so that it shares the link with what is under way and does not queue."""
        busy = self.link_free_at > self.now
        return min(
            self.send(size, hops),
            self.now + (1 + busy) * size / self.cluster.bytes_per_second + hops * self.cluster.latency,
        )

    def sum_over_ranks(self, size: float) -> float:
        others = self.cluster.ranks - 1
        return self.send(2 * size * others / self.cluster.ranks, 2 * others)

    def compute(self, duration: float) -> None:
        self.now, self.computing = self.now + duration, self.computing + duration


def play(instructions: Sequence[Instruction], gradient_bytes: int, cluster: Cluster, machine: Machine) -> Timeline:
    """`gradient_bytes` is for all parameters."""
    timeline, share, summed_at, has_halo = Timeline(cluster), 1 / cluster.ranks, 0.0, False
    for instruction in instructions:
        demand = demand_in_run(instruction, machine)
        duration = seconds(demand.work, machine) if demand else 0
        kernel = instruction.kernel if isinstance(instruction, Launch) else None
        if isinstance(kernel, Merge) and isinstance(instruction, Launch):
            timeline.compute(duration)
            # Backward takes a norm's two sums in one collective, and forward's plan says which norms there are.
            if kernel.statistic is Statistic.MOMENTS and (kernel.over_batch or cluster.axis):
                size = (cluster.ranks - 1) * 24 * kernel.channels * (1 if kernel.over_batch else instruction.batch)
                for _ in range(2 if gradient_bytes else 1):
                    timeline.now = timeline.send_beside(size, 1) + (cluster.ranks - 2) * MESSAGE_SECONDS
        elif isinstance(kernel, Unpack) and isinstance(instruction, Launch):
            if (size := total_bytes(instruction.outputs)) >= cluster.early_bytes:
                summed_at, gradient_bytes = timeline.sum_over_ranks(size), max(1, gradient_bytes - size)
        elif (
            cluster.axis
            and isinstance(instruction, Launch)
            and isinstance(kernel, Correlate | CorrelateGradient | Pool | Remap)
        ):
            share, halo_bytes, interior = _piece(instruction, cluster, machine)
            # A weight gradient has its layer's halo at hand if the input gradient came first.
            is_shared = has_halo and isinstance(kernel, CorrelateGradient)
            has_halo = instruction.backward and isinstance(kernel, Correlate) and not kernel.weight_gradient
            arrival = timeline.send_beside(halo_bytes, 1) if halo_bytes and not is_shared else 0
            timeline.compute(duration * share * interior)
            timeline.now = max(timeline.now, arrival)
            timeline.compute(duration * share * (1 - interior))
        else:
            timeline.compute(duration * (share if cluster.axis and kernel else 1))
    if gradient_bytes:
        timeline.now = max(summed_at, timeline.sum_over_ranks(gradient_bytes))
    return timeline


def _piece(launch: Launch, cluster: Cluster, machine: Machine) -> tuple[float, float, float]:
    """A rank's share of the time, the bytes of its halos, and the share of its boxes that need none."""
    assert cluster.axis is not None
    kernel, along = launch.kernel, cluster.axis - DEPTH
    if isinstance(kernel, Remap):
        extents = kernel.input_extent
        own = _busiest(kernel.extent[along], cluster.ranks)
        halo = _halo(sources_of(kernel.maps[along], own), extents[along], cluster.ranks) if len(own) > 1 else 0
        plane = FLOAT_BYTES * launch.batch * kernel.channels * prod(extents) / extents[along]
        return len(_busiest(extents[along], cluster.ranks)) / extents[along], halo * plane, 0
    assert isinstance(kernel, Correlate | CorrelateGradient | Pool)
    whole, is_gradient = kernel.convolution, isinstance(kernel, CorrelateGradient)
    axis = whole.axes[along]
    own = _busiest(axis.outputs, cluster.ranks)
    read = _read_by(axis, own)
    axes = list(whole.axes)
    axes[along] = axis._replace(
        inputs=max(1, len(read)), outputs=len(own), padding=0 if axis.spread == 1 else axis.padding
    )
    before, after = (
        rank_schedules(each, launch.batch, is_gradient, machine, True)[0]
        for each in (whole, whole._replace(axes=tuple(axes)))
    )
    planes_per_box = after.schedule.box[1 + along] * after.schedule.tile[along] * axis.spread
    boxes = ceil_divide(len(own), planes_per_box)
    channels = whole.output_channels if is_gradient else whole.input_channels
    lengths = [each.outputs if is_gradient else each.inputs for each in whole.axes]
    plane = FLOAT_BYTES * launch.batch * channels * prod(lengths) / lengths[along]
    interior = max(0, 1 - min(2, cluster.ranks - 1) / boxes) / launch.batch if not along else 0
    return after.seconds / before.seconds, _halo(read, axis.inputs, cluster.ranks) * plane, interior


def _busiest(planes: int, ranks: int) -> range:
    """Those of the second rank, or with only two, of the first."""
    most = ceil_divide(planes, ranks)
    return range(most, 2 * most) if ranks > 2 and planes >= 2 * most else range(most)


def _read_by(axis: Axis, outputs: range) -> range:
    first, last = (output * axis.stride - axis.padding for output in (outputs[0], outputs[-1]))
    return range(ceil_divide(first, axis.spread), (last + axis.reach - 1) // axis.spread + 1)


def _halo(read: range, planes: int, ranks: int) -> int:
    """With two ranks, the more that either needs."""
    held = _busiest(planes, ranks)
    before, after = max(0, held.start - read.start), max(0, min(read.stop, planes) - held.stop)
    return before + after if ranks > 2 else max(before, after)
