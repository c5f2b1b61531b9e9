"""The `torch.compile` backend: AOTAutograd gives us forward and backward as one graph, and we plan both."""

import operator
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fuseline import torch_internals
from fuseline.compiler.driver import (
    CompiledGraph,
    NoKernelsError,
    compile_graph,
    current_options,
    first_accelerator,
    has_no_kernels_at_all,
    why_no_kernels,
)
from fuseline.compiler.frontend.interrupts import interruptible
from fuseline.compiler.frontend.limit import limited
from fuseline.compiler.frontend.lowering import DeclinedError, Lowering
from fuseline.compiler.frontend.rules import RULES
from fuseline.compiler.frontend.substitutions import substitute
from fuseline.compiler.frontend.symbolic import PerSignature, is_symbolic
from fuseline.compiler.frozen import run_frozen
from fuseline.compiler.runner import Runner, record
from fuseline.ir.graph import External, Graph, Value
from fuseline.ir.program import Fallback
from fuseline.perf.machine import CPU

_RUNNER, _REASON = "fuseline_runner", "fuseline_reason"


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return _trace(module, example_inputs, _COMPILERS)


def frozen_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For calls within `Freezer.calling`."""
    return _trace(module, example_inputs, replace(_COMPILERS, inference=_compile_frozen))


def _trace(
    module: fx.GraphModule, example_inputs: Sequence[Any], compilers: torch_internals.Compilers
) -> Callable[..., Any]:
    if has_no_kernels_at_all():
        return module.forward
    substitute(module)
    if is_symbolic(module):
        return PerSignature(module, partial(torch_internals.trace_on_first_call, compilers=compilers))
    try:
        return torch_internals.trace_both_passes(module, example_inputs, compilers)
    except torch_internals.UntraceableError as error:
        warnings.warn(f"Fuseline leaves a part of this model to PyTorch, because {error}", stacklevel=2)
        run = _left_to_pytorch(module, str(error))
        return lambda *arguments: run(list(arguments))


def _compile(module: fx.GraphModule, forward_outputs: int | None, frozen: bool = False) -> tuple[Graph, CompiledGraph]:
    examples = torch_internals.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    if reason := why_no_kernels(device := first_accelerator(examples)):
        if not any(isinstance(e, torch.Tensor) and e.is_cpu and e.dim() > 1 for e in examples):
            raise DeclinedError(reason)
        device = CPU
    options = current_options(device=device, frozen=frozen)
    with limited(RULES) as rules:
        graph = Lowering(module, rules, options).lower(forward_outputs)
    try:
        with interruptible():
            return graph, compile_graph(graph, options)
    except NoKernelsError as error:
        raise DeclinedError(str(error)) from error


def _compile_inference(module: fx.GraphModule, inputs: Sequence[Any], frozen: bool = False) -> Callable[..., Any]:
    try:
        _, compiled = _compile(module, None, frozen)
    except DeclinedError as declined:
        return _left_to_pytorch(module, str(declined))
    return _for_aot_autograd(partial(run_frozen, compiled.forward) if frozen else compiled.forward)


def _compile_frozen(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return _compile_inference(module, inputs, frozen=True)


def _for_aot_autograd(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    return torch_internals.boxed(torch_internals.without_function_modes(run))


def _compile_half(module: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    torch_internals.keep_saved_tensors_intact()
    if _RUNNER in module.meta:
        return module.meta[_RUNNER]  # type: ignore[no-any-return]
    return _left_to_pytorch(module, module.meta[_REASON])


def _left_to_pytorch(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    instruction = Fallback(External("graph", reason, module), (), ())

    def run(arguments: list[Any]) -> Any:
        start = time.perf_counter()
        results = module(*arguments)
        record(instruction, time.perf_counter() - start, {})
        return results

    return torch_internals.boxed(run)


def _partition(
    joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Backward is compiled lazily, too late to have a say in what forward saves. So both are planned here."""
    placeholders = joint.graph.find_nodes(op="placeholder")
    results = torch_internals.tree_leaves(joint.graph.output_node().args)
    try:
        graph, compiled = _compile(joint, num_fwd_outputs)
    except DeclinedError as declined:
        halves = torch_internals.default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        for half in halves:
            half.meta[_REASON] = str(declined)
        return halves
    values = (*graph.inputs, *graph.output_gradients, *graph.outputs, *graph.input_gradients)
    pairs = zip(values, (*placeholders, *results), strict=True)
    examples = {value: node.meta["val"] for value, node in pairs if value is not None}
    for value in compiled.plan.saved:
        if value not in examples:
            like = placeholders[0].meta["val"]
            examples[value] = like.new_empty_strided(
                value.shape, value.strides, dtype=value.dtype, device=compiled.device
            )
    return _as_module(compiled.forward, examples), _as_module(compiled.backward, examples)


def _as_module(runner: Runner, examples: dict[Value, torch.Tensor]) -> fx.GraphModule:
    """One call to the runner, as the FX graph from which AOTAutograd reads a pass's inputs and outputs."""
    graph = fx.Graph()

    def described(node: fx.Node, value: Value) -> fx.Node:
        node.meta["val"] = examples[value]
        return node

    def run(*arguments: Any) -> list[Any]:
        return runner(list(arguments))

    inputs = [described(graph.placeholder(f"input_{index}"), v) for index, v in enumerate(runner.program.inputs)]
    call = graph.call_function(run, tuple(inputs))
    graph.output(
        [
            None if value is None else described(graph.call_function(operator.getitem, (call, index)), value)
            for index, value in enumerate(runner.program.outputs)
        ]
    )
    module = fx.GraphModule(torch.nn.Module(), graph)
    # As a function, which survives the deep copy that AOTAutograd makes of the module.
    module.meta[_RUNNER] = _for_aot_autograd(runner)
    return module


_COMPILERS = torch_internals.Compilers(_compile_inference, _partition, _compile_half)
