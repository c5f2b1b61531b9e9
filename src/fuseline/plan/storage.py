"""Decides which elementwise values are stored, and which are evaluated by whoever uses them.

This is at once the choice of what to fuse into a prologue and of what to keep for backward: backward keeps
exactly the stored values of forward that it reads.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf, prod

from fuseline.ir.graph import Anchor, Concatenate, Convolve, Elementwise, Extend, Graph, Node, Pointwise, Reduce
from fuseline.ir.layout import ceil_divide, planned, step_in_planes
from fuseline.ir.terms import CHANNEL, DEPTH, WIDTH, Constant, Resample, Value
from fuseline.perf.cost import seconds
from fuseline.perf.machine import Machine
from fuseline.perf.work import Work, instruction_count, transposed_numbers
from fuseline.plan.bodies import Placement
from fuseline.plan.expressions import Expression, Expressions
from fuseline.plan.layout import form_of
from fuseline.plan.sweeps import GPU_ROUNDS

# A convolution's prologue also runs on each box's halo; boxes have about this many voxels for each of their own,
# or more where a long window reaches beyond a box of this side.
HALO, BOX_SIDE = 1.5, 14
# A kernel evaluates per-channel values once a box. That is not free, or chains of them would grow without end.
BOXES = 256
# Added arithmetic mostly runs while a body waits for memory. On a Zen 3, counting all of it made MobileNet's
# training step up to a tenth slower.
EXPOSED = 0.2


def choose_stored(graph: Graph, machine: Machine) -> frozenset[Value]:
    """Starts with every candidate stored, and inlines those that save time, the largest saving first."""
    required = {node.inputs[1] for node in graph.nodes if isinstance(node.operation, Convolve)}
    required.update(v for node in graph.nodes for v in node.outputs if v.strides is not None)
    required.update(graph.snapshots)
    candidates = [n.output for n in graph.nodes if _is_candidate(graph, n) and n.output not in required]
    # Masks come second. Otherwise a mask and its activation would each be kept because the other's pass is there.
    stored = required | {value for value in candidates if not value.is_mask}
    judge = _Judge(graph, Expressions(graph, stored), machine)

    def inline_what_pays() -> None:
        while savings := {v: saved for v in candidates if v in stored and (saved := judge.saving(v)) > 0}:
            for value in sorted(savings, key=savings.__getitem__, reverse=True):
                # Each fusion changes what its neighbours would save.
                if judge.saving(value) > 0:
                    stored.remove(value)

    inline_what_pays()
    stored.update(value for value in candidates if value.is_mask)
    inline_what_pays()
    # Only now is it known which snapshots backward reads.
    stored.difference_update([value for value in graph.snapshots if not judge.reaches_backward(value)])
    for value in candidates:
        # Bits are written a whole vector at a time, which pieces of a concatenation do not line up with.
        if value.is_mask and value in stored and judge.expressions.computing(value).breaks:
            stored.update(graph.producers[value].inputs)
    return frozenset(stored)


def _is_candidate(graph: Graph, node: Node) -> bool:
    """Within a plain chain, storing a link early is never better than storing the last."""
    if not isinstance(node.operation, Elementwise) or isinstance(node.operation, Constant | Extend):
        return False
    first, *others = graph.users[node.output]
    ends_chain = bool(first.staged) or isinstance(first.operation, Concatenate | Extend)
    # A voxel's one number would be evaluated again for each vector of its user's channels.
    shape = node.output.shape
    spreads = isinstance(first.operation, Pointwise) and shape[CHANNEL] < first.output.shape[CHANNEL]
    ends_chain |= spreads and max(shape[DEPTH:]) > 1
    return bool(others) or ends_chain or first.backward != node.backward


def _repeats(node: Node) -> float:
    """How often its kernel stages each voxel, as neighbouring boxes share some."""
    if isinstance(node.operation, Resample):
        return prod(len(set(axis.sources)) / axis.inputs for axis in node.operation.maps if axis)
    window = getattr(node.operation, "window", None)
    if window is None or not any(map(int.__gt__, window.kernel, window.stride)):
        return 1
    pairs = zip(window.kernel, window.stride, strict=True)
    return max(HALO, prod(1 + max(0, taps / stride - 1) / BOX_SIDE for taps, stride in pairs))


def _longest_step(node: Node) -> int:
    """Along the width, between voxels that its kernel stages in turn: over those that it skips, or in a sub-grid."""
    if (window := getattr(node.operation, "window", None)) is None:
        return 1
    return int(window.dilation[-1] if window.kernel[-1] > 1 else window.stride[-1])


class _Judge:
    def __init__(self, graph: Graph, expressions: Expressions, machine: Machine) -> None:
        self.graph, self.expressions, self.machine = graph, expressions, machine
        self.volatile = {graph.base(value) for value in graph.volatile}
        self.batch = graph.typical_batch
        self._known_reads, self._known_for = dict[Node, set[Value]](), -1

    def saving(self, value: Value) -> float:
        """Seconds saved by inlining a stored value: infinite where that is free, and minus that where forbidden."""
        node, expression = self.graph.producers[value], self.expressions.computing(value)
        sites = {site: self._reads(site) for site in self._sites(value)}
        crosses = not node.backward and any(site.backward for site in sites)
        if crosses and any(self.graph.base(leaf) in self.volatile for leaf in expression.leaves):
            return -inf
        ready = self._ready(expression.leaves)
        # A site that can join the kernel that has the value's operands at hand gets it for nothing either way.
        elsewhere = {site: reads for site, reads in sites.items() if not self._joins(site, reads, value, ready)}
        if not elsewhere:
            return inf

        stored = self._traffic([value], value) + self._evaluation(expression, value)
        inlined = 0.0
        if len(elsewhere) == len(sites):
            at_hand = [leaf for leaf in expression.leaves if self._is_at_hand(leaf, value, expression, ready)]
            stored += self._traffic([leaf for leaf in expression.leaves if leaf not in at_hand], value)
            stored += 0 if at_hand else seconds(Work(launches=1), self.machine)
        for leaf in expression.leaves:
            # An anchor's raw output is not written at all while its epilogue is the only user.
            if isinstance(self.graph.producers[leaf].operation, Anchor) and all(s is node for s in self._sites(leaf)):
                inlined += self._traffic([leaf], leaf)
        for site, reads in elsewhere.items():
            repeats = _repeats(site)
            stored += repeats * self._traffic([value], value)
            extra = [leaf for leaf in expression.leaves if leaf not in reads]
            inlined += repeats * (self._traffic(extra, value) + self._evaluation(expression, value))
        return stored - inlined

    def reaches_backward(self, value: Value) -> bool:
        return any(site.backward for site in self._sites(value))

    def _sites(self, value: Value) -> Iterator[Node]:
        """The nodes whose kernels would evaluate the value if it were not stored."""
        seen, pending = set(), list(self.graph.users[value])
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if node.outputs and self.expressions.is_inlined(node.outputs[0]):
                    pending.extend(self.graph.users[node.output])
                else:
                    yield node

    def _reads(self, site: Node) -> set[Value]:
        # The set of stored values only ever grows or shrinks between two questions, so its size tells its state.
        if self._known_for != len(self.expressions.stored):
            self._known_reads, self._known_for = {}, len(self.expressions.stored)
        if site not in self._known_reads:
            self._known_reads[site] = {leaf for value in site.inputs for leaf in self.expressions.reading(value).leaves}
        return self._known_reads[site]

    def _ready(self, leaves: Iterable[Value]) -> int:
        """The place in the graph at which the last of these exists."""
        producers = (self.graph.producers.get(self.graph.base(leaf)) for leaf in leaves)
        return max((self.graph.order[node] for node in producers if node), default=-1)

    def _joins(self, site: Node, reads: set[Value], value: Value, ready: int) -> bool:
        if not isinstance(site.operation, Elementwise | Reduce):
            return False
        shape = site.inputs[0].shape if isinstance(site.operation, Reduce) else site.output.shape
        same_pass = site.backward == self.graph.producers[value].backward
        # Per-channel operands are as good as always ready in time, wherever the graph lists them.
        later = [leaf for leaf in reads - {value} if leaf.shape == shape and self._ready([leaf]) > ready]
        merged = [leaf for leaf in reads if isinstance(self.graph.producers[leaf].operation, Reduce)]
        return same_pass and shape == value.shape and not later and self._ready(merged) <= ready

    def _is_at_hand(self, leaf: Value, value: Value, expression: Expression, ready: int) -> bool:
        """Whether the value can join the kernel that makes this leaf."""
        producer = self.graph.producers[leaf]
        has_epilogue = isinstance(producer.operation, Anchor | Elementwise)
        same_pass = producer.backward == self.graph.producers[value].backward
        aligned = leaf.shape == value.shape and leaf not in expression.shifted
        return has_epilogue and same_pass and aligned and self.graph.order[producer] == ready

    def _traffic(self, leaves: Iterable[Value], value: Value) -> float:
        """Seconds to move as much of each leaf as the value covers."""
        moved = gathered = 0.0
        for leaf in leaves:
            elements = min(self._elements(leaf), self._elements(value))
            moved += leaf.stored_bytes * elements / leaf.elements
            anchors = self._anchors(value)
            if leaf.strides and leaf.strides[CHANNEL] > 1 and not all(self._is_planar(each, leaf) for each in anchors):
                lanes, width = self.machine.target.lanes, leaf.shape[WIDTH]
                step = step_in_planes(leaf.strides) * max(map(_longest_step, anchors)) or lanes
                gathered += elements / width * transposed_numbers(width, step, lanes)
        return seconds(Work(memory_bytes=moved, converted_numbers=gathered), self.machine)

    def _anchors(self, value: Value) -> list[Node]:
        """Those that stage it, with halos or without."""
        users = self.graph.users[value]
        beyond = [self._anchors(user.output) for user in users if isinstance(user.operation, Extend)]
        return [user for user in users if user.staged] + list(chain(*beyond))

    def _is_planar(self, anchor: Node, leaf: Value) -> bool:
        """Whether its kernel would read these planes as they lie."""
        read = [Placement(leaf, leaf.strides or ())]
        return (
            isinstance(anchor.operation, Convolve)
            and form_of(anchor, read, self.batch, self.machine).convolution.planar
        )

    def _elements(self, value: Value) -> int:
        return prod(planned(value.shape, self.batch))

    def _evaluation(self, expression: Expression, value: Value) -> float:
        lanes, instructions = self.machine.target.lanes, 0
        voxels = self._elements(value) // value.shape[CHANNEL]
        # On a GPU each thread evaluates them for itself, once in all its rounds.
        repeats = max(BOXES, voxels // GPU_ROUNDS) if self.machine.target.is_gpu else BOXES
        for node in expression.nodes:
            shape = node.output.shape
            places = voxels if max(shape[DEPTH:]) > 1 else repeats
            if isinstance(node.operation, Pointwise):
                instructions += instruction_count(node.operation.function) * places * ceil_divide(shape[CHANNEL], lanes)
        return seconds(Work(pointwise_vectors=instructions * EXPOSED), self.machine)
