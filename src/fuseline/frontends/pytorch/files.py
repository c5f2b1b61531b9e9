"""Exported programs and TorchScript. Each gives an ATen graph, which is compiled as one frozen piece."""

import operator
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from fuseline import process
from fuseline.frontends.loaded import LoadedModel, Port
from fuseline.frontends.pytorch import notices, torch_internals
from fuseline.frontends.pytorch.driver import has_no_kernels_at_all
from fuseline.frontends.pytorch.frozen import Freezer
from fuseline.frontends.pytorch.piece import Piece
from fuseline.frontends.pytorch.tensors import our_dtype
from fuseline.runtime.arrays import Array


class _Graph(nn.Module):
    """A graph whose weights have become inputs, as in Dynamo's graphs, and which returns a flat tuple."""

    def __init__(self, source: fx.GraphModule) -> None:
        super().__init__()
        graph, copies, self.weights = fx.Graph(), dict[fx.Node, Any](), list[Tensor]()
        for node in source.graph.find_nodes(op="get_attr"):
            if isinstance(weight := operator.attrgetter(node.target)(source), Tensor):
                self.weights.append(weight.detach().cpu())
                self.register_buffer(name := f"weight_{len(self.weights)}", self.weights[-1])
                copies[node] = graph.placeholder(name)
        for node in source.graph.find_nodes(op="placeholder"):
            constant = node.meta.get("val")
            is_constant = isinstance(constant, int | float | str) or ("val" in node.meta and constant is None)
            copies[node] = constant if is_constant else graph.placeholder(f"input_{len(copies)}")
        for node in source.graph.nodes:
            if node.op == "output":
                results = torch_internals.tree_leaves(node.args)
                graph.output(tuple(copies[result] for result in results if isinstance(result, fx.Node)))
            elif node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        self.plain = fx.GraphModule(source, graph)
        self._piece, self._freezer = Piece(self.plain, frozen=True), Freezer()

    def forward(self, *inputs: Tensor) -> Any:
        with torch_internals.without_function_modes():
            return self._freezer.call(lambda _: self._piece(*self.weights, *inputs), self)


class _InFloat64(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, keywords = fx.node.map_aggregate((args, kwargs), _widened)
        return target(*arguments, **keywords)


def _widened(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.double() if item.dtype == torch.float32 else item
    return torch.float64 if item is torch.float32 else item


class _TorchModel(LoadedModel):
    fallbacks_run_in = "PyTorch"

    def __init__(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port], threads: int | None) -> None:
        super().__init__(name, inputs, outputs, threads)
        self._told: set[str] = set()

    def graph_for(self, inputs: Sequence[Tensor]) -> _Graph | None:
        raise NotImplementedError

    def uncompiled(self, *inputs: Tensor) -> Any:
        raise NotImplementedError

    def compute(self, arrays: Sequence[Array]) -> list[Any]:
        can_compile = not has_no_kernels_at_all() and not torch_internals.missing_interface(tracer=True)
        with self._calling(arrays) as inputs:
            graph = self.graph_for(inputs) if can_compile else None
            results = (graph or self.uncompiled)(*inputs)
            return _owned(results, [*inputs, *(graph.weights if graph else ())])

    def compute_plainly(self, arrays: Sequence[Array], wide: bool) -> list[Any]:
        with self._calling(arrays) as inputs:
            if not wide:
                return _owned(self.uncompiled(*inputs), inputs)
            if (graph := self.graph_for(inputs)) is None:
                raise ValueError(f"{self.name} cannot be traced, so none of it runs in Fuseline")
            return _owned(_InFloat64(graph.plain).run(*map(_widened, (*graph.weights, *inputs))), inputs)

    @contextmanager
    def _calling(self, arrays: Sequence[Array]) -> Iterator[list[Tensor]]:
        before = torch.get_num_threads()
        # GNU OpenMP's threads do not survive a fork.
        wanted = 1 if process.is_forked() else self._threads or before
        try:
            if wanted != before:
                torch.set_num_threads(wanted)
            with torch.inference_mode(False), torch.no_grad(), torch_internals.without_autocast():
                # Copies, since a model may write to its input.
                inputs = [torch.from_numpy(numpy.array(x, x.dtype.name, order="C")) for x in arrays]
                with notices.gathering(self.name, self._told):
                    yield inputs
        finally:
            if wanted != before:
                torch.set_num_threads(before)


def _owned(results: Any, others: Sequence[Tensor]) -> list[Any]:
    taken, arrays = set(map(torch_internals.memory_identity, others)), []
    for leaf in torch_internals.tree_leaves(results):
        if isinstance(leaf, Tensor):
            memory = torch_internals.memory_identity(leaf)
            arrays.append((leaf.clone() if memory in taken else leaf).numpy(force=True))
            taken.add(memory)
    return arrays


class ExportedModel(_TorchModel):
    def __init__(self, path: Path, threads: int | None) -> None:
        with path.open("rb") as file:
            program = _opened(path, lambda: torch.export.load(file))
        source = _opened(path, lambda: program.module(check_guards=False))
        placeholders = source.graph.find_nodes(op="placeholder")
        if sizes := [node.name for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)]:
            raise ValueError(f"{path}: the input {sizes[0]!r} is no tensor; export a model that takes tensors alone")
        self._graph = _Graph(source)
        results = torch_internals.tree_leaves(source.graph.output_node().args)
        nest = program.call_spec.out_spec.unflatten(results)
        keys = {node: key for key, node in nest.items() if isinstance(node, fx.Node)} if isinstance(nest, dict) else {}
        super().__init__(path.name, _ports(placeholders, {}), _ports(results, keys), threads)

    def graph_for(self, inputs: Sequence[Tensor]) -> _Graph:
        return self._graph

    def uncompiled(self, *inputs: Tensor) -> Any:
        return self._graph.plain(*self._graph.weights, *inputs)


def _ports(nodes: Sequence[Any], names: dict[fx.Node, Any]) -> list[Port]:
    examples = [(str(names.get(node, node.name)), node.meta.get("val")) for node in nodes if isinstance(node, fx.Node)]
    return [
        Port(name, [size if isinstance(size, int) else str(size) for size in x.shape], our_dtype(x.dtype).name)
        for name, x in examples
        if isinstance(x, Tensor)
    ]


class ScriptedModel(_TorchModel):
    """Its control flow may hang on the shapes, so each gets a graph of its own."""

    def __init__(self, path: Path, threads: int | None) -> None:
        if not hasattr(torch.jit, "load"):
            raise ValueError(
                f"{path} is TorchScript, which PyTorch {torch.__version__} no longer reads; "
                "use an older PyTorch, or export the model to ONNX with one"
            )
        with path.open("rb") as file:
            self._module = _opened(path, lambda: torch.jit.load(file, map_location="cpu").eval())
        schema = self._module.forward.schema
        inputs = [Port(each.name, None, None) for each in schema.arguments[1:] if not each.has_default_value()]
        results = schema.returns[0].type
        count = len(results.elements()) if isinstance(results, torch.TupleType) else 1
        super().__init__(path.name, inputs, [Port(f"output_{index}", None, None) for index in range(count)], threads)
        self._traced, self._lock = lru_cache(maxsize=8)(self._trace), threading.Lock()

    def graph_for(self, inputs: Sequence[Tensor]) -> _Graph | None:
        with self._lock:
            return self._traced(tuple((x.shape, x.dtype) for x in inputs))

    def uncompiled(self, *inputs: Tensor) -> Any:
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self._module(*inputs)

    def _trace(self, signature: Sequence[tuple[torch.Size, torch.dtype]]) -> _Graph | None:
        if self._module.inlined_graph.findAllNodes("prim::SetAttr"):
            notices.tell("it keeps a state from call to call")
            return None
        examples = [torch.empty(shape, dtype=dtype) for shape, dtype in signature]
        try:
            with torch_internals.tracing():
                return _Graph(torch_internals.trace_without_data(self.uncompiled, examples))
        except RuntimeError as error:
            # If it is the input that is wrong, the plain call raises that, and nothing is told.
            notices.tell(f"PyTorch cannot trace it: {str(error).strip().rpartition(chr(10))[2]}")
            return None


def _opened(path: Path, read: Callable[[], Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return read()
    except Exception as error:
        raise ValueError(f"PyTorch {torch.__version__} cannot read {path}: {error}") from error
