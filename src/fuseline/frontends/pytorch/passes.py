"""AOTAutograd gives us a function's forward and backward as one graph, and we plan both."""

import operator
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuseline.frontends.pytorch import interrupts, notices, torch_internals
from fuseline.frontends.pytorch.driver import (
    CompiledGraph,
    NoKernelsError,
    compile_graph,
    current_options,
    first_accelerator,
    why_no_kernels,
)
from fuseline.frontends.pytorch.frozen import run_frozen
from fuseline.frontends.pytorch.gates import GatedBackward, add_gates
from fuseline.frontends.pytorch.limit import limited
from fuseline.frontends.pytorch.lowering import ChoiceError, DeclinedError, Lowering
from fuseline.frontends.pytorch.rules import RULES
from fuseline.ir.graph import Graph, Value
from fuseline.perf.machine import CPU

_RUN = "fuseline_run"

Pass = Callable[[list[Any]], Any]


def compile_function(
    function: Callable[..., Any], examples: Sequence[Tensor], frozen: bool = False
) -> tuple[Callable[..., Any], bool]:
    """The function for tensors like these, and whether it has a backward. Nothing is run."""
    passes = _Passes(frozen)
    compiled = torch_internals.trace_on_first_call(
        function, torch_internals.Compilers(passes.inference, passes.partition, _compile_half)
    )
    try:
        with interrupts.none_lost(), torch_internals.tracing(), interrupts.held(), suppress(_Compiled):
            compiled(*examples)
    except (AssertionError, RuntimeError) as error:
        # A fault of ours should not hide behind a fallback.
        if any(frame.f_code is _compile.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        raise DeclinedError(f"AOTAutograd cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error
    passes.may_run = True
    return compiled, passes.learns


class _Compiled(Exception):
    """Stops AOTAutograd, which would go on to run the examples."""


class _Passes:
    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen
        self.learns = self.may_run = False

    def inference(self, module: fx.GraphModule, _: Sequence[Any]) -> Pass:
        forward = _compile(module, None, self._frozen)[1].forward
        return self._for_aot_autograd(partial(run_frozen, forward) if self._frozen else forward)

    def partition(
        self, joint: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        """Backward is compiled lazily, too late to have a say in what forward saves. So both are planned here."""
        self.learns = True
        gates = add_gates(joint.graph, num_fwd_outputs)
        placeholders = joint.graph.find_nodes(op="placeholder")
        results = torch_internals.tree_leaves(joint.graph.output_node().args)
        graph, compiled = _compile(joint, num_fwd_outputs)
        values = (*graph.inputs, *graph.output_gradients, *graph.outputs, *graph.input_gradients)
        pairs = zip(values, (*placeholders, *results), strict=True)
        examples = {value: node.meta["val"] for value, node in pairs if value is not None}
        like = placeholders[0].meta["val"]
        for value in compiled.plan.saved:
            if value not in examples:
                examples[value] = like.new_empty_strided(
                    value.shape, value.strides, dtype=value.dtype, device=compiled.device
                )
        forward, backward = compiled.plan.forward, GatedBackward(compiled, gates)
        return (
            _as_module(self._for_aot_autograd(compiled.forward), forward.inputs, forward.outputs, examples),
            _as_module(self._for_aot_autograd(backward), backward.inputs, graph.input_gradients, examples),
        )

    def _for_aot_autograd(self, run: Pass) -> Pass:
        """A function, which survives the deep copy that AOTAutograd makes of a module."""

        def call(arguments: list[Any]) -> Any:
            if not self.may_run:
                raise _Compiled
            with torch_internals.without_function_modes():
                return run(arguments)

        return torch_internals.boxed(call)


def _compile(module: fx.GraphModule, forward_outputs: int | None, frozen: bool = False) -> tuple[Graph, CompiledGraph]:
    examples = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    if reason := why_no_kernels(device := first_accelerator(examples)):
        if not any(isinstance(e, torch.Tensor) and e.is_cpu and e.dim() > 1 for e in examples):
            raise ChoiceError(reason)
        device = CPU
    options = current_options(device=device, frozen=frozen)
    with limited(RULES) as rules:
        lowering = Lowering(module, rules, options)
        graph = lowering.lower(forward_outputs)
    for reason in lowering.missed_convolutions:
        notices.tell(f"a convolution has no kernel: {reason}")
    try:
        with interrupts.interruptible():
            return graph, compile_graph(graph, options)
    except NoKernelsError as error:
        raise ChoiceError(str(error)) from error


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
