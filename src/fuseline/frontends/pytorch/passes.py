"""AOTAutograd gives us a function's forward and backward as one graph, and we plan both."""

import operator
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.frontends.pytorch import interrupts, torch_internals
from fuseline.frontends.pytorch.driver import current_options, first_accelerator, why_no_kernels
from fuseline.frontends.pytorch.gates import Gates, add_gates
from fuseline.frontends.pytorch.limit import limited
from fuseline.frontends.pytorch.lowering import ChoiceError, Lowering, NoGainError
from fuseline.frontends.pytorch.rules import RULES
from fuseline.frontends.pytorch.tensors import CPU, torch_dtype
from fuseline.ir.graph import Graph
from fuseline.ir.operators import DeclinedError
from fuseline.ir.program import Plan, Program
from fuseline.ir.terms import Attention, Value
from fuseline.perf.delegation import gains_nothing, is_bound_by_launches
from fuseline.perf.machine import Machine
from fuseline.plan.planner import plan_graph

_RUN = "fuseline_run"
MOST_LAYERS = 2

Pass = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Planned:
    """Plain data."""

    plan: Plan
    machine: Machine
    gates: Gates | None
    """None if there is no backward."""
    missed_convolutions: tuple[str, ...]
    """Why each has no kernel."""


class Trace:
    """Plans a function for tensors like the examples. Nothing is run, and no code is generated."""

    planned: Planned
    objects: dict[str, Any]
    """Those that the plan's fallbacks name."""
    has_aliases: bool
    """Whether a result shares its memory with an input or with another result."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Tensor], frozen: bool) -> None:
        self._frozen, self._passes = frozen, list[Pass]()
        compilers = torch_internals.Compilers(self._inference, self._partition, _compile_half)
        self._wrapped = torch_internals.trace_on_first_call(function, compilers)
        try:
            with interrupts.none_lost(), torch_internals.tracing(), interrupts.held(), suppress(_Planned):
                self._wrapped(*examples)
        except (AssertionError, RuntimeError) as error:
            # A fault of ours should not hide behind a fallback.
            if any(frame.f_code is Trace._plan.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise
            raise DeclinedError(f"AOTAutograd cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error

    def wrapping(self, *passes: Pass) -> Callable[..., Any]:
        """The function, as AOTAutograd's own wrappers around these: forward, and backward if there is one."""
        self._passes += passes
        return self._wrapped

    def _inference(self, module: fx.GraphModule, _: Sequence[Any]) -> Pass:
        self._plan(module, None, None)
        return self._pass(0)

    def _partition(
        self, joint: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Backward is compiled lazily, too late to have a say in what forward saves. So both are planned here."""
        gates = add_gates(joint.graph, num_fwd_outputs)
        placeholders = joint.graph.find_nodes(op="placeholder")
        results = torch_internals.tree_leaves(joint.graph.output_node().args)
        graph, plan = self._plan(joint, num_fwd_outputs, gates), self.planned.plan
        values = (*graph.inputs, *graph.output_gradients, *graph.outputs, *graph.input_gradients)
        pairs = zip(values, (*placeholders, *results), strict=True)
        examples = {value: node.meta["val"] for value, node in pairs if value is not None}
        like, device = placeholders[0].meta["val"], self.planned.machine.device
        for value in plan.saved:
            if value not in examples:
                dtype = torch_dtype(value.dtype)
                examples[value] = like.new_empty_strided(value.shape, value.strides, dtype=dtype, device=device)
        return (
            _as_module(self._pass(0), plan.forward.inputs, plan.forward.outputs, examples),
            _as_module(self._pass(1), gates.ungated(plan.backward.inputs), graph.input_gradients, examples),
        )

    def _plan(self, module: fx.GraphModule, forward_outputs: int | None, gates: Gates | None) -> Graph:
        examples = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        if reason := why_no_kernels(device := first_accelerator(examples)):
            if not any(isinstance(e, torch.Tensor) and e.is_cpu and e.dim() > 1 for e in examples):
                raise ChoiceError(reason)
            device = CPU
        options = current_options(device=device, frozen=self._frozen and gates is None)
        with limited(RULES) as rules:
            lowering = Lowering(module, rules, options)
            graph = lowering.lower(forward_outputs)
        with interrupts.interruptible():
            plan = plan_graph(graph, options)
        programs = [plan.forward, plan.backward][: 2 if gates else 1]
        if not options.force:
            _require_gain(lowering, programs)
        self.planned = Planned(plan, options.machine, gates, tuple(lowering.missed_convolutions))
        self.objects, self.has_aliases = lowering.objects, _has_aliases(module.graph, forward_outputs)
        return graph

    def _pass(self, number: int) -> Pass:
        """A function, which survives the deep copy that AOTAutograd makes of a module."""
        passes = self._passes

        def call(arguments: list[Any]) -> Any:
            if not passes:
                raise _Planned
            with torch_internals.without_function_modes():
                return passes[number](arguments)

        return torch_internals.boxed(call)


class _Planned(Exception):
    """Stops AOTAutograd, which would go on to run the examples."""


def _require_gain(lowering: Lowering, programs: list[Program]) -> None:
    machine = lowering.options.machine
    if lowering.has_collectives:
        # Ranks with pieces of other sizes might choose otherwise, and PyTorch also runs what a trace drops.
        return
    if machine.target.is_gpu:
        if is_bound_by_launches(programs, machine):
            raise NoGainError("its tensors are so small that the GPU would wait for our launches")
    elif _is_only_a_layer(lowering) and gains_nothing(programs, lowering.eager_seconds(), machine):
        raise NoGainError("PyTorch is predicted to be as fast on all of it")


def _is_only_a_layer(lowering: Lowering) -> bool:
    """Or a small block. In more, the handover and the conversions at both ends no longer count."""
    if lowering.missed_convolutions:
        return False
    nodes = lowering.builder.nodes
    convolutions = lowering.module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    return 0 < len(convolutions) <= MOST_LAYERS and not any(isinstance(node.operation, Attention) for node in nodes)


def _has_aliases(graph: fx.Graph, forward_outputs: int | None) -> bool:
    results = torch_internals.tree_leaves(graph.output_node().args)[:forward_outputs]
    examples = [node and node.meta["val"] for node in (*graph.find_nodes(op="placeholder"), *results)]
    memory = {torch_internals.memory_identity(example) for example in examples if isinstance(example, Tensor)}
    return len(memory) < len(examples)


def _compile_half(module: fx.GraphModule, _: Sequence[Any]) -> Pass:
    torch_internals.keep_saved_tensors_intact()
    return module.meta[_RUN]  # type: ignore[no-any-return]


def _as_module(
    run: Pass, inputs: Sequence[Value], outputs: Sequence[Value | None], examples: dict[Value, Tensor]
) -> fx.GraphModule:
    """One call, as the FX graph from which AOTAutograd reads a pass's inputs and outputs."""
    graph = fx.Graph()

    def described(node: fx.Node, value: Value) -> fx.Node:
        node.meta["val"] = examples[value]
        return node

    def unboxed(*arguments: Any) -> Any:
        return run(list(arguments))

    placeholders = [described(graph.placeholder(f"input_{index}"), value) for index, value in enumerate(inputs)]
    call = graph.call_function(unboxed, tuple(placeholders))
    graph.output(
        [
            None if value is None else described(graph.call_function(operator.getitem, (call, index)), value)
            for index, value in enumerate(outputs)
        ]
    )
    module = fx.GraphModule(torch.nn.Module(), graph)
    module.meta[_RUN] = run
    return module
