"""From an ATen graph to ours. An operator with no rule, or one that its rule declines, is left to PyTorch."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.driver import Options
from fuseline.ir.builder import Builder
from fuseline.ir.graph import OPAQUE, RANK, External, Graph, Origin, Shape, Value, Window
from fuseline.ir.layout import as_field, typical_batch
from fuseline.ir.normalization import Statistics

Deferred = Callable[[torch.Tensor], Value]
"""Makes a result that is no field, as a tensor like the example, if something asks for it."""
Fields = Value | Sequence[Value | Deferred | None]
Rule = Callable[..., Fields]
"""Takes the `Lowering` and the operator's own arguments. A result that it leaves as None is never made, unless
something asks for it: PyTorch then runs the operator too."""
_VIEW = "a view, which moves no data"


class DeclinedError(Exception):
    """Says why an operator, or a whole graph, stays with PyTorch."""


class ChoiceError(DeclinedError):
    """It is better off there, or the user knows already, so there is nothing to warn of."""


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
        self.winners: dict[fx.Node, tuple[Value, Window]] = {}
        """Of each max pooling, for its backward."""
        self.labels: dict[Hashable, Value] = {}
        """The masks that a loss shares with its backward."""
        examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder") if not is_tangent(node))
        self.typical_batch = typical_batch(e.shape for e in examples if isinstance(e, torch.Tensor) and _is_static(e))
        self.channel_sums: dict[Value, Value] = {}
        """Sums over batch and voxels that are known without adding anything up."""
        self.missed_convolutions: list[str] = []
        """Why each has no kernel."""
        self._fields: dict[fx.Node, Fields] = {}
        self._deferred: dict[fx.Node, Deferred] = {}
        self._tensors: dict[fx.Node, Value] = {}
        self._tuples: dict[fx.Node, list[Value | None]] = {}

    def field(self, node: fx.Node, rank: int | None = None) -> Value:
        """The node as a field, broadcast to `rank` axes."""
        example = example_of(node)
        self.require_field(example)
        shape = as_field((1,) * (0 if rank is None else rank - example.dim()) + tuple(example.shape))
        known = self._fields.get(node)
        if isinstance(known, Value) and known.shape == shape:
            return known
        return self.builder.field(self.tensor(node), rank)

    def optional_field(self, node: fx.Node | None) -> Value | None:
        return None if node is None else self.field(node)

    def any_field(self, node: fx.Node) -> Value:
        """The node as a field, with its unit axes wherever they happen to be."""
        known = self._fields.get(node)
        return known if isinstance(known, Value) and not known.is_mask else self.field(node)

    def mask(self, node: fx.Node) -> Value:
        """The result of one of our own comparisons, broadcast to the rank of the node being lowered."""
        known, shape = self._fields.get(node), tuple(example_of(node).shape)
        wanted = as_field((1,) * (len(self.result_shape) - len(shape)) + shape)
        if not (isinstance(known, Value) and known.is_mask and known.shape == wanted):
            raise DeclinedError("its condition is a tensor of PyTorch's")
        return known

    @property
    def result_shape(self) -> Shape:
        return tuple(example_of(self.node).shape)

    def tensor(self, node: fx.Node) -> Value:
        """The node as a tensor with the strides that eager execution gives it."""
        if node not in self._tensors:
            field = self._fields.get(node)
            source_is_view = node.target is operator.getitem and _is_view(node.all_input_nodes[0])
            if node in self._deferred:
                self._tensors[node] = self._deferred[node](example_of(node))
            elif isinstance(field, Value) and field.is_mask:
                self._fall_back(node, "PyTorch needs the result as a tensor of torch.bool")
            elif isinstance(field, Value) and not _is_view(node) and not source_is_view:
                example = example_of(node)
                self._tensors[node] = self.builder.export(field, example.shape, example.stride())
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
            _require_static(node)
        results = torch_internals.tree_leaves(nodes[-1].args)
        split = len(results) if forward_outputs is None else forward_outputs
        placeholders = [node for node in nodes if node.op == "placeholder"]
        tangents = [node for node in placeholders if forward_outputs is not None and is_tangent(node)]
        primals = [node for node in placeholders if node not in tangents]
        late = _backward_nodes(nodes, tangents, results[:split]) if forward_outputs is not None else set()
        for node in placeholders:
            self._tensors[node] = self._declare(example_of(node))
        ends = []
        for backward, wanted in ((False, results[:split]), (True, results[split:])):
            self.builder.backward = backward
            for node in nodes:
                if node.op in ("call_function", "get_attr") and (node in late) == backward:
                    self._lower_node(node)
            ends.append(tuple(None if node is None else self.tensor(node) for node in wanted))

        # Eager backward would not notice a change to these, so ours must not either. It does read running
        # statistics, but lets a training step update them first.
        volatile = _memory([*primals, *results[:split]]) - _memory([s for node in late for s in node.all_input_nodes])
        volatile |= _memory([node for node in primals if len(self._tensors[node].shape) == 1])
        return Graph(
            inputs=tuple(self._tensors[node] for node in primals),
            nodes=tuple(self.builder.nodes),
            outputs=ends[0],
            output_gradients=tuple(self._tensors[node] for node in tangents),
            input_gradients=ends[1],
            volatile=frozenset(value for node, value in self._tensors.items() if _memory([node]) & volatile),
        )

    def _lower_node(self, node: fx.Node) -> None:
        self.node, self.builder.origin = node, Origin(torch_internals.layer_name(node), _operator_name(node))
        if node.op == "get_attr":
            if isinstance(constant := self._attribute(node), torch.Tensor):
                self._tensors[node] = self._declare(constant)
                self.builder.external(
                    External("constant", "a stored tensor", lambda: [constant]), [], [self._tensors[node]]
                )
        elif node.target is operator.getitem:
            source, index = node.args
            fields = self._fields.get(source)  # type: ignore[arg-type]
            field = fields[index] if isinstance(fields, Sequence) else None  # type: ignore[index]
            if isinstance(field, Value):
                self._fields[node] = field
            elif field:
                self._deferred[node] = field
        else:
            try:
                self._fields[node] = self._apply_rule(node)
            except DeclinedError as declined:
                if not _is_view(node):
                    self._fall_back(node, str(declined))
                is_missed = node.target is torch.ops.aten.convolution.default and not isinstance(declined, ChoiceError)
                if is_missed and example_of(node).is_cpu and example_of(node).numel():
                    self.missed_convolutions.append(str(declined))

    def _apply_rule(self, node: fx.Node) -> Fields:
        if node.target not in self.rules:
            raise DeclinedError("there is no kernel for this operator")
        if isinstance(result := node.meta.get("val"), torch.Tensor) and result.numel() == 0:
            # Declined before the rule starts, since it may not get as far as a result.
            self.require_field(result)
        fields = self.rules[node.target](self, *node.args, **node.kwargs)
        if isinstance(fields, Value):
            return self._as_result(fields, example_of(node))
        pairs = zip(fields, node.meta["val"], strict=True)
        return [None if e is None else self._as_result(f, e) if isinstance(f, Value) else f for f, e in pairs]

    def _as_result(self, field: Value, example: torch.Tensor) -> Value:
        """Rounding where eager does keeps a value the same, whether it is stored or evaluated again."""
        if field.is_mask:
            return field
        self.require_field(example)
        return self.builder.cast(field, example.dtype)

    def require_field(self, example: torch.Tensor) -> None:
        machine = self.options.machine
        if example.device != machine.device:
            raise DeclinedError(f"the kernels run on {machine.device}, and a tensor is on {example.device}")
        if example.dtype not in machine.target.dtypes:
            names = " or ".join(str(dtype).removeprefix("torch.") for dtype in machine.target.dtypes)
            raise DeclinedError(f"the kernels take {names}, and a tensor is {example.dtype}")
        if example.dim() > RANK or example.numel() == 0:
            shape = tuple(example.shape)
            raise DeclinedError(f"the kernels take one to five axes, none empty, and a tensor is {shape}")

    def _fall_back(self, node: fx.Node, reason: str) -> None:
        constants = {source: self._attribute(source) for source in node.all_input_nodes if source.op == "get_attr"}
        sources = [source for source in node.all_input_nodes if source not in constants]
        example = node.meta.get("val")
        several = isinstance(example, Sequence)
        values = [None if e is None else self._declare(e) for e in (example if several else [example])]  # type: ignore[union-attr]
        call = _caller(node, sources, constants, several, [value is not None for value in values])
        has_effect = node.is_impure() or _is_in_effect_order(node)
        operation = External(
            _operator_name(node), reason, call, has_effect, _is_view(node), torch_internals.flops(node)
        )
        self.builder.external(operation, [self.tensor(source) for source in sources], filter(None, values))
        if several:
            self._tuples[node] = values
        elif values[0]:
            self._tensors[node] = values[0]

    def _declare(self, example: torch.Tensor) -> Value:
        if torch_internals.is_opaque(example):
            return self.builder.tensor((0,), (1,), OPAQUE)
        return self.builder.tensor(example.shape, example.stride(), example.dtype)

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)


def example_of(node: fx.Node) -> torch.Tensor:
    example: torch.Tensor = node.meta["val"]
    return example


def _caller(
    node: fx.Node, sources: list[fx.Node], constants: dict[fx.Node, Any], several: bool, kept: list[bool]
) -> Callable[..., Sequence[Any]]:
    def call(*tensors: torch.Tensor) -> Sequence[Any]:
        known = constants | dict(zip(sources, tensors, strict=True))
        arguments, keywords = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        result = node.target(*arguments, **keywords)  # type: ignore[operator]
        return [item for item, keep in zip(result if several else [result], kept, strict=True) if keep]

    return call


def _operator_name(node: fx.Node) -> str:
    target = node.args[1] if _is_in_effect_order(node) else node.target
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def _is_in_effect_order(node: fx.Node) -> bool:
    """Such a node wraps an operator, as the check after `linalg.inv`, and passes a token on to the next."""
    return getattr(node.target, "__name__", "") == "with_effects"


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def is_tangent(placeholder: fx.Node) -> bool:
    return "tangent" in str(placeholder.target)


def _is_static(example: torch.Tensor) -> bool:
    dense = example.layout == torch.strided and not example.is_nested
    return dense and all(isinstance(number, int) for number in (*example.shape, *example.stride()))


def _require_static(node: fx.Node) -> None:
    if node.op in ("output", "get_attr"):
        results = torch_internals.tree_leaves(node.args)
        if not all(result is None or isinstance(result, fx.Node) for result in results):
            raise DeclinedError("the graph returns something other than tensors")
        return
    if torch_internals.mutates(node.target):
        raise DeclinedError(f"{node.target} has an effect whose order matters")
    example = node.meta.get("val")
    for item in example if isinstance(example, Sequence) else [example]:
        if torch_internals.is_opaque(item) if node.op == "placeholder" else item is None:
            continue
        if not isinstance(item, torch.Tensor) or item.layout != torch.strided or item.is_nested:
            raise DeclinedError(f"{node.name} is not a dense tensor")
        if not _is_static(item):
            raise DeclinedError(f"the shape of {node.name} depends on the data")


def _backward_nodes(nodes: list[fx.Node], tangents: list[fx.Node], outputs: list[fx.Node | None]) -> set[fx.Node]:
    needed = set(outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    late = set(tangents)
    for node in nodes[:-1]:
        if node not in needed and (
            torch_internals.is_tagged_backward(node) or not late.isdisjoint(node.all_input_nodes)
        ):
            late.add(node)
    return late


def _memory(nodes: Sequence[fx.Node | None]) -> set[int]:
    examples = (node.meta.get("val") for node in nodes if node is not None)
    return {torch_internals.memory_identity(example) for example in examples if isinstance(example, torch.Tensor)}
