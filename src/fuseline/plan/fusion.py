"""Groups the graph's work into kernels: stored values and statistics join the kernel that has their operands."""

from collections.abc import Set
from dataclasses import dataclass, field

from fuseline.ir.graph import Anchor, Convolve, Elementwise, Graph, Node, Reduce, View
from fuseline.ir.layout import planned_bytes
from fuseline.ir.terms import CHANNEL, Shape, Statistic, Value
from fuseline.perf.cost import seconds
from fuseline.perf.machine import Machine
from fuseline.perf.work import Work
from fuseline.plan.expressions import Expression, Expressions


@dataclass(eq=False)
class Group:
    """What becomes one kernel, or one fallback."""

    anchor: Node | None
    backward: bool
    shape: Shape | None
    """The field that its epilogue covers, if it has one."""
    breaks: tuple[int, ...] | None = None
    """Where the epilogue's channels are cut, once it has anything to do."""
    stores: list[Value] = field(default_factory=list)
    statistics: list[tuple[Value, Statistic]] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)
    """What it reads from memory."""

    @property
    def results(self) -> list[Value]:
        """What its epilogue has at hand."""
        return [*(self.anchor.outputs[:1] if self.anchor else ()), *self.stores]

    def writes_whole_vectors(self, lanes: int) -> bool:
        """A mask needs that, and a group of a convolution may end in the middle of one."""
        if self.anchor is None or not isinstance(self.anchor.operation, Convolve):
            return True
        groups = self.anchor.operation.window.groups
        inputs, outputs = self.anchor.inputs[0].shape[CHANNEL], self.anchor.output.shape[CHANNEL]
        depthwise = inputs == outputs == groups
        return groups == 1 or depthwise or outputs // groups % lanes == 0


def fuse(graph: Graph, stored: Set[Value], machine: Machine) -> list[Group]:
    expressions = Expressions(graph, stored)
    batch = graph.typical_batch
    groups: list[Group] = []
    places: dict[Value, int] = {}
    accumulated: set[tuple[Value, Statistic]] = set()

    def join(node: Node, shape: Shape, expression: Expression) -> int:
        """The place of the group that saves the most by taking the expression; a new one if none can."""
        ready = max((places.get(graph.base(leaf), -1) for leaf in expression.leaves), default=-1)
        savings = {}
        for place in range(max(ready, 0), len(groups)):
            group = groups[place]
            own = [leaf for leaf in expression.leaves if places.get(graph.base(leaf)) == place]
            fits = (
                group.backward == node.backward and group.shape == shape and group.breaks in (None, expression.breaks)
            )
            fits = fits and (not node.outputs[0].is_mask or group.writes_whole_vectors(machine.target.lanes))
            if fits and all(leaf in group.results and leaf not in expression.shifted for leaf in own):
                # A prologue's reads are of another box than the epilogue's, so only a sweep shares them.
                shared = [
                    leaf for leaf in expression.leaves if leaf in own or (not group.anchor and leaf in group.reads)
                ]
                # Joining an earlier, unrelated kernel would save a launch but keep the result alive for longer.
                if shared or place == len(groups) - 1:
                    work = Work(memory_bytes=sum(planned_bytes(leaf, batch) for leaf in shared))
                    savings[place] = seconds(work, machine)
        place = max(savings, key=savings.__getitem__, default=len(groups))
        if place == len(groups):
            groups.append(Group(None, node.backward, shape))
        groups[place].breaks = expression.breaks
        groups[place].reads.update(leaf for leaf in expression.leaves if places.get(leaf) != place)
        return place

    for node in graph.nodes:
        operation = node.operation
        if isinstance(operation, Elementwise):
            if node.output in stored:
                places[node.output] = join(node, node.output.shape, expressions.computing(node.output))
                groups[places[node.output]].stores.append(node.output)
            continue
        if isinstance(operation, View):
            continue
        group = Group(node, node.backward, node.outputs[0].shape if isinstance(operation, Anchor) else None)
        if isinstance(operation, Reduce):
            (operand,) = node.inputs
            if (operand, operation.statistic) not in accumulated:
                accumulated.add((operand, operation.statistic))
                place = join(node, operand.shape, expressions.reading(operand))
                groups[place].statistics.append((operand, operation.statistic))
        else:
            for value in node.inputs:
                group.reads.update(expressions.reading(value).leaves if value in graph.producers else (value,))
        places.update(dict.fromkeys(node.outputs, len(groups)))
        groups.append(group)
    return groups
