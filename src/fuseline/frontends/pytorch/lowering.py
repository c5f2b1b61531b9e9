"""From an ATen graph to ours. An operator with no rule, or one that its rule declines, is left to PyTorch."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.fallbacks import PLAIN, Call, Named, Operand
from fuseline.frontends.pytorch.nodes import (
    backward_nodes,
    is_collective,
    is_in_effect_order,
    is_tangent,
    is_view,
    memory_of,
    only_changes_strides,
    operator_name,
    require_static,
)
from fuseline.frontends.pytorch.tensors import our_dtype
from fuseline.ir.arrangements import Arranged, Arrangement
from fuseline.ir.builder import Builder
from fuseline.ir.dtypes import OPAQUE
from fuseline.ir.graph import Graph
from fuseline.ir.layout import as_field
from fuseline.ir.normalization import Statistics
from fuseline.ir.operators import DeclinedError
from fuseline.ir.terms import NEEDS_RANKS, RANK, AxisMap, External, Origin, Shape, Value, Window
from fuseline.perf.cost import seconds
from fuseline.perf.demands import library_demand
from fuseline.plan.options import Options

Deferred = Callable[[torch.Tensor], Value]
"""Makes a result that is no field, as a tensor like the example, if something asks for it."""
Fields = Value | Arranged | Deferred | list[Any]
Rule = Callable[..., Fields]
"""Takes the `Lowering` and the operator's own arguments. A bare field has the result's axes in their order. One of
several results may be None: then PyTorch runs the operator too, if something asks for it."""
_VIEW = "a view, which moves no data"


class ChoiceError(DeclinedError):
    """It is better off there, or the user knows already, so there is nothing to warn of."""


class NoGainError(ChoiceError):
    """For a whole graph."""


class Lowering:
    """Each FX node is known as a field, as a tensor, or both. Either form is made from the other on demand,
    which is why layouts are converted only where our kernels and PyTorch meet."""

    def __init__(self, module: fx.GraphModule, rules: Mapping[Any, Rule], options: Options) -> None:
        self.module, self.rules, self.options = module, rules, options
        self.builder = Builder()
        self.node: fx.Node
        """The one being lowered."""
        self.statistics: dict[fx.Node, Statistics] = {}
        """Of each norm, for its backward."""
        self.voxel_statistics: dict[fx.Node, tuple[Statistics, Arrangement]] = {}
        """Likewise, of each layer norm."""
        self.attention_operands: dict[tuple[fx.Node, bool], Value] = {}
        """As its kernels read them, forward and backward, by whether they are addends."""
        self.winners: dict[fx.Node, tuple[Value, Window, Sequence[AxisMap | None]]] = {}
        """Of each max pooling, for its backward, with what gathered its windows."""
        self.dropouts: dict[fx.Node, Arranged] = {}
        """The mask of what each has kept."""
        self.labels: dict[Hashable, Value] = {}
        """The masks that a loss shares with its backward."""
        self.objects: dict[str, Any] = {}
        """What fallbacks name and is no plain data, such as a stored tensor or a branch's graph."""
        self.channel_sums: dict[Value, Value] = {}
        """Sums over batch and voxels that are known without adding anything up."""
        self.convolution_seconds: dict[fx.Node, float] = {}
        """What PyTorch is predicted to take for each that has a kernel."""
        self.missed_convolutions: list[str] = []
        """Why each has no kernel."""
        self.extended: dict[fx.Node, Value] = {}
        """Fields with their halos, as only a prologue can read them."""
        self.last_steps: dict[Hashable, Callable[[], object]] = {}
        """What must be added before the pass under way ends."""
        self.has_collectives = any(map(is_collective, module.graph.nodes))
        self._fields: dict[fx.Node, Arranged] = {}
        self._several: dict[fx.Node, list[Any]] = {}
        self._deferred: dict[fx.Node, Deferred] = {}
        self._tensors: dict[fx.Node, Value] = {}
        self._tuples: dict[fx.Node, list[Value | None]] = {}
        self._frame: Arrangement | None = None

    def field(self, node: fx.Node, rank: int | None = None) -> Value:
        """The node as a field, broadcast to `rank` axes."""
        self.require_field(example := example_of(node))
        return self.field_as(node, self._frame or Arrangement.of_tensor(example.shape, rank))

    def field_as(self, node: fx.Node, whole: Arrangement) -> Value:
        """The node as a field that broadcasts to one of this arrangement."""
        self.require_field(example := example_of(node))
        wanted = whole.narrowed(example.shape)
        if (known := self._fields.get(node)) and known.arrangement == wanted:
            return known.field
        # Strides say all that a view does, so PyTorch need not make it.
        while node not in self._tensors and only_changes_strides(node):
            node = node.all_input_nodes[0]
        return self.builder.view(self.tensor(node), wanted.shape, wanted.strides(example.stride()))

    def staged(self, node: fx.Node) -> Value:
        """The node as the operand of a kernel with a prologue."""
        return self.extended.get(node) or self.field(node)

    def optional_field(self, node: fx.Node | None) -> Value | None:
        return None if node is None else self.field(node)

    def arranged(self, node: fx.Node) -> Arranged | None:
        """The field that it is known as, if any."""
        known = self._fields.get(node)
        return known if known and not known.field.is_mask else None

    def computed(self, node: fx.Node) -> Arranged | None:
        """If its numbers come from our kernels, and so need not be in memory."""
        known = self.arranged(node)
        return known if known and known.field.strides is None else None

    def mask(self, node: fx.Node) -> Value:
        """The result of one of our own comparisons, broadcast to the result of the node being lowered."""
        known, whole = self._fields.get(node), self._frame or Arrangement.in_order(self.field_shape, self.result_shape)
        if not (known and known.field.is_mask and known.arrangement == whole.narrowed(example_of(node).shape)):
            raise DeclinedError("its condition is a tensor of PyTorch's")
        return known.field

    def pointwise(self, rule: Callable[[], Fields]) -> Fields:
        """Runs a rule that does not care how its fields are arranged, in the way of the operand that is made last."""
        examples = torch_internals.tree_leaves(self.node.meta["val"])
        known = [self._fields[node] for node in self.node.all_input_nodes if node in self._fields]
        whole = [each for each in known if each.arrangement.sizes == examples[0].shape]
        if not whole:
            return rule()
        self._frame = frame = max(whole, key=lambda each: (each.field.strides is None, each.field.number)).arrangement
        try:
            fields = rule()
        finally:
            self._frame = None
        if isinstance(fields, Value):
            return Arranged(fields, frame)
        assert isinstance(fields, list)
        return [Arranged(each, frame) for each in fields]

    @property
    def field_shape(self) -> Shape:
        """Of the result."""
        return self._frame.shape if self._frame else as_field(self.result_shape)

    @property
    def result_shape(self) -> Shape:
        return tuple(example_of(self.node).shape)

    def tensor(self, node: fx.Node) -> Value:
        """The node as a tensor with the strides that eager execution gives it."""
        if node not in self._tensors:
            known = self._fields.get(node)
            source_is_view = node.target is operator.getitem and is_view(node.all_input_nodes[0])
            if node in self._deferred:
                self._tensors[node] = self._deferred[node](example_of(node))
            elif known and known.field.is_mask:
                self._fall_back(node, "PyTorch needs the result as a tensor of torch.bool")
            elif known and not is_view(node) and not source_is_view:
                shape, strides = example_of(node).shape, example_of(node).stride()
                layout = known.arrangement.strides(strides)
                self._tensors[node] = self.builder.export_as(known.field, layout, shape, strides)
            elif node.target is operator.getitem:
                source, index = node.args
                assert isinstance(source, fx.Node)
                if source not in self._tuples:
                    self._fall_back(
                        source, _VIEW if source_is_view else "a result is needed that the fused form does not make"
                    )
                self._tensors[node] = self._tuples[source][index]  # type: ignore[index,assignment]
            else:
                self._fall_back(node, _VIEW)
        return self._tensors[node]

    def lower(self, forward_outputs: int | None) -> Graph:
        """`forward_outputs` says how many of a joint graph's results are forward's. The rest are gradients."""
        nodes = list(self.module.graph.nodes)
        for node in nodes:
            require_static(node)
        results = torch_internals.tree_leaves(nodes[-1].args)
        split = len(results) if forward_outputs is None else forward_outputs
        placeholders = [node for node in nodes if node.op == "placeholder"]
        tangents = [node for node in placeholders if forward_outputs is not None and is_tangent(node)]
        primals = [node for node in placeholders if node not in tangents]
        late = backward_nodes(nodes, tangents, results[:split]) if forward_outputs is not None else set()
        for node in placeholders:
            self._tensors[node] = self._declare(example_of(node), is_input=node not in tangents)
        ends = []
        for backward, wanted in ((False, results[:split]), (True, results[split:])):
            self.builder.backward = backward
            for node in nodes:
                if node.op in ("call_function", "get_attr") and (node in late) == backward:
                    self._lower_node(node)
            ends.append(tuple(None if node is None else self.tensor(node) for node in wanted))
            while self.last_steps:
                self.last_steps.popitem()[1]()

        # Eager backward would not notice a change to these, so ours must not either. It does read running
        # statistics, but lets a training step update them first.
        volatile = memory_of([*primals, *results[:split]]) - memory_of(
            [s for node in late for s in node.all_input_nodes]
        )
        volatile |= memory_of([node for node in primals if len(self._tensors[node].shape) == 1])
        kept = (value for node, value in self._tensors.items() if memory_of([node]) & volatile)
        return self.builder.graph(ends[0], (self._tensors[node] for node in tangents), ends[1], kept)

    def eager_seconds(self) -> float:
        """Predicted, for the operators that have become kernels."""

        def size(nodes: Sequence[fx.Node]) -> int:
            examples = torch_internals.tree_leaves([node.meta.get("val") for node in nodes])
            return sum(each.numel() * each.itemsize for each in examples if isinstance(each, torch.Tensor))

        total = sum(self.convolution_seconds.values())
        for node in dict.fromkeys([*self._fields, *self._several, *self._deferred]):
            if not (node in self.convolution_seconds or node.target is operator.getitem or is_view(node)):
                sizes = size(node.all_input_nodes), size([node])
                work = library_demand(torch_internals.flops(node), *sizes, is_convolution=False).work
                total += seconds(work, self.options.machine)
        return total

    def _lower_node(self, node: fx.Node) -> None:
        self.node, self.builder.origin = node, Origin(torch_internals.layer_name(node), operator_name(node))
        if node.op == "get_attr":
            if isinstance(constant := self._attribute(node), torch.Tensor):
                self._tensors[node] = self._declare(constant)
                call = Call(Named("constant"), (self._as_data(constant, []),), {})
                self.builder.external(External("constant", "a stored tensor", call), [], [self._tensors[node]])
        elif node.target is operator.getitem:
            source, index = node.args
            field = self._several[source][index] if source in self._several else None  # type: ignore[index]
            if isinstance(field, Arranged):
                self._fields[node] = field
            elif field:
                self._deferred[node] = field
        else:
            try:
                self._apply_rule(node)
            except DeclinedError as declined:
                if not is_view(node):
                    self._fall_back(node, str(declined))
                is_missed = node.target is torch.ops.aten.convolution.default and not isinstance(declined, ChoiceError)
                if is_missed and example_of(node).is_cpu and example_of(node).numel():
                    self.missed_convolutions.append(str(declined))

    def _apply_rule(self, node: fx.Node) -> None:
        if node.target not in self.rules:
            raise DeclinedError("there is no kernel for this operator")
        if isinstance(result := node.meta.get("val"), torch.Tensor) and result.numel() == 0:
            # Declined before the rule starts, since it may not get as far as a result.
            self.require_field(result)
        earlier = len(self.builder.nodes)
        fields = self.rules[node.target](self, *node.args, **node.kwargs)
        if self.options.machine.target.is_gpu and any(n.staged for n in self.builder.nodes[earlier:]):
            raise ChoiceError("on a GPU, what moves or mixes voxels stays with PyTorch")
        if isinstance(fields, list):
            pairs = zip(fields, node.meta["val"], strict=True)
            self._several[node] = [
                None if e is None else self._as_result(f, e) if isinstance(f, Value | Arranged) else f for f, e in pairs
            ]
        elif isinstance(fields, Value | Arranged):
            self._fields[node] = self._as_result(fields, example_of(node))
        else:
            self._deferred[node] = fields

    def _as_result(self, result: Value | Arranged, example: torch.Tensor) -> Arranged:
        """Rounding where eager does keeps a value the same, whether it is stored or evaluated again."""
        if isinstance(result, Value):
            result = Arranged.in_order(result, example.shape)
        if result.field.is_mask:
            return result
        self.require_field(example)
        return result._replace(field=self.builder.cast(result.field, our_dtype(example.dtype)))

    def require_field(self, example: torch.Tensor) -> None:
        machine = self.options.machine
        if str(example.device) != machine.device:
            raise DeclinedError(f"the kernels run on {machine.device}, and a tensor is on {example.device}")
        if our_dtype(example.dtype) not in machine.target.dtypes:
            names = " or ".join(dtype.name for dtype in machine.target.dtypes)
            raise DeclinedError(f"the kernels take {names}, and a tensor is {example.dtype}")
        if example.dim() > RANK or example.numel() == 0:
            shape = tuple(example.shape)
            raise DeclinedError(f"the kernels take one to five axes, none empty, and a tensor is {shape}")

    def when_needed(self, reason: str) -> Deferred:
        """Leaves the node being lowered to PyTorch, which runs it no sooner than its result is needed."""
        node = self.node
        self.last_steps[node] = lambda: self.tensor(node)

        def fall_back(_: torch.Tensor) -> Value:
            self._fall_back(node, reason)
            return self._tensors[node]

        return fall_back

    def _fall_back(self, node: fx.Node, reason: str) -> None:
        sources = [source for source in node.all_input_nodes if source.op != "get_attr"]
        example = node.meta.get("val")
        several = isinstance(example, Sequence)
        values = [None if e is None else self._declare(e) for e in (example if several else [example])]  # type: ignore[union-attr]
        arguments, keywords = fx.node.map_aggregate((node.args, node.kwargs), lambda a: self._as_data(a, sources))
        kept = tuple(value is not None for value in values) if several else None
        call = Call(self._as_data(node.target, sources), arguments, keywords, kept)
        needs_ranks, flops = is_collective(node), torch_internals.flops(node)
        has_effect = needs_ranks or node.is_impure() or is_in_effect_order(node)
        reason = NEEDS_RANKS if needs_ranks else reason
        operation = External(operator_name(node), reason, call, has_effect, is_view(node), flops, needs_ranks)
        self.builder.external(operation, [self.tensor(source) for source in sources], filter(None, values))
        if several:
            self._tuples[node] = values
        elif values[0]:
            self._tensors[node] = values[0]

    def _as_data(self, item: Any, sources: list[fx.Node]) -> Any:
        if isinstance(item, fx.Node):
            return Operand(sources.index(item)) if item in sources else self._as_data(self._attribute(item), sources)
        if isinstance(item, PLAIN):
            return item
        if not (name := torch_internals.operator_path(item)):
            self.objects[name := f"object {len(self.objects)}"] = item
        return Named(name)

    def _declare(self, example: torch.Tensor, is_input: bool = False) -> Value:
        declare = self.builder.input if is_input else self.builder.tensor
        if torch_internals.is_opaque(example):
            return declare((0,), (1,), OPAQUE)
        return declare(example.shape, example.stride(), our_dtype(example.dtype))

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)


def example_of(node: fx.Node) -> torch.Tensor:
    example: torch.Tensor = node.meta["val"]
    return example
