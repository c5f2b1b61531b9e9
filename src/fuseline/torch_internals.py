"""Every use of PyTorch's private interfaces, so that a new release can only break this file.

Dynamo takes seconds to import, and the fused layers do without it, so it is imported where it is used.
"""

import ast
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.utils import _pytree

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Partitioner = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]

# Each input shape, mode and thread count is a recompilation. Past this many, Dynamo runs the model as it is.
RECOMPILE_LIMIT = 64

COMPILED = "_orig_mod"
"""What `torch.compile` puts into the keys of a module that it wraps."""
EXTRA_STATE = "_extra_state"
VERSIONS = "_metadata"
"""The attribute of a state dict in which PyTorch passes each module's version to its loader."""
LAST_RATES = "_last_lr"
"""In a scheduler's state."""
NO_REDUCTION, MEAN, SUM = range(3)
"""A loss's `reduction`, as its operator takes it."""
TRACED_PAD = torch._C._nn.pad
"""What Dynamo's graph calls for `functional.pad`."""

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def tree_leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    return [(_pytree.keystr(path), leaf) for path, leaf in _pytree.tree_leaves_with_path(tree)]


@dataclass(frozen=True)
class Compilers:
    inference: Compiler
    partition: Partitioner
    half: Compiler
    """Compiles each of the two graphs that `partition` returns."""


class UntraceableError(Exception):
    """AOTAutograd gave up before it reached our compilers."""


def trace_both_passes(module: fx.GraphModule, inputs: Sequence[Any], compilers: Compilers) -> Callable[..., Any]:
    """Runs AOTAutograd on a graph from Dynamo."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.exc import TorchDynamoException

    half, ours = compilers.half, {compilers.inference.__code__, compilers.partition.__code__, compilers.half.__code__}
    backend = aot_autograd(
        fw_compiler=half, bw_compiler=half, inference_compiler=compilers.inference, partition_fn=compilers.partition
    )
    try:
        return backend(module, inputs)
    except (AssertionError, RuntimeError) as error:
        # Dynamo's own exceptions steer its tracing, and a fault of ours should not hide behind a fallback.
        if isinstance(error, TorchDynamoException) or not ours.isdisjoint(code_passed_by(error)):
            raise
        raise UntraceableError(f"AOTAutograd cannot trace it: {str(error).strip().partition(chr(10))[0]}") from error


def code_passed_by(error: BaseException) -> list[CodeType]:
    return [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]


def trace_on_first_call(function: Callable[..., Any], compilers: Compilers) -> Callable[..., Any]:
    """The same for a plain function, with the shapes of its first call."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._functorch.aot_autograd import aot_function

    half: Any = compilers.half
    traced = aot_function(function, half, half, compilers.partition, inference_compiler=compilers.inference)  # type: ignore[arg-type]
    has_run = False

    def call(*arguments: Any) -> Any:
        nonlocal has_run
        if has_run:
            return traced(*arguments)
        # Tracing changes global state, so threads take turns at it. `keep_saved_tensors_intact` finds the trace
        # through the context. Otherwise only Dynamo sees to either.
        with compile_lock, torch._guards.tracing(torch._guards.TracingContext(None)):
            # Without this flag, another thread's compiled call would take the trace for its own, and raise an error.
            was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
            try:
                results = traced(*arguments)
            finally:
                torch.compiler._is_compiling_flag = was_compiling
        has_run = True
        return results

    return call


def keep_saved_tensors_intact() -> None:
    """Our backward never overwrites what forward saved. Saying so while compiling keeps `retain_graph` working."""
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def tracing_error() -> type[Exception]:
    """What Dynamo raises when an operator rejects its arguments."""
    from torch._dynamo.exc import TorchRuntimeError

    return TorchRuntimeError


def default_partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, inputs, **options)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the arguments as one list, which the function may empty."""

    def call(arguments: list[Any]) -> Any:
        return function(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def without_function_modes(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """The modes had their say while the graph was traced, and must not be applied to its operators a second time."""

    def call(arguments: list[Any]) -> Any:
        with torch._C.DisableTorchFunction():
            return function(arguments)

    return call


@cache
def load_tracer() -> None:
    """Takes the import out of the first step."""
    from torch._dynamo import convert_frame

    convert_frame.log.addFilter(_note_recompile_limit)
    _make_scripted_isinstance_traceable()
    if hasattr(os, "register_at_fork"):
        # A child that is forked while another thread traces could never trace. Hooks run last to first, so this
        # lock is taken before LLVM's, in the same order as a compiling thread takes them.
        lock = convert_frame.compile_lock
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@dataclass
class Capture:
    reached_limit: bool = False
    """Dynamo has just refused to trace one more variant."""


_capture: ContextVar[Capture | None] = ContextVar("capture", default=None)


@contextmanager
def capturing() -> Iterator[Capture]:
    """Dynamo's settings for a call of a model that is compiled in place."""
    from torch._dynamo import config

    load_tracer()
    token = _capture.set(capture := Capture())
    try:
        with config.patch(
            recompile_limit=RECOMPILE_LIMIT,
            # Without guards on hooks, one that is registered after the first call would never fire.
            skip_nnmodule_hook_guards=False,
            # PyTorch 2.11 would not notice a frozen layer thawing.
            use_recursive_dict_tags_for_guards=False,
            skip_tensor_guards_with_matching_dict_tags=False,
            # Dynamo would cut the graph at each of DistributedDataParallel's buckets, and with it our fusions.
            optimize_ddp=False,
        ):
            yield capture
    finally:
        _capture.reset(token)


def _make_scripted_isinstance_traceable() -> None:
    """MONAI calls it between layers, where Dynamo would break the graph."""
    from torch._dynamo.trace_rules import get_torch_obj_rule_map
    from torch._jit_internal import _isinstance

    def is_instance(obj: Any, target_type: Any) -> bool:
        plain = isinstance(target_type, type) and target_type not in (list, tuple, dict)
        return isinstance(obj, target_type) if plain else _isinstance(obj, target_type)

    get_torch_obj_rule_map().pop(torch.jit.isinstance, None)
    # Another library may have done the same.
    with suppress(ValueError):
        torch.compiler.substitute_in_graph(torch.jit.isinstance)(is_instance)


def _note_recompile_limit(record: logging.LogRecord) -> bool:
    """Dynamo only says so in its log, and advises a setting that `capturing` overrides."""
    capture = _capture.get()
    if capture is None or not str(record.msg).startswith("torch._dynamo hit config."):
        return True
    capture.reached_limit = True
    return False


def this_thread_is_tracing() -> bool:
    from torch._dynamo.convert_frame import compile_lock

    return bool(compile_lock._is_owned())  # type: ignore[attr-defined]


def forget_traces(code: CodeType) -> None:
    """Dynamo's tables and a traced code object keep each other alive, and with them all that was compiled."""
    torch._C._dynamo.eval_frame.reset_code(code)


def subclass_handlers_on() -> AbstractContextManager[Any]:
    return torch._C._EnableTorchFunction()


def graph_breaks() -> dict[str, int]:
    """How often Dynamo has given up tracing in this process, by its reason."""
    from torch._dynamo.utils import counters

    return dict(counters["graph_break"] + counters["unimplemented"])


def is_wrapped_number(placeholder: fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, which the graph only ever calls `item` on."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_tagged_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def layer_name(node: fx.Node) -> str:
    """The innermost module that the node, or its forward counterpart, was traced in, as `named_modules` spells it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path = list(stack.values())[-1][0]
    # Dynamo writes L['model'].body.0, with _modules['a name'] for a name that is no identifier.
    _, _, inner = str(path).partition("]")
    quoted = r"""(?:\._modules)?\[('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\d+)\]"""
    return re.sub(quoted, lambda found: f".{ast.literal_eval(found[1])}", inner).removeprefix(".")


def flops(node: fx.Node) -> int:
    """By the operator's definition; zero for those that PyTorch has no formula for."""
    from torch.utils.flop_counter import flop_registry

    aten, packet = torch.ops.aten, getattr(node.target, "overloadpacket", None)
    # Attention's arithmetic is the same on every device, but the formulas are listed only under the GPU's names.
    namesakes: dict[Any, Any] = {
        aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
    }
    formula = flop_registry.get(namesakes.get(packet, packet))
    if formula is None:
        return 0
    arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    return int(formula(*arguments, **keywords, out_val=node.meta["val"]))


def plain_operators() -> AbstractContextManager[Any]:
    """Within it, `needs_plain_operators` is true."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class PassOn(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return function(*args, **(kwargs or {}))

    return PassOn()  # type: ignore[no-untyped-call]


def without_data() -> AbstractContextManager[Any]:
    """Tensors made within it have shapes and no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def memory_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, traced ones included."""
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: torch.Tensor) -> int:
    """Counts changes in place, but not those through `.data`, or by collectives and fused optimizers."""
    return tensor._version


def needs_plain_operators() -> bool:
    """Whether a tracer, `vmap`, forward-mode differentiation or a dispatch mode has to see each operator."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return True
    in_mode = torch._C._len_torch_dispatch_stack() > 0
    return in_mode or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` or forward-mode differentiation follows it, which they cannot through a custom operator."""
    return torch._C._are_functorch_transforms_active() or torch._unpack_dual(tensor, 0)[1] is not None


def is_global(value: object) -> bool:
    """Without importing DTensor, of which there can be none until somebody has."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_opaque(example: object) -> bool:
    """Whether it stands for an object that a traced graph only hands on."""
    from torch._library.fake_class_registry import FakeScriptObject

    return isinstance(example, FakeScriptObject)


def piece_of(tensor: "DTensor") -> torch.Tensor:
    return tensor._local_tensor


def global_tensor(piece: torch.Tensor, mesh: Any, sbp: Any, shape: Sequence[int], strides: Sequence[int]) -> "DTensor":
    """`DTensor.from_local` without autograd, which is out of reach inside an operator."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, sbp, TensorMeta(torch.Size(shape), tuple(strides), piece.dtype))
    return DTensor(piece, spec, requires_grad=False)


def global_operator_handlers() -> dict[Any, Any]:
    """DTensor calls these, with (operator, arguments, keywords), in place of its own rules."""
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._custom_op_handlers


def operator_names() -> list[str]:
    """Of all that are registered, as in `aten.add.Tensor`."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    return [name if name.count(".") == 2 else f"{name}.default" for name in names]


def after_backward(callback: Callable[[], None]) -> None:
    """Runs it at the end of the backward pass that is under way."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def with_state(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> AbstractContextManager[Any]:
    """What `functional_call` does, without the call, which would fire the module's hooks a second time."""
    return torch.nn.utils.stateless._reparametrize_module(module, state)
